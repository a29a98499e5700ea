// The group of warps that picks a block's tasks and loads their operands.
//
// Blocks take tasks from one list as they come free. It goes request by request and a few heads at
// a time, so that the keys in use stay in L2, and from the last rows, which see the most keys, to
// the first.
#pragma once

#include "ops/attention/cuda/prefill/feeder.cuh"

namespace tilewright::cuda {

template <class Layout>
class PrefillProducer {
 public:
  TILEWRIGHT_DEVICE PrefillProducer(const PrefillCall& call, typename Layout::Shared& shared)
      : call_(call), batch_(call.batch), shared_(shared) {}

  TILEWRIGHT_DEVICE void run() {
    unsigned index = blockIdx.x;
    for (unsigned number = 0;; ++number) {
      const PrefillTask& task = publish(find(index, shared_.tasks[(number + 1) % 2]), number);
      if (task.tiles == 0) {
        shared_.task_ring.filled(number).arrive();
        break;
      }
      // Asked for now, so that the answer is there when this task has been loaded.
      const unsigned next = threadIdx.x == 0 ? atomicAdd(call_.counters, 1) : 0;
      copy_queries(task, shared_.queries[number % Layout::kQuerySlots]);
      if constexpr (Layout::kFloat8) {
        load<false, true>(task, number);
      } else {
        is_float8(batch_.params.keys.dtype()) ? load<true, true>(task, number)
                                              : load<false, false>(task, number);
      }
      if (threadIdx.x == 0) shared_.next_task = gridDim.x + next;
      sync_at<kGroupThreads>(kProducerBarrier);
      index = shared_.next_task;
    }
    if (threadIdx.x == 0 && atomicInc(call_.counters + 1, gridDim.x - 1) == gridDim.x - 1) {
      call_.counters[0] = 0;
    }
  }

 private:
  using Operand = typename Layout::Operand;
  /// Enough that the longest tasks of the last heads start well before the end.
  static constexpr unsigned kTasksPerSection = 256;

  [[nodiscard]] TILEWRIGHT_DEVICE unsigned row_tiles(const DeviceRequest& request) const {
    return (request.rows + kTaskRows - 1U) / kTaskRows;
  }

  TILEWRIGHT_DEVICE PrefillTask find(unsigned index, const PrefillTask& previous) {
    const auto heads = static_cast<unsigned>(batch_.params.keys.heads);
    const auto task_count = [&](const DeviceRequest& request) {
      return heads * row_tiles(request);
    };
    DeviceRequest request;
    if (index < own_tasks_.end) {
      request = previous.request;
    } else {
      const auto place = cursor_.seek(batch_, index, task_count);
      request = place.request;
      if (request.rows == 0) return {};
      own_tasks_ = {place.start, place.start + task_count(request)};
    }
    const unsigned tiles = row_tiles(request);
    const unsigned own = index - own_tasks_.begin;
    const unsigned most_heads = max(kTasksPerSection / tiles, 1U);
    const unsigned first_head = own / (most_heads * tiles) * most_heads;
    const unsigned section_heads = min(most_heads, heads - first_head);
    const unsigned in_section = own - first_head * tiles;
    const int first_row = (tiles - 1 - in_section / section_heads) * kTaskRows;

    const Span rows = {first_row, min(first_row + kTaskRows, request.rows)};
    const Span boxes = batch_.keys_seen_by(request, rows).rounded_out(kBoxKeys);
    return {.request = request,
            .kv_head = static_cast<int>(first_head + in_section % section_heads),
            .first_row = first_row,
            .first_key = boxes.begin,
            .needed = boxes.within(request.keys_seen_by(request.tokens)),
            .tiles = max(boxes.size() - 1, 0) / Layout::kKeys + 1};
  }

  // From here on the producers read it from shared memory too, which spares their few registers.
  TILEWRIGHT_DEVICE const PrefillTask& publish(const PrefillTask& task, unsigned number) {
    PrefillTask& slot = shared_.tasks[number % 2];
    shared_.task_ring.wait_for_room(number);
    if (threadIdx.x == 0) slot = task;
    sync_at<kGroupThreads>(kProducerBarrier);
    return slot;
  }

  // In the order in which consumers want them: each tile's values after the next one's keys.
  template <bool kConvertsKeys, bool kConvertsValues>
  TILEWRIGHT_DEVICE void load(const PrefillTask& task, unsigned number) {
    const CacheHead head = task.head(call_);
    Feeder<Layout, false, kConvertsKeys> keys(head, task, shared_, item_);
    Feeder<Layout, true, kConvertsValues> values(head, task, shared_, item_);
    const int tiles = task.tiles;
#pragma unroll 1
    for (int tile = 0; tile <= tiles; ++tile) {
      if (tile < tiles) keys.deliver(tile);
      if (tile > 0) {
        values.deliver(tile - 1);
      } else {
        finish_copies();
        shared_.task_ring.filled(number).arrive();
      }
    }
    item_ += tiles;
  }

  TILEWRIGHT_DEVICE void copy_queries(const PrefillTask& task,
                                      typename Layout::QueryTile& tile) const {
    const HeadRows& source = batch_.params.query;
    const int width = static_cast<int>(batch_.params.keys.width);
    const QueryRow row(batch_, task.request, task.kv_head, task.first_row + threadIdx.x);
    const std::byte* const own = source.at(row.token, row.head);
    const auto copy = [&]<class Query>() {
      if constexpr (std::is_same_v<Query, Operand>) {
        copy_rows<kWarp>(tile, warp_index() * kWarp, own, width * sizeof(Operand));
      } else {
#pragma unroll 2
        for (int channel = 0; channel < Layout::kWidth; channel += 8) {
          const auto codes = channel < width
                                 ? load_chunk<8>(reinterpret_cast<const Query*>(own) + channel)
                                 : Chunk<Query, 8>{};
          tile.at(threadIdx.x, channel / 8) = bits_as<uint4>(widen<Operand>(codes));
        }
      }
    };
    if constexpr (Layout::kFloat8) {
      copy.template operator()<Operand>();
    } else {
      visit_query<Operand>(source.dtype, copy);
    }
  }

  const PrefillCall& call_;
  const AttentionBatch& batch_;
  typename Layout::Shared& shared_;
  RequestCursor cursor_;
  RangeOf<unsigned> own_tasks_;  // Of the previous task's request.
  unsigned item_ = 0;            // Tiles sent so far.
};

}  // namespace tilewright::cuda
