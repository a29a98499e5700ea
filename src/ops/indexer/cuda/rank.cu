// An exact, sorted top-k, by a block for each token. An entry is a score above the complement of
// its position, so no two are equal. Radix selection only has to find a floor that leaves few
// enough for shared memory; a bucket sort then gives each of those its rank.
#include "cuda/chunk.cuh"
#include "cuda/guard.cuh"
#include "cuda/warp.cuh"
#include "ops/indexer/cuda/indexer.cuh"

namespace tilewright::cuda {
namespace {

using Entry = unsigned long long;

constexpr int kThreads = 1024;
constexpr int kEach = 4;  // Bins, and candidates, of a thread.
constexpr int kBinBits = 12;
constexpr int kBins = kThreads * kEach;
constexpr int kCandidates = kThreads * kEach;
constexpr int kRanksAtOnce = kCandidates / 2;

struct Ranking {
  SelectKeysParams params;
  ScoreRows scores;
  Guard ends{
      "select_keys: `query_ends` and `key_ends` must never fall, nor pass their tensors' ends"};
  Guard counts{"select_keys: `query_counts` and `key_counts` must be 0 to what their tensors hold"};
};

/// Cuts the entries from `low` to `high` into bins, the largest first.
struct Bins {
  Entry low;
  Entry high;
  int shift;

  TILEWRIGHT_DEVICE Bins(Entry lowest, Entry highest) : low(lowest), high(highest) {
    // NOLINTNEXTLINE(*-prefer-member-initializer): the host compiler sees initialisers.
    shift = max(64 - __clzll(static_cast<long long>(highest - lowest)) - kBinBits, 0);
  }

  [[nodiscard]] TILEWRIGHT_DEVICE unsigned of(Entry entry) const {
    return static_cast<unsigned>((high - entry) >> shift);
  }
  [[nodiscard]] TILEWRIGHT_DEVICE Bins inside(unsigned bin) const {
    const Entry top = high - (Entry{bin} << shift);
    return {top - min(top - low, (Entry{1} << shift) - 1), top};
  }
};

/// Lives in shared memory. The whole block calls each method.
class Ranker {
 public:
  /// Writes the positions of the best `need` of the `left` entries up to `ceiling`. Returns the
  /// last of those entries.
  TILEWRIGHT_DEVICE Entry rank(int* positions, const unsigned* scores, int count, Entry ceiling,
                               int left, int need) {
    if (threadIdx.x == 0) found_ = 0;
    Bins bins(0, ceiling);
    for (int above = 0; left > kCandidates;) {
      clear();
      count_entries(scores, count, bins);
      accumulate(need - above);
      left = above + ends_[cut_];
      above += start_of(cut_);
      bins = bins.inside(cut_);
    }
    clear();
    for_each_entry(scores, count, bins.low, ceiling,
                   [&](Entry entry) { candidates_[atomicAdd(&found_, 1)] = entry; });
    __syncthreads();
    sort(positions, left, need);
    return last_;
  }

 private:
  static constexpr int kBatch = 32;  // The scores that a thread has in flight.

  TILEWRIGHT_DEVICE static int position_of(int first, int index) {
    return first + index / 4 * 4 * kThreads + index % 4;
  }

  // Calls `visit(batch, first)`. Scores from `count` on are anything.
  template <class Visit>
  TILEWRIGHT_DEVICE static void for_each_batch(const unsigned* scores, int count,
                                               const Visit& visit) {
#pragma unroll 1
    for (int first = 4 * static_cast<int>(threadIdx.x); first < count; first += kBatch * kThreads) {
      unsigned batch[kBatch] = {};
#pragma unroll
      for (int i = 0; i < kBatch; i += 4) {
        if (position_of(first, i) >= count) continue;
        const Chunk<unsigned, 4> chunk = load_chunk<4>(scores + position_of(first, i));
        memcpy(batch + i, &chunk, sizeof(chunk));
      }
      visit(batch, first);
    }
  }

  // Few are in range, and reading those again spares the others all but a comparison.
  template <class Visit>
  TILEWRIGHT_DEVICE static void for_each_entry(const unsigned* scores, int count, Entry low,
                                               Entry high, const Visit& visit) {
    const auto low_score = static_cast<unsigned>(low >> 32);
    const unsigned span = static_cast<unsigned>(high >> 32) - low_score;
    for_each_batch(scores, count, [&](const unsigned* batch, int first) {
      unsigned hits = 0;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) hits |= batch[i] - low_score <= span ? 1U << i : 0;
      for (; hits != 0; hits &= hits - 1) {
        const int position = position_of(first, __ffs(static_cast<int>(hits)) - 1);
        if (position >= count) break;
        const Entry entry = Entry{scores[position]} << 32 | ~static_cast<unsigned>(position);
        if (entry >= low && entry <= high) visit(entry);
      }
    });
  }

