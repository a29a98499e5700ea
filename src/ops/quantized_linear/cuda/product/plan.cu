#include "ops/quantized_linear/cuda/product/plan.cuh"

#include <algorithm>

#include "cuda/cluster.cuh"

namespace tilewright::cuda {
namespace {

constexpr int kSharedBytes =
    228 << 10;                       // Of a multiprocessor. The driver keeps 1 KiB of a block's.
constexpr int kSharingTokens = 128;  // From here on, x alone would use up most of L2's bandwidth.
constexpr int kAlignment = alignof(Patch);

struct Choice {
  ProductKernel kernel;
  int splits;
};

/// A cluster stays within one processing cluster of 16 or 18 multiprocessors, or rarely fewer.
int64_t blocks_at_once(int multiprocessors, int splits) {
  return splits <= 2 ? multiprocessors : round_down(multiprocessors * 10 / 11, splits);
}

/// An estimate, in cycles of the busiest multiprocessor.
int64_t cycles_of(const Choice& choice, int64_t tiles, const StagedWeight& weight,
                  const EngineCosts& costs, int multiprocessors) {
  const int tokens = choice.kernel.tokens;
  const int64_t pieces =
      ceil_div(weight.stages(), choice.splits) * weight.stage_inputs / kPieceInputs;
  const int64_t multiplying = int64_t{4} * tokens * costs.operand_bytes;
  const int64_t bytes = weight.stage_bytes * kPieceInputs / weight.stage_inputs +
                        tokens * kPieceInputs * costs.operand_bytes;
  const int64_t each =
      std::max({multiplying + costs.decode_cycles / 2, int64_t{costs.decode_cycles}, bytes / 30});
  const int64_t finishing = choice.splits == 1 ? 500 + 12 * tokens : 2000 + 40 * tokens;
  const int64_t blocks = tiles * choice.splits;
  if (blocks_together(tokens) == 1) {
    return ceil_div(blocks, blocks_at_once(multiprocessors, choice.splits)) *
           (pieces * each + finishing);
  }
  // Two blocks hide each other's latencies, and take half as long again as one.
  const int64_t at_once = blocks_at_once(multiprocessors, choice.splits);
  const int64_t halves = blocks <= at_once ? 2 : 3 * ceil_div(blocks, 2 * at_once);
  return halves * (pieces * each + finishing) / 2;
}

/// Gives each next slot to the ring that holds fewer inputs.
ProductMemory lay_out(const QuantizedLinearParams& params, const StagedWeight& weight,
                      const Choice& choice, const EngineCosts& costs, bool one_tile_each) {
  const int tokens = choice.kernel.tokens;
  const int slot_row = choice.kernel.slabs * kSlabBytes;
  const int scale_bytes = params.x_scales.group_size > 0 ? kBatchSteps * tokens * 4 : 0;
  const int chunk_bytes = sizeof(SumChunk<float>);
  ProductMemory memory{.patches = weight.lookup_bytes, .x_slots = 2, .stage_slots = 2};
  memory.x = memory.patches + (costs.needs_patches ? kTileParts * sizeof(Patch) : 0);
  const auto place = [&](ProductMemory each) {
    each.stages = each.x + each.x_slots * tokens * slot_row;
    each.x_scales = each.stages + each.stage_slots * weight.stage_bytes;
    each.chunks = each.x_scales + each.x_slots * scale_bytes;
    each.bytes = each.chunks + (one_tile_each ? kOverrunBytes : 2 * chunk_bytes);
    return each;
  };
  const int64_t room = kSharedBytes / blocks_together(tokens) - kAlignment -
                       round_up(sizeof(ProductShared), kAlignment);
  for (memory = place(memory);;) {
    ProductMemory more{};
    // Consumers hold a slot of x longer than a stage, so one does not count.
    const int x_inputs = (memory.x_slots - 1) * slot_row / costs.operand_bytes;
    const bool x_first = x_inputs < memory.stage_slots * weight.stage_inputs;
    const auto grown = [&](bool x) {
      more = memory;
      ++(x ? more.x_slots : more.stage_slots);
      more = place(more);
      return more.bytes <= room && std::max(more.x_slots, more.stage_slots) <= kMostSlots;
    };
    if (!grown(x_first) && !grown(!x_first)) break;
    memory = more;
  }
  if (one_tile_each) {
    const int chunks = choice.splits > 1 ? tokens / kChunkTokens : 2;
    memory.chunks = memory.x;
    memory.bytes = std::max(memory.bytes, memory.x + chunks * chunk_bytes);
  }
  return memory;
}

}  // namespace

DenseSchedule::DenseSchedule(int64_t token_count, int64_t out_width, Gate out_gate, int stage_count,
                             int tokens_each, int split_count, int sharer_count)
    : tokens(static_cast<int>(token_count)),
      width(static_cast<int>(out_width)),
      gate(out_gate),
      stages(stage_count),
      tile_tokens(tokens_each),
      splits(split_count),
      sharers(sharer_count) {
  const int64_t token_tiles = ceil_div(tokens, tile_tokens);
  const int64_t across = ceil_div(channel_tiles(width, gate), sharers);
  const int64_t band = std::min<int64_t>(kBandTokens / tile_tokens, token_tiles);
  const int64_t before_last = round_down(token_tiles - 1, band);
  const int64_t all = token_tiles * across * sharers * split_count;
  if (std::max(all, token_count) > int64_t{1} << 30) throw ValueError("too many rows for a GPU");
  token_tiles_in_band = Divisor(band);
  token_tiles_in_last_band = Divisor(token_tiles - before_last);
  tiles_in_band = Divisor(band * across);
  first_of_last_band = static_cast<int>(before_last * across);
  count = static_cast<int>(all);
}

ProductPlan plan_product(const QuantizedLinearParams& params, const StagedWeight& weight,
                         ProductKernels kernels, const EngineCosts& costs) {
  const int multiprocessors = multiprocessor_count();
  const int64_t tokens = params.x.count();
  const int64_t width = params.epilogue.width;
  const Gate gate = params.epilogue.activation.gate;
  const int64_t channel_tiles = DenseSchedule::channel_tiles(width, gate);
  Choice best{};
  int64_t least = std::numeric_limits<int64_t>::max();
  for (const ProductKernel& kernel : kernels) {
    const int64_t tiles = channel_tiles * ceil_div(tokens, kernel.tokens);
    for (int splits = 1; splits <= std::clamp(weight.stages(), 1, kMaxClusterBlocks); splits *= 2) {
      const int64_t cycles = cycles_of({kernel, splits}, tiles, weight, costs, multiprocessors);
      if (cycles < least) best = {kernel, splits};
      least = std::min(least, cycles);
    }
  }
  const int sharers =
      best.splits == 1 && channel_tiles > 1 && best.kernel.tokens >= kSharingTokens ? 2 : 1;
  const DenseSchedule schedule(tokens, width, gate, weight.stages(), best.kernel.tokens,
                               best.splits, sharers);

  const int64_t resident =
      round_down(int64_t{multiprocessors} * blocks_together(best.kernel.tokens), sharers);
  const int64_t blocks =
      best.splits > 1 ? schedule.count : std::min<int64_t>(schedule.count, resident);
  const ProductMemory memory = lay_out(params, weight, best, costs, blocks == schedule.count);
  const auto cluster = static_cast<unsigned>(best.splits * sharers);
  return {best.kernel,
          schedule,
          memory,
          {.blocks = blocks,
           .threads = kProductThreads,
           .shared_bytes = memory.bytes,
           .cluster_size = cluster > 1 ? cluster : 0}};
}

}  // namespace tilewright::cuda
