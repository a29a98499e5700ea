#include <bit>

#include "ops/attention/cuda/decode/fma_engine.cuh"
#include "ops/attention/cuda/decode/launch.cuh"
#include "ops/attention/cuda/kernels.cuh"

namespace tilewright::cuda {

DecodeCall plan_decode(const AttentionBatch& batch, int64_t rows, int width) {
  const PagedAttentionParams& params = batch.params;
  const int row_bits =
      std::bit_width(std::clamp<std::uint64_t>(rows, kWarpRows, kWarpRows * kDecodeWarps) - 1);
  const int64_t slices = std::max<int64_t>(ceil_div(params.values.width, width), 1);
  const int64_t groups =
      params.head_mapping ? params.head_mapping.count() / params.group_size : params.keys.heads;
  const int64_t tasks_per_tile = groups * slices;

  // Most of the processors can fill the memory bus. If the tasks are few and alike, giving each the
  // same number of blocks then keeps any block from having to start twice.
  const int processors = multiprocessor_count();
  const int64_t tasks = params.request_count() * ceil_div(rows, 1 << row_bits) * tasks_per_tile;
  const int64_t each = std::bit_floor<std::uint64_t>(processors / tasks);
  const bool page_is_tile =
      params.keys.page_size == 2 * kBoxKeys && width * size_of(params.keys.dtype()) <= kSlabBytes;
  // Without the TMA, it takes nearly all of them.
  const bool lanes_copy = batch.is_classic && params.keys.page_size != kBoxKeys && !page_is_tile;
  const bool even = each * tasks * 10 >= processors * (lanes_copy ? 9 : 7);

  // The line is measured in 32 bits. A real batch is far from needing a unit above one box.
  const int64_t most_tasks =
      ((params.token_count * params.group_size >> row_bits) + params.request_count()) *
      tasks_per_tile * (params.head_mapping ? params.group_size : 1);
  if (most_tasks > 1 << 24) throw ValueError("a GPU takes at most 2^24 tiles of queries in a call");
  const int64_t most_keys = params.page_table.columns() * params.keys.page_size;
  const std::uint64_t most_units =
      most_tasks * (std::min<int64_t>(most_keys, kMaxAttentionIndex) / kBoxKeys);
  return {.batch = batch,
          .blocks = Divisor(even ? each * tasks : processors),
          .slices = Divisor(slices),
          .tasks_per_tile = static_cast<unsigned>(tasks_per_tile),
          .task_row_bits = row_bits,
          .unit_bits = static_cast<int>(std::bit_width(most_units >> 30)),
          .length_mask = even ? static_cast<unsigned>(each - 1) : 0};
}

void launch_decode(const AttentionBatch& batch, DType operand, int64_t rows, cudaStream_t stream) {
  const AttentionBatch own = batch.regrouped();
  const int64_t own_rows = rows * own.group.value() / batch.group.value();
  visit_float(has_whole_pieces(own.params) ? operand : DType::kFloat32, [&]<class Operand>() {
    if constexpr (std::is_same_v<Operand, float>) {
      launch_engine<FmaEngine>(own, own_rows, stream);
    } else {
      launch_tensor_decode<Operand>(own, own_rows, stream);
    }
  });
}

}  // namespace tilewright::cuda
