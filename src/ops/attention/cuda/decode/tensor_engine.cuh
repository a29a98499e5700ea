// A warp's job on the tensor cores.
//
// The warp is its own producer: tiles of keys and of values take turns in a ring of its own, and it
// refills a slot as soon as it has read it. Keys and then channels are the rows of the two
// products, so that 8 queries fill their columns. The order of channels in a sum is free, so a lane
// takes whole vectors of a cache row as its part of an operand, and widens fp8 in registers.
#pragma once

#include "ops/attention/cuda/decode/classic_pages.cuh"
#include "ops/attention/cuda/decode/warp_job.cuh"

namespace tilewright::cuda {

/// The widest engine also takes wider keys, in several tiles.
inline constexpr int kWidestEngine = 256;

template <class Operand, class Stored, int kHeadWidth, Scope kScope>
class TensorEngine {
 public:
  static constexpr int kWidth = kHeadWidth;
  static constexpr Scope kServes = kScope;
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
    const bool classic = is_classic(job);
    const int first_key = step_from(job, job.head.needed.begin);
    const int end_key = job.head.needed.empty() ? 0 : job.head.needed.end;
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
    for (int key = first_key; key < end_key; key = key_after(job, key)) {
      float scores[4 * kBoxes] = {};
#pragma unroll 1
      for (int tile = 0; tile < key_tiles; ++tile) {
        if (key_tiles > 1) load_queries(queries, job, tile * kWidth);
        consume(fetcher, [&](Tile& keys) { add_scores(scores, keys, queries, classic); });
      }
      if (job.prepare<kScope>(softmax, scores, key)) softmax.rescale(sums);
      softmax.weigh<4 * kBoxes>(scores);
      consume(fetcher, [&](Tile& values) {
        if (classic) return add_classic_values(sums, values, scores, job.head, key);
        add_values(sums, values, scores);
      });
    }
    auto* const rows = reinterpret_cast<PartialRow<kWidth>*>(tiles_);
    if (classic) {
      save_rows<1>(rows, softmax, sums);
    } else {
      save_rows<kRun>(rows, softmax, sums);
    }
    fence_async_proxy();  // The next job's copies overwrite those rows.
  }

 private:
  using Softmax = OnlineSoftmax<KeysDown>;
  using Queries = Chunk<Operand, 8>[kWidth / 32];
  static constexpr int kRun = kPerVector<Stored>;

  // Where the step starts that has the first key shown from `key` on.
  TILEWRIGHT_DEVICE static int step_from(const WarpJob& job, int key) {
    const bool by_pages = is_classic(job) && fills_tile<Tile>(job.head.batch.params.values);
    return job.next_shown<kScope>(key) & -(by_pages ? kStep : kBoxKeys);
  }

  TILEWRIGHT_DEVICE static int key_after(const WarpJob& job, int key) {
    return kScope == Scope::kAll ? step_from(job, key + kStep) : key + kStep;
  }

  TILEWRIGHT_DEVICE static bool is_classic(const WarpJob& job) {
    return kScope == Scope::kAll ? job.head.batch.is_classic : kScope == Scope::kClassic;
  }

  /// Walks a job's tiles: each step's keys, and then its values.
  struct Fetcher {
    const WarpJob& job;
    int key_tiles;
    int key;
    int end_key;
    int part = 0;
    int table_key = -kWarp * kBoxKeys;  // Where the first lane's place starts.
    Boxes boxes;

    TILEWRIGHT_DEVICE void fetch(Tile& tile, Barrier& arrived) {
      if (key >= end_key) return;
      const bool values = part == key_tiles;
      const int channel = values ? job.first_value : part * kWidth;
      if (is_classic(job)) {
        fetch_pieces(tile, arrived, values, channel);
      } else {
        if (moves_table(kBoxKeys)) boxes.look_up(job.head, key + lane_index() * kBoxKeys);
        boxes.fetch<kBoxes>(tile, 0, arrived, job.head, values, lane_for(kBoxKeys), key,
                            channel * sizeof(Stored));
      }
      part = values ? 0 : part + 1;
      if (values) key = key_after(job, key);
    }

