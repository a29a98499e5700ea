// Attention for requests with few rows, whose time goes to reading the cache.
//
// A task is up to 64 rows of one cache head. Tasks are laid end to end by their number of keys, and
// each block takes an equal stretch of that line, so any mix of lengths is balanced. Within a
// stretch, warps share out the rows and keys. A task that spans blocks is finished by whichever is
// last, always in the order of the keys. If a head mapping sends the heads of a group apart, each
// of them gets a pass: a task for the whole group, of which only that head's rows are kept.
#pragma once

#include "ops/attention/cuda/decode/warp_job.cuh"

namespace tilewright::cuda {

inline constexpr int kDecodeWarps = 8;
inline constexpr int kDecodeThreads = kDecodeWarps * kWarp;

struct DecodeCall {
  CacheMaps maps;
  AttentionBatch batch;
  Divisor blocks;
  Divisor slices;  ///< Values wider than an engine's are summed in several tasks.
  unsigned tasks_per_tile;
  int task_row_bits;     ///< log₂ of the most rows in a task.
  int unit_bits;         ///< log₂ of the boxes in a unit of length.
  unsigned length_mask;  ///< A task's length is rounded up to clear these bits.
  std::byte* partials;   ///< Room for twice as many tasks' rows as there are blocks.
  unsigned* counters;    ///< Of finished parts, by the task's first block.
};

/// Each warp's `kWarpBytes` follow.
struct alignas(8 * kSlabBytes) DecodeShared {
  Barrier barriers[kDecodeWarps][WarpMemory::kBarriers];
  unsigned warp_lengths[kDecodeWarps];
  PatternRows<kWarpRows> patterns[kDecodeWarps];
};

template <class Engine>
class DecodeBlock {
 public:
  static constexpr int kWidth = Engine::kWidth;
  using Row = PartialRow<kWidth>;

  TILEWRIGHT_DEVICE explicit DecodeBlock(const DecodeCall& call)
      : call_(call),
        batch_(call.batch),
        shared_(dynamic_shared<DecodeShared>()),
        warp_(warp_index()),
        engine_({rows_of(warp_), shared_.barriers[warp_]}) {}

  TILEWRIGHT_DEVICE void run() {
    shared_.warp_lengths[warp_] = touch_parameters(call_);
    await_inputs();
    if (has_mapping() && batch_.splits_groups()) passes_ = batch_.group.value();
    const auto length = [&](const DeviceRequest& request) { return length_of(request); };
    RequestCursor cursor;
    unsigned total = cursor.read(batch_, length);
    if (batch_.request_count > kWarp) total += later_lengths();
    stretch_length_ = max((total + call_.blocks.value() - 1) / call_.blocks, 1);
    while (stretch_length_ <= kTaskOverhead) stretch_length_ *= 2;
    const unsigned end = min((blockIdx.x + 1) * stretch_length_, total);
    for (unsigned position = blockIdx.x * stretch_length_; position < end;) {
      const Task task = task_at(cursor.seek(batch_, position, length), position);
      attend(task, {position, min(task.span.end, end)});
      finish(task);
      position = task.span.end;
    }
  }

 private:
  using Stretch = RangeOf<unsigned>;
  static constexpr unsigned kTaskOverhead = 8;  ///< What starting and ending cost, in boxes.
  static constexpr int kQuads = kWidth / kQuad;

  struct Task {
    DeviceRequest request;
    Stretch span;
    Span rows;
    int group;  ///< Of query heads.
    int pass;
    int first_value;

    /// 2^this warps cover the rows, and each such set of warps takes a share of the keys.
    [[nodiscard]] TILEWRIGHT_DEVICE int set_bits() const {
      return 32 - __clz((rows.size() - 1) / kWarpRows);
    }
  };

  [[nodiscard]] TILEWRIGHT_DEVICE bool has_mapping() const {
    return Engine::kServes != Scope::kRows && batch_.params.head_mapping;
  }

