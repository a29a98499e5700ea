// A warp's job on the tensor cores.
//
// The warp is its own producer: tiles of keys and of values take turns in a ring of its own, and it
// refills a slot as soon as it has read it. Keys and then channels are the rows of the two
// products, so that 8 queries fill their columns. The order of channels in a sum is free, so a lane
// takes whole vectors of a cache row as its part of an operand, and widens fp8 in registers.
#pragma once

#include "ops/attention/cuda/decode/warp_job.cuh"

namespace tilewright::cuda {

/// The widest engine also takes wider keys, in several tiles.
inline constexpr int kWidestEngine = 256;

template <class Operand, class Stored, int kHeadWidth>
class TensorEngine {
 public:
  static constexpr int kWidth = kHeadWidth;
  static constexpr int kRowBytes = kWidth * sizeof(Stored);
  static constexpr int kBoxes = kRowBytes > kSlabBytes ? 1 : 2;  ///< In a tile.
  static constexpr int kStep = kBoxes * kBoxKeys;
  using Tile = SwizzledTile<kStep, kRowBytes>;
  static constexpr bool kUsesTensorCores = true;
  /// Enough copies in flight to fill the memory bus. More slow large batches down.
  static constexpr int kWarpBytes = (kWidth <= 128 ? 12 : 24) << 10;
  static constexpr int kSlots = kWarpBytes / sizeof(Tile);

  TILEWRIGHT_DEVICE explicit TensorEngine(const WarpMemory& memory)
      : tiles_(static_cast<Tile*>(memory.data)), arrived_(memory.barriers) {
    if (lane_index() < kSlots) arrived_[lane_index()].initialize(1);
    fence_async_proxy();
    __syncwarp();
  }

  TILEWRIGHT_DEVICE void run(const WarpJob& job) {
    const int first_key = job.head.needed.begin & -kBoxKeys;
    const int end_key = job.head.needed.empty() ? first_key : job.head.needed.end;
    const int key_tiles =
        kWidth < kWidestEngine ? 1 : (job.head.batch.params.keys.width + kWidth - 1) / kWidth;
    Queries queries;
    load_queries(queries, job, 0);  // First, or they would queue behind all the tiles.
    Fetcher fetcher{.job = job, .key_tiles = key_tiles, .key = first_key, .end_key = end_key};
#pragma unroll 1
    for (int i = 0, slot = slot_; i < kSlots; ++i, slot = after(slot)) {
      fetcher.fetch(tiles_[slot], arrived_[slot]);
    }
    Softmax softmax = job.softmax();
    float sums[kWidth / 4] = {};
#pragma unroll 1
    for (int key = first_key; key < end_key; key += kStep) {
      float scores[4 * kBoxes] = {};
#pragma unroll 1
      for (int tile = 0; tile < key_tiles; ++tile) {
        if (key_tiles > 1) load_queries(queries, job, tile * kWidth);
        consume(fetcher, [&](Tile& keys) { add_scores(scores, keys, queries); });
      }
      if (softmax.prepare(scores, key)) softmax.rescale(sums);
      softmax.weigh<4 * kBoxes>(scores);
      consume(fetcher, [&](Tile& values) { add_values(sums, values, scores); });
    }
    save_rows<kRun>(reinterpret_cast<PartialRow<kWidth>*>(tiles_), softmax, sums);
    fence_async_proxy();  // The next job's copies overwrite those rows.
  }

 private:
  using Softmax = OnlineSoftmax<KeysDown>;
  using Queries = Chunk<Operand, 8>[kWidth / 32];
  static constexpr int kRun = kPerVector<Stored>;

  /// Walks a job's tiles: each step's keys, and then its values.
  struct Fetcher {
    const WarpJob& job;
    int key_tiles;
    int key;
    int end_key;
    int part = 0;
    int lane = kWarp;
    Boxes boxes;

    TILEWRIGHT_DEVICE void fetch(Tile& tile, Barrier& arrived) {
      if (key >= end_key) return;
      if (lane == kWarp) {
        boxes.look_up(job.head, key + lane_index() * kBoxKeys);
        lane = 0;
      }
      const bool values = part == key_tiles;
      const int channel = values ? job.first_value : part * kWidth;
      boxes.fetch<kBoxes>(tile, 0, arrived, job.head, values, lane, key, channel * sizeof(Stored));
      part = values ? 0 : part + 1;
      lane += values ? kBoxes : 0;
      key += values ? kStep : 0;
    }
  };

  [[nodiscard]] TILEWRIGHT_DEVICE int after(int slot) const {
    return slot + 1 == kSlots ? 0 : slot + 1;
  }

