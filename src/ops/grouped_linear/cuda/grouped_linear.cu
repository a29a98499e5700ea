#include "ops/grouped_linear/cuda/rounds.cuh"

namespace tilewright::cuda {
namespace {

bool has_no_segment(const GroupsView& groups) {
  return groups.has_segments && !groups.ends && !groups.counts;
}

void launch(const GroupedLinearParams& params, cudaStream_t stream) {
  if (has_no_segment(params.groups)) return;
  const QuantizedLinearParams& first = params.product.first;
  Rounds rounds(
      params.groups, first.epilogue.out.count(),
      {"grouped_linear: `ids` must be below the number of matrices",
       "grouped_linear: `ends`, or `starts` and `counts`, must give ranges of the rows of `out`",
       "grouped_linear: `order` must stay within the columns of `x`",
       "grouped_linear: `groups` must be below the number of groups"});
  const int64_t row_bytes = copied_row_bytes(first, rounds.sorts());
  ScratchLayout layout;
  const int64_t copy = layout.add(rounds.reserve(layout, row_bytes) * row_bytes);
  const Scratch scratch(stream, layout.bytes());
  for (int64_t round = 0; round < rounds.count(); ++round) {
    Grouping grouping = rounds.start(round, scratch.data(), stream);
    grouping.map.weights = params.row_weights;
    multiply(params.product, grouping, scratch.data() + copy, stream);
  }
}

void launch(const AddLoraParams& params, cudaStream_t stream) {
  if (has_no_segment(params.groups)) return;
  StackedProduct shrink = params.shrink;
  StackedProduct expand = params.expand;
  Rounds rounds(
      params.groups, expand.first.epilogue.out.count(),
      {"add_lora: `ids` must be below the number of adapters",
       "add_lora: `ends`, or `starts` and `counts`, must give ranges of the rows of `out`"});
  const ScratchRows inner = {shrink.first.x.dtype(), shrink.first.weight.channels};
  const int64_t row_bytes = copied_row_bytes(shrink.first, rounds.sorts());
  ScratchLayout layout;
  const int64_t rows = rounds.reserve(layout, row_bytes + inner.row_bytes());
  const int64_t copy = layout.add(rows * row_bytes);
  const int64_t shrunk = layout.add(rows * inner.row_bytes());
  const Scratch scratch(stream, layout.bytes());
  shrink.first.epilogue.out = expand.first.x = inner.at(scratch.data() + shrunk, rows);
  for (int64_t round = 0; round < rounds.count(); ++round) {
    const Grouping grouping = rounds.start(round, scratch.data(), stream);
    multiply(shrink, without_scatter(grouping), scratch.data() + copy, stream);
    multiply(expand, without_gather(grouping), nullptr, stream);
  }
}

}  // namespace

TILEWRIGHT_CUDA_ENTRY(grouped_linear, GroupedLinearParams, launch)
TILEWRIGHT_CUDA_ENTRY(add_lora, AddLoraParams, launch)

}  // namespace tilewright::cuda