  [[nodiscard]] TILEWRIGHT_DEVICE static unsigned box_count(Span keys) {
    return (keys.end + kBoxKeys - 1U) / kBoxKeys - keys.begin / static_cast<unsigned>(kBoxKeys);
  }
  [[nodiscard]] TILEWRIGHT_DEVICE unsigned task_length(const DeviceRequest& request) const {
    const unsigned units = box_count(request.keys_seen_by(request.tokens)) >> call_.unit_bits;
    return (units + kTaskOverhead + call_.length_mask) & ~call_.length_mask;
  }
  [[nodiscard]] TILEWRIGHT_DEVICE unsigned row_tiles(const DeviceRequest& request) const {
    return ((request.rows - 1) >> call_.task_row_bits) + 1;
  }
  [[nodiscard]] TILEWRIGHT_DEVICE unsigned length_of(const DeviceRequest& request) const {
    return call_.tasks_per_tile * passes_ * row_tiles(request) * task_length(request);
  }

  [[nodiscard]] TILEWRIGHT_DEVICE Row* rows_of(int warp) const {
    return reinterpret_cast<Row*>(reinterpret_cast<std::byte*>(&shared_ + 1) +
                                  warp * Engine::kWarpBytes);
  }

  // Of the requests after the first 32.
  TILEWRIGHT_DEVICE unsigned later_lengths() {
    unsigned length = 0;
#pragma unroll 1
    for (int i = kWarp + threadIdx.x; i < batch_.request_count; i += kDecodeThreads) {
      length += length_of(batch_.request(i));
    }
    length = __reduce_add_sync(kAllLanes, length);
    if (lane_index() == 0) shared_.warp_lengths[warp_] = length;
    __syncthreads();
    length = 0;
    for (const unsigned part : shared_.warp_lengths) length += part;
    return length;
  }

  [[nodiscard]] TILEWRIGHT_DEVICE Task task_at(const RequestCursor::Place& place,
                                               unsigned position) const {
    const DeviceRequest& request = place.request;
    const unsigned length = task_length(request);
    const unsigned index = (position - place.start) / length;
    const unsigned start = place.start + index * length;
    const unsigned tile = index / passes_ / call_.slices;
    const int first_row = tile % row_tiles(request) << call_.task_row_bits;
    return {.request = request,
            .span = {start, start + length},
            .rows = {first_row, min(first_row + (1 << call_.task_row_bits), request.rows)},
            .group = static_cast<int>(tile / row_tiles(request)),
            .pass = static_cast<int>(index % passes_),
            .first_value = index / passes_ % call_.slices * kWidth};
  }

  // Leaves each warp's results for the task's `part` of the line in shared memory.
  TILEWRIGHT_DEVICE void attend(const Task& task, Stretch part) {
    const Span seen = batch_.keys_seen_by(task.request, task.rows);
    const unsigned count = box_count(seen);
    // Rounding does no harm, as long as neighbouring blocks round alike.
    const float per_unit = __fdividef(count, task.span.size());
    const auto box_at = [&](unsigned position) {
      const unsigned box = __float2uint_rn(per_unit * (position - task.span.begin));
      return position == task.span.end ? count : min(box, count);
    };
    const Stretch boxes = {box_at(part.begin), box_at(part.end)};
    const auto key_before = [&](unsigned warp) {
      const unsigned box = boxes.begin + boxes.size() * warp / kDecodeWarps;
      return (seen.begin & -kBoxKeys) + static_cast<int>(box) * kBoxKeys;
    };
    const int set_size = 1 << task.set_bits();
    const int leader = warp_ & -set_size;
    const Span keys = seen.within({key_before(leader), key_before(leader + set_size)});
    const unsigned kv_head = has_mapping()
                                 ? batch_.mapped_head(task.group * batch_.group.value() + task.pass)
                                 : task.group;
    const CacheHead head{batch_, call_.maps, task.request, keys, kv_head};
    const int first_row = task.rows.begin + (warp_ - leader) * kWarpRows;
    if constexpr (Engine::kServes == Scope::kAll)
      shared_.patterns[warp_].start(head, task.group, first_row);
    engine_.run({.head = head,
                 .pattern = shared_.patterns[warp_],
                 .group = task.group,
                 .first_row = first_row,
                 .first_value = task.first_value});
  }

