// Scores on tensor cores. A block keeps a few tokens' queries in shared memory. Each of its groups
// of warps takes 64 keys at a time straight into registers, as wgmma's left operand, so a key's
// heads lie along a row of the sums, and groups never wait for each other.
//
// Four lanes load 64 bytes of a key as one vector each, where wgmma expects each to hold one word
// of every vector. The order of a sum's terms is free, so queries are shuffled to match.
#include <string>

#include "cuda/divisor.cuh"
#include "cuda/guard.cuh"
#include "cuda/mma.cuh"
#include "cuda/wgmma.cuh"
#include "ops/indexer/cuda/indexer.cuh"

namespace tilewright::cuda {
namespace {

constexpr int kGroups = 2;
constexpr int kThreads = kGroups * kGroupThreads;
constexpr int kHeads = 64;  // Of one product.
constexpr int kQuad = 4;    // The lanes that share a key.
constexpr int kMaxKeyBytes = 512;
constexpr int kSharedBytes = 110 << 10;  // Two blocks fit, so one can start while another works.

struct Scoring {
  SelectKeysParams params;
  ScoreRows scores;
  Divisor page_size;
  Divisor splits;  ///< Blocks that share the keys of the same tokens.
  int tokens_each;
  int slices;  ///< Of a token's heads.
  Guard page{"select_keys: `page_table` must name pages of `keys`"};
};

/// Up to `kHeads` heads of one token.
template <int kBytes>
struct QuerySlice {
  SwizzledTile<kHeads, kBytes> tile;
  float2 weights[kQuad][kHeads / 8 + 2];  ///< By lane of a quad, and padded to spread over banks.
};

TILEWRIGHT_DEVICE unsigned ordered(float score) {
  const int bits = __float_as_int(fmaxf(score, -kInfinity) + 0.0F);
  return bits ^ (bits >> 31 | 0x80000000U);
}

template <class T, int kBytes>
class KeyScorer {
 public:
  TILEWRIGHT_DEVICE explicit KeyScorer(const Scoring& work)
      : work_(work), params_(work.params), slices_(&dynamic_shared<Slice>()) {}

  /// By the whole block.
  TILEWRIGHT_DEVICE void load_queries(Range tokens) const {
    constexpr int kRowsAtOnce = kThreads / kVectors;
    const int thread = static_cast<int>(threadIdx.x);
    const int vector = thread % kVectors;
    Slice* slice = slices_;
#pragma unroll 1
    for (int64_t token = tokens.begin; token < tokens.end; ++token) {
#pragma unroll 1
      for (int first = 0; first < params_.heads; first += kHeads, ++slice) {
        Chunk<T, kCount> chunks[kHeads / kRowsAtOnce] = {};
#pragma unroll
        for (int i = 0; i < kHeads / kRowsAtOnce; ++i) {
          const int head = first + i * kRowsAtOnce + thread / kVectors;
          if (head >= params_.heads) continue;
          const T* const query = params_.query.row<T>(token * params_.heads + head);
          chunks[i] = load_vector(query, vector);
        }
        if (thread < kHeads) {
          const int head = first + thread;
          (&slice->weights[thread / 2 % kQuad][thread / 8].x)[thread % 2] =
              head < params_.heads ? params_.weight_of(token, head) : 0.0F;
        }
#pragma unroll
        for (int i = 0; i < kHeads / kRowsAtOnce * 4; ++i) {
          uint4& target =
              slice->tile.at(i / 4 * kRowsAtOnce + thread / kVectors, vector / 4 * 4 + i % 4);
          (&target.x)[vector % 4] = chunks[i / 4].words[i % 4];
        }
      }
    }
    fence_async_proxy();
    __syncthreads();
  }

  /// For `tokens` of one request, which are the block's from number `place` on.
  TILEWRIGHT_DEVICE void score(const IndexedRequest& own_request, Range tokens, int place,
                               int split) const {
    const int count = static_cast<int>(params_.batch.visible(own_request, tokens.end - 1));
    const Request request = {static_cast<int>(own_request.index),
                             static_cast<int>(own_request.keys.begin)};
    const int step = work_.splits.value() * kGroups * kGroupRows;
    const int warp = warp_index();
    const int own = warp % kGroupWarps * 16 + fragment_row();
    int first = (split * kGroups + warp / kGroupWarps) * kGroupRows;
    if (first >= count) return;

    // Pages are looked up two tiles ahead and keys loaded one ahead, so nothing waits in a chain.
    Keys next = load_keys(request, first + own, count, pages_of(request, first + own, count));
    int2 pages = pages_of(request, first + step + own, count);
#pragma unroll 1
    for (; first < count; first += step) {
      Keys keys = next;
      pin(keys.words);
      next = load_keys(request, first + step + own, count, pages);
      pages = pages_of(request, first + 2 * step + own, count);
      unsigned* target = work_.scores.row(tokens.begin) + first + own + fragment_pair() * 8;
      const Slice* slice = slices_ + place * work_.slices;
#pragma unroll 1
      for (int left = static_cast<int>(tokens.size()); left > 0; --left) {
        float2 totals = {};
#pragma unroll 1
        for (int i = 0; i < work_.slices; ++i) add_heads(totals, keys, *slice++);
        float total = fragment_pair() == 0 ? totals.x : totals.y;
        if constexpr (kIsInt8) total *= keys.scale;
        if (fragment_pair() < 2) *target = ordered(total);
        target += work_.scores.stride;
      }
    }
  }