  TILEWRIGHT_DEVICE void count_entries(const unsigned* scores, int count, const Bins& bins) {
    if (bins.low != 0 || bins.high != ~Entry{0}) {
      return for_each_entry(scores, count, bins.low, bins.high,
                            [&](Entry entry) { atomicAdd(&ends_[bins.of(entry)], 1); });
    }
    // The first round takes every entry, by the leading bits of its score.
    for_each_batch(scores, count, [&](const unsigned* batch, int first) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (position_of(first, i) < count) atomicAdd(&ends_[~batch[i] >> (32 - kBinBits)], 1);
      }
    });
  }

  TILEWRIGHT_DEVICE void clear() {
    __syncthreads();
    reinterpret_cast<int4*>(ends_)[threadIdx.x] = {};
    __syncthreads();
  }

  [[nodiscard]] TILEWRIGHT_DEVICE int start_of(unsigned bin) const {
    return bin == 0 ? 0 : ends_[bin - 1];
  }

  // Turns the bins' counts into their ends, and sets `cut_` to the first that reaches `need`.
  TILEWRIGHT_DEVICE void accumulate(int need) {
    __syncthreads();
    const int4 counts = reinterpret_cast<int4*>(ends_)[threadIdx.x];
    const int own = counts.x + counts.y + counts.z + counts.w;
    const int through = running_sum(own);
    const int warp = warp_index();
    if (lane_index() == kWarp - 1) warp_totals_[warp] = through;
    __syncthreads();
    const int earlier = lane_index() < warp ? warp_totals_[lane_index()] : 0;
    const int start = __reduce_add_sync(kAllLanes, earlier) + through - own;
    const int4 ends = {start + counts.x, start + counts.x + counts.y, start + own - counts.w,
                       start + own};
    reinterpret_cast<int4*>(ends_)[threadIdx.x] = ends;
    if (start < need && need <= ends.w) {
      cut_ = kEach * threadIdx.x + (ends.x < need ? 1 : 0) + (ends.y < need ? 1 : 0) +
             (ends.z < need ? 1 : 0);
    }
    __syncthreads();
  }

  // Bins that just span the candidates.
  TILEWRIGHT_DEVICE Bins bins_around(const Entry (&own)[kEach]) {
    const auto least = [](Entry a, Entry b) { return min(a, b); };
    const Entry low = combine_lanes(min(min(own[0], own[1]), min(own[2], own[3])), kWarp, 1, least);
    const Entry high = max_over(max(max(own[0], own[1]), max(own[2], own[3])));
    if (lane_index() == 0) warp_bounds_[threadIdx.x / kWarp] = {low, high};
    __syncthreads();
    const ulonglong2 bounds = warp_bounds_[lane_index()];
    return {combine_lanes(bounds.x, kWarp, 1, least), max_over(bounds.y)};
  }

  TILEWRIGHT_DEVICE void sort(int* positions, int count, int need) {
    const auto index = [](int i) { return i * kThreads + static_cast<int>(threadIdx.x); };
    Entry own[kEach];
    int arrivals[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) own[i] = candidates_[min(index(i), count - 1)];
    const Bins bins = bins_around(own);
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      arrivals[i] = index(i) < count ? atomicAdd(&ends_[bins.of(own[i])], 1) : 0;
    }
    accumulate(need);
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (index(i) < count) candidates_[start_of(bins.of(own[i])) + arrivals[i]] = own[i];
    }
    __syncthreads();
    for (int i = index(0); i < ends_[cut_]; i += kThreads) {
      const Entry entry = candidates_[i];
      const unsigned bin = bins.of(entry);
      int rank = start_of(bin);
      for (int j = rank; j < ends_[bin]; ++j) rank += candidates_[j] > entry ? 1 : 0;
      if (rank < need) positions[rank] = ~static_cast<int>(entry);
      if (rank == need - 1) last_ = entry;
    }
    __syncthreads();
  }

  alignas(int4) int ends_[kBins];
  Entry candidates_[kCandidates];
  ulonglong2 warp_bounds_[kThreads / kWarp];
  int warp_totals_[kThreads / kWarp];
  Entry last_;
  unsigned cut_;
  int found_;
};

TILEWRIGHT_DEVICE void check_lengths(const Ranking& work) {
  const IndexedBatch& batch = work.params.batch;
  for (int64_t i = threadIdx.x; i < batch.requests; i += kThreads) {
    const auto check = [&](const Guard& guard, const Integers& values, bool rises, int64_t most) {
      if (!values) return;
      guard.holds(values[i] >= (rises && i > 0 ? values[i - 1] : 0) && values[i] <= most,
                  values[i]);
    };
    check(work.ends, batch.query_ends, true, batch.tokens);
    check(work.ends, batch.key_ends, true, batch.max_keys);
    check(work.counts, batch.query_counts, false, batch.tokens / batch.requests);
    check(work.counts, batch.key_counts, false, batch.max_keys);
  }
}

__global__ void __launch_bounds__(kThreads) rank_tokens(const __grid_constant__ Ranking work) {
  const SelectKeysParams& params = work.params;
  const int64_t token = work.scores.tokens.begin + blockIdx.x;
  int* const positions = params.positions.row<int>(token);
  await_inputs();
  const auto count = static_cast<int>(params.batch.visible(params.batch.request_of(token), token));
  const auto wanted = static_cast<int>(min(params.count, int64_t{count}));
  for (int64_t i = wanted + threadIdx.x; i < params.count; i += kThreads) positions[i] = -1;
  Entry ceiling = ~Entry{0};
  for (int done = 0; done < wanted; done += kRanksAtOnce) {
    ceiling =
        dynamic_shared<Ranker>().rank(positions + done, work.scores.row(token), count, ceiling,
                                      count - done, min(wanted - done, kRanksAtOnce)) -
        1;
  }
  if (token == 0) check_lengths(work);
}

}  // namespace

void rank_keys(const SelectKeysParams& params, const ScoreRows& scores, cudaStream_t stream) {
  launch_kernel(
      rank_tokens,
      {.blocks = scores.tokens.size(), .threads = kThreads, .shared_bytes = sizeof(Ranker)}, stream,
      Ranking{params, scores});
}

}  // namespace tilewright::cuda