  // Merges the warps' results, and then, if other blocks have parts of the task, theirs. Both go
  // through the same instructions, which the last block then need not fetch.
  TILEWRIGHT_DEVICE void finish(const Task& task) {
    const unsigned first_block = task.span.begin / stretch_length_;
    const int blocks = (task.span.end - 1) / stretch_length_ - first_block + 1;
    // Numbered by the sum of two blocks, so that no two tasks' parts meet.
    const auto saved_by = [&](unsigned block) {
      return reinterpret_cast<Row*>(call_.partials) +
             ((first_block + block) << call_.task_row_bits);
    };
    const int count = (task.rows.size() * kQuads + kWarp - 1) & -kWarp;  // For whole warps.
    __syncthreads();
#pragma unroll 1
    for (bool of_warps = true;; of_warps = false) {
      const bool saves = of_warps && blocks > 1;
      const int parts = of_warps ? kDecodeWarps >> task.set_bits() : blocks;
      const unsigned stride =
          of_warps ? Engine::kWarpBytes << task.set_bits() : sizeof(Row) << call_.task_row_bits;
#pragma unroll 1
      for (unsigned i = threadIdx.x; i < count; i += kDecodeThreads) {
        const unsigned row = i / kQuads;
        const unsigned quad = i % kQuads;
        const Row* const first =
            of_warps ? rows_of(row / kWarpRows) + row % kWarpRows : saved_by(first_block) + row;
        const RowQuad total = merge_rows(first, stride, parts, quad);
        if (saves) {
          Row& saved = saved_by(blockIdx.x)[row];
          saved.sums[quad] = encode<float>(total.sums);
          if (quad == 0) saved.state = total.state;
        } else {
          write(task, row, quad, total);
        }
      }
      __syncthreads();
      if (!saves || !is_last_of(blocks, call_.counters[first_block])) return;
    }
  }

  // Publishes the block's writes. The last block sees everyone's, and leaves the counter at zero.
  TILEWRIGHT_DEVICE static bool is_last_of(int parts, unsigned& counter) {
    unsigned earlier = 0;
    if (threadIdx.x == 0) {
      asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                   : "=r"(earlier)
                   : "l"(&counter), "r"(parts - 1)
                   : "memory");
    }
    return __syncthreads_or(static_cast<int>(earlier) == parts - 1 ? 1 : 0) != 0;
  }

  TILEWRIGHT_DEVICE void write(const Task& task, int row, int quad, const RowQuad& total) const {
    const PagedAttentionParams& params = batch_.params;
    QueryRow query(batch_, task.request, task.group, task.rows.begin + row);
    if (passes_ > 1 && query.head % batch_.group != task.pass) query.live = false;
    const int channel = task.first_value + quad * kQuad;
    const float factor = finish_row(params, query, total.state, channel == 0);
    visit_output(params, [&]<class T>() {
      RowOutput<T, false>(params, query, factor).write(channel, total.sums);
    });
  }

  const DecodeCall& call_;
  const AttentionBatch& batch_;
  DecodeShared& shared_;
  int warp_;
  Engine engine_;
  unsigned passes_ = 1;
  unsigned stretch_length_ = 0;
};

// With room for two blocks, the next kernel can start while this one ends.
template <class Engine>
__global__ void __launch_bounds__(kDecodeThreads,
                                  Engine::kWidth <= 128 && Engine::kUsesTensorCores ? 2 : 1)
    decode_attention(const __grid_constant__ DecodeCall call) {
  if (threadIdx.x == 0) call.maps.prefetch();
  DecodeBlock<Engine>(call).run();
}

}  // namespace tilewright::cuda