 private:
  using Slice = QuerySlice<kBytes>;
  static constexpr bool kIsInt8 = std::is_same_v<T, std::int8_t>;
  static constexpr int kCount = kPerVector<T>;
  static constexpr int kVectors = kBytes / kVectorBytes;

  struct Request {
    int index;
    int first_key;
  };

  /// A lane's part of two keys, 8 positions apart.
  struct Keys {
    unsigned words[kBytes / kDepthBytes * 4];
    float scale;  ///< Of the key whose score this lane stores.
  };

  // Only the widest kernel has the registers for rows that are not whole, aligned vectors.
  [[nodiscard]] TILEWRIGHT_DEVICE Chunk<T, kCount> load_vector(const T* row, int vector) const {
    const int left = static_cast<int>(params_.size) - vector * kCount;
    if (left <= 0) return {};
    return load_chunk<kCount>(row + vector * kCount, whole_if<(kBytes < kMaxKeyBytes)>(left));
  }

  [[nodiscard]] TILEWRIGHT_DEVICE int2 pages_of(Request request, int position, int count) const {
    const IndexedBatch& batch = params_.batch;
    if (batch.page_table.columns() == 0) {
      const auto page = static_cast<int>(batch.page_of(request.index, 0));
      return {page, page};
    }
    const Integers pages = batch.page_table.row(request.index);
    return {pages.narrowed(min(position, count - 1) / work_.page_size),
            pages.narrowed(min(position + 8, count - 1) / work_.page_size)};
  }

  [[nodiscard]] TILEWRIGHT_DEVICE Keys load_keys(Request request, int position, int count,
                                                 int2 pages) const {
    Keys keys{};
    int2 scaled = {-1, 0};
#pragma unroll
    for (int half = 0; half < 2; ++half, position += 8) {
      const int page = half == 0 ? pages.x : pages.y;
      if (position >= count || !work_.page.holds(page >= 0 && page < params_.pages.count(), page)) {
        continue;
      }
      const int offset = request.first_key + position % work_.page_size;
      const T* const key = reinterpret_cast<const T*>(params_.pages.row(page) +
                                                      int64_t{offset} * params_.key_stride);
#pragma unroll
      for (int i = 0; i < kVectors / kQuad; ++i) {
        const Chunk<T, kCount> chunk = load_vector(key, i * kQuad + fragment_pair());
#pragma unroll
        for (int word = 0; word < 4; ++word)
          keys.words[8 * i + 2 * word + half] = chunk.words[word];
      }
      if (fragment_pair() == half) scaled = {page, offset};
    }
    // Last, because converting it waits for memory.
    if (kIsInt8 && scaled.x >= 0) keys.scale = params_.key_scales(scaled.x, scaled.y);
    return keys;
  }

  // Every lane of a quad gets the totals of its two keys.
  TILEWRIGHT_DEVICE static void add_heads(float2& totals, const Keys& keys, const Slice& slice) {
    SumOf<T> sums[kHeads / 2];
    const TileOperand queries(slice.tile);
    begin_products();
#pragma unroll
    for (int step = 0; step < kBytes / kDepthBytes; ++step) {
      group_multiply<T, kHeads>(sums, keys.words + 4 * step, queries.at(0, step * kDepthBytes),
                                step > 0);
    }
    end_products();
    wait_for_products<0>();
    pin(sums);
    const auto* const weights = reinterpret_cast<const float4*>(slice.weights[fragment_pair()]);
    float parts[4] = {};
#pragma unroll
    for (int i = 0; i < kHeads / 16; ++i) {
      const float4 weight = weights[i];
      const auto relu = [&](int j) { return static_cast<float>(max(sums[8 * i + j], SumOf<T>{})); };
      if constexpr (kIsInt8) {  // Both factors are f16, so tensor cores can add up the heads too.
        constexpr float kFactor = SelectKeysParams::kInt8Factor;
        const auto pair = [&](int j) {
          return encode_pair<Float16>(relu(j) * kFactor, relu(j + 1) * kFactor);
        };
        warp_multiply<Float16>(
            parts, {pair(0), pair(2), pair(4), pair(6)},
            {encode_pair<Float16>(weight.x, weight.y), encode_pair<Float16>(weight.z, weight.w)});
      } else {
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          parts[j] = fmaf(relu(j), j % 2 == 0 ? weight.x : weight.y, parts[j]);
          parts[j] = fmaf(relu(4 + j), j % 2 == 0 ? weight.z : weight.w, parts[j]);
        }
      }
    }
    totals.x += kIsInt8 ? parts[0] : sum_over(parts[0] + parts[1], kQuad);
    totals.y += kIsInt8 ? parts[2] : sum_over(parts[2] + parts[3], kQuad);
  }