  template <class Use>
  TILEWRIGHT_DEVICE void consume(Fetcher& fetcher, const Use& use) {
    arrived_[slot_].wait(phase_);
    use(tiles_[slot_]);
    __syncwarp();
    fetcher.fetch(tiles_[slot_], arrived_[slot_]);
    slot_ = after(slot_);
    phase_ += slot_ == 0 ? 1 : 0;
  }

  // Four lanes share a key. This is the lane's vector number `index`, chosen to spread over banks.
  TILEWRIGHT_DEVICE static int key_vector(int index) {
    return index / 2 * 8 + 2 * fragment_pair() + index % 2;
  }

  TILEWRIGHT_DEVICE static void load_queries(Queries& queries, const WarpJob& job,
                                             int first_channel) {
    const PagedAttentionParams& params = job.head.batch.params;
    const std::byte* const row = job.query(fragment_row());
    const auto width = static_cast<int>(params.keys.width);
    const auto channel_of = [&](int i) {
      return first_channel + key_vector(8 * i / kRun) * kRun + 8 * i % kRun;
    };
    visit_query<Operand>(params.query.dtype, [&]<class Query>() {
      Chunk<Query, 8> chunks[kWidth / 32] = {};
#pragma unroll
      for (int i = 0; i < kWidth / 32; ++i) {
        const int channel = channel_of(i);
        if (channel < width)
          chunks[i] = load_chunk<8>(reinterpret_cast<const Query*>(row) + channel);
      }
#pragma unroll
      for (int i = 0; i < kWidth / 32; ++i) queries[i] = widen<Operand>(chunks[i]);
    });
  }

  TILEWRIGHT_DEVICE static Chunk<Stored, kRun> read(Tile& tile, int row, int vector) {
    const uint4 bits = tile.at(row, vector);
    return bits_as<Chunk<Stored, kRun>>(bits);
  }

  TILEWRIGHT_DEVICE static void add_scores(float (&scores)[4 * kBoxes], Tile& keys,
                                           const Queries& queries) {
#pragma unroll
    for (int index = 0; index < Tile::kVectors / 4; ++index) {
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) {
        const int row = box * kBoxKeys + fragment_row();
        const auto upper = widen<Operand>(read(keys, row, key_vector(index)));
        const auto lower = widen<Operand>(read(keys, row + 8, key_vector(index)));
#pragma unroll
        for (int i = 0; i < kRun / 2; i += 2) {
          const int pair = index * kRun / 2 + i;
          const unsigned* const query = queries[pair / 4].words + pair % 4;
          warp_multiply<Operand>(
              scores + 4 * box,
              {upper.words[i], lower.words[i], upper.words[i + 1], lower.words[i + 1]},
              {query[0], query[1]});
        }
      }
    }
  }

  // One channel of two values.
  TILEWRIGHT_DEVICE static unsigned paired(const Chunk<Stored, kRun>& first,
                                           const Chunk<Stored, kRun>& second, int channel) {
    const int byte = channel * sizeof(Stored);
    const auto mixed = [&](unsigned low, unsigned high) {
      return __byte_perm(first.words[byte / 4], second.words[byte / 4], byte % 4 < 2 ? low : high);
    };
    if constexpr (Float8<Stored>) {
      return widen_pair<Operand, Stored>(half_of(mixed(0x5140, 0x7362), byte % 2));
    } else {
      return mixed(0x5410, 0x7632);
    }
  }

  // Eight lanes share a value, and each has four values.
  TILEWRIGHT_DEVICE static void add_values(float (&sums)[kWidth / 4], Tile& values,
                                           const float (&weights)[4 * kBoxes]) {
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      const float* const own = weights + 4 * box;
      const uint2 right = {transposed(encode_pair<Operand>(own[0], own[1])),
                           transposed(encode_pair<Operand>(own[2], own[3]))};
#pragma unroll
      for (int index = 0; index < Tile::kSlabs; ++index) {
        const auto run_of = [&](int key) {
          return read(values, box * kBoxKeys + 2 * fragment_pair() + key,
                      8 * index + fragment_row());
        };
        const Chunk<Stored, kRun> runs[] = {run_of(0), run_of(1), run_of(8), run_of(9)};
#pragma unroll
        for (int i = 0; i < kRun; i += 2) {
          warp_multiply<Operand>(sums + 2 * (index * kRun + i),
                                 {paired(runs[0], runs[1], i), paired(runs[0], runs[1], i + 1),
                                  paired(runs[2], runs[3], i), paired(runs[2], runs[3], i + 1)},
                                 right);
        }
      }
    }
  }

  Tile* tiles_;
  Barrier* arrived_;
  int slot_ = 0;
  unsigned phase_ = 0;
};

}  // namespace tilewright::cuda