    TILEWRIGHT_DEVICE void fetch_pieces(Tile& tile, Barrier& arrived, bool values, int channel) {
      using Pieces = ClassicPieces<Stored, Tile>;
      if (moves_table(kPieceKeys)) {
        boxes = Boxes(Pieces::look_up(job.head, key + lane_index() * kPieceKeys));
      }
      if (values) {
        Pieces::fetch_values(tile, arrived, job.head, boxes.place(), lane_for(kPieceKeys), channel);
      } else {
        Pieces::fetch_keys(tile, arrived, job.head, boxes.place(), lane_for(kPieceKeys), channel);
      }
    }

    // The lanes' places are `spacing` keys apart. They start anew if this step would run past them.
    TILEWRIGHT_DEVICE bool moves_table(int spacing) {
      const bool moves = key - table_key > kWarp * spacing - kStep;
      if (moves) table_key = key;
      return moves;
    }
    [[nodiscard]] TILEWRIGHT_DEVICE int lane_for(unsigned spacing) const {
      return (key - table_key) / spacing;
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

  TILEWRIGHT_DEVICE static Chunk<Stored, kRun> read(const uint4& vector) {
    const uint4 bits = vector;
    return bits_as<Chunk<Stored, kRun>>(bits);
  }

  TILEWRIGHT_DEVICE static void add_scores(float (&scores)[4 * kBoxes], Tile& keys,
                                           const Queries& queries, bool classic) {
#pragma unroll
    for (int index = 0; index < Tile::kVectors / 4; ++index) {
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) {
        const int row = box * kBoxKeys + fragment_row();
        const int vector = key_vector(index);
        const auto upper = widen<Operand>(read(key_vector_in(keys, row, vector, classic)));
        const auto lower = widen<Operand>(read(key_vector_in(keys, row + 8, vector, classic)));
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

  // A box's weights as the right operand.
  TILEWRIGHT_DEVICE static uint2 by_query(const float* weights) {
    return {transposed(encode_pair<Operand>(weights[0], weights[1])),
            transposed(encode_pair<Operand>(weights[2], weights[3]))};
  }

  // Eight lanes share a value, and each has four values.
  TILEWRIGHT_DEVICE static void add_values(float (&sums)[kWidth / 4], Tile& values,
                                           const float (&weights)[4 * kBoxes]) {
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      const uint2 right = by_query(weights + 4 * box);
#pragma unroll
      for (int index = 0; index < Tile::kSlabs; ++index) {
        const auto run_of = [&](int key) {
          return read(
              values.at(box * kBoxKeys + 2 * fragment_pair() + key, 8 * index + fragment_row()));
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

  // The order of keys in a sum is free too. A lane takes four neighbours, and their weights.
  TILEWRIGHT_DEVICE static void add_classic_values(float (&sums)[kWidth / 4], Tile& values,
                                                   const float (&weights)[4 * kBoxes],
                                                   const CacheHead& head, int key) {
    using Reader = ClassicValues<Stored, Tile>;
    const Reader reader(values, head.batch.params.values);
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      const uint2 pairs = by_query(weights + 4 * box);
      const auto pair = [&](int which) {
        const int holder = 4 * fragment_row() + fragment_pair() % 2 * 2 + which;
        const uint2 held = {from_lane(pairs.x, holder), from_lane(pairs.y, holder)};
        return fragment_pair() < 2 ? held.x : held.y;
      };
      const uint2 right = {pair(0), pair(1)};
      const auto mask = Reader::mask_of(head.needed, key + box * kBoxKeys + 4 * fragment_pair());
#pragma unroll
      for (int i = 0; i < kWidth / Reader::kBand; i += 2) {
        const auto upper = widen<Operand>(reader.read(box, i, mask));
        const auto lower = widen<Operand>(reader.read(box, i + 1, mask));
        warp_multiply<Operand>(
            sums + 2 * i, {upper.words[0], lower.words[0], upper.words[1], lower.words[1]}, right);
      }
    }
  }

  Tile* tiles_;
  Barrier* arrived_;
  int slot_ = 0;
  unsigned phase_ = 0;
};

}  // namespace tilewright::cuda