  const Scoring& work_;
  const SelectKeysParams& params_;
  Slice* slices_;
};

template <class T, int kBytes>
__global__ void __launch_bounds__(kThreads, kBytes < kMaxKeyBytes ? 2 : 1)
    score_tokens(const __grid_constant__ Scoring work) {
  const int64_t first =
      work.scores.tokens.begin + int64_t{blockIdx.x / work.splits} * work.tokens_each;
  Range tokens = work.scores.tokens.within({first, first + work.tokens_each});
  const KeyScorer<T, kBytes> scorer(work);
  await_inputs();
  scorer.load_queries(tokens);
  while (!tokens.empty()) {
    const IndexedRequest request = work.params.batch.request_of(tokens.begin);
    if (const Range own = tokens.within(request.queries); !own.empty()) {
      scorer.score(request, own, static_cast<int>(own.begin - first), blockIdx.x % work.splits);
    }
    tokens.begin = request.next_token;
  }
}

template <class T, int kBytes>
void launch(const SelectKeysParams& params, const ScoreRows& scores, cudaStream_t stream) {
  constexpr int64_t kTilesWorthABlock = 64;  // With fewer, loading its queries shows.
  constexpr int64_t kMaxWaves = 4;           // Evens out requests of unequal lengths.
  const IndexedBatch& batch = params.batch;
  const int64_t slices = ceil_div(params.heads, kHeads);
  const int64_t fitting = kSharedBytes / sizeof(QuerySlice<kBytes>);
  if (slices > 2 * fitting) {
    throw ValueError("`query` must have at most " + std::to_string(2 * fitting * kHeads) +
                     " heads of this size on CUDA, got " + std::to_string(params.heads));
  }
  const int64_t tokens_each =
      std::max<int64_t>(std::min(ceil_div(batch.tokens, batch.requests), fitting / slices), 1);
  const int64_t teams = ceil_div(scores.tokens.size(), tokens_each);
  const int64_t wave = int64_t{2} * multiprocessor_count();
  const int64_t tiles = ceil_div(batch.max_keys, kGroupRows);
  const int64_t waves =
      std::clamp<int64_t>(teams * tiles / (wave * kTilesWorthABlock), 1, kMaxWaves);
  const int64_t splits = std::clamp<int64_t>(waves * wave / teams, 1, ceil_div(tiles, kGroups));
  const auto bytes = static_cast<int>(tokens_each * slices * sizeof(QuerySlice<kBytes>));
  launch_kernel(score_tokens<T, kBytes>,
                {.blocks = teams * splits, .threads = kThreads, .shared_bytes = bytes}, stream,
                Scoring{params, scores, Divisor(params.page_size), Divisor(splits),
                        static_cast<int>(tokens_each), static_cast<int>(slices)});
}

template <class T>
void launch(const SelectKeysParams& params, const ScoreRows& scores, cudaStream_t stream) {
  const int64_t bytes = params.size * int64_t{sizeof(T)};
  const auto spacing = reinterpret_cast<std::uintptr_t>(params.pages.row(0)) |
                       reinterpret_cast<std::uintptr_t>(params.pages.row(1)) | params.key_stride |
                       bytes;
  const bool is_whole = spacing % kVectorBytes == 0 && params.query.aligned_to(kVectorBytes);
  if (is_whole && bytes <= 128) return launch<T, 128>(params, scores, stream);
  if (is_whole && bytes <= 256) return launch<T, 256>(params, scores, stream);
  if (bytes <= kMaxKeyBytes) return launch<T, kMaxKeyBytes>(params, scores, stream);
  throw ValueError("`keys` must have at most 512 bytes each on CUDA, got " + std::to_string(bytes));
}

}  // namespace

void score_keys(const SelectKeysParams& params, const ScoreRows& scores, cudaStream_t stream) {
  if (params.query.dtype() == DType::kInt8) return launch<std::int8_t>(params, scores, stream);
  if (params.query.dtype() == DType::kFloat16) return launch<Float16>(params, scores, stream);
  launch<BFloat16>(params, scores, stream);
}

}  // namespace tilewright::cuda
