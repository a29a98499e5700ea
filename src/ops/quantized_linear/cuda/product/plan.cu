#include "ops/quantized_linear/cuda/product/plan.cuh"

#include <algorithm>

#include "cuda/cluster.cuh"

namespace tilewright::cuda {
namespace {

constexpr int kSharedBytes =
    228 << 10;                       // Of a multiprocessor. The driver keeps 1 KiB of a block's.
constexpr int kSharingTokens = 128;  // From here on, x alone would use up most of L2's bandwidth.
constexpr int kLaunchCycles =
    14000;  // From one kernel's last result to the next one's first product.
constexpr int kAlignment = alignof(Patch);

struct Choice {
  ProductKernel kernel;
  int splits;
  int64_t cycles = std::numeric_limits<int64_t>::max();
};

/// A cluster stays within one processing cluster of 16 or 18 multiprocessors, or rarely fewer.
int64_t blocks_at_once(int multiprocessors, int splits) {
  return splits <= 2 ? multiprocessors : round_down(multiprocessors * 10 / 11, splits);
}

/// An estimate, in cycles of the busiest multiprocessor.
int64_t cycles_of(const Choice& choice, const ProductShape& shape, const StagedWeight& weight,
                  const EngineCosts& costs, int multiprocessors) {
  const int tokens = choice.kernel.tokens;
  const int64_t tiles =
      shape.channel_tiles.size() * std::max(ceil_div(shape.rows, tokens), shape.segments);
  const int64_t pieces = ceil_div(shape.stages, choice.splits) * weight.stage_inputs / kPieceInputs;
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
ProductMemory lay_out(const ProductCall& call, const Choice& choice, const EngineCosts& costs,
                      bool one_tile_each) {
  const StagedWeight& weight = call.weight;
  const int tokens = choice.kernel.tokens;
  const int slot_row = choice.kernel.slabs * kSlabBytes;
  const int periods = call.x_scales.group_size > 0 ? kPieceInputs / call.period : 0;
  const int scale_bytes = periods * tokens * 4;
  const int all_terms = terms_slots(tokens) * terms_bytes(tokens);
  static_assert(sizeof(ResultChunk) >= sizeof(SumChunk<float>));
  const int chunk_bytes = sizeof(ResultChunk);
  ProductMemory memory{
      .patches = weight.lookup_bytes, .periods = periods, .x_slots = 2, .stage_slots = 2};
  memory.x = memory.patches + (costs.needs_patches ? kTileParts * sizeof(Patch) : 0);
  const auto place = [&](ProductMemory each) {
    each.stages = each.x + each.x_slots * tokens * slot_row;
    each.x_scales = each.stages + each.stage_slots * weight.stage_bytes;
    each.chunks = each.x_scales + each.x_slots * scale_bytes;
    each.bytes = each.chunks + (one_tile_each ? kOverrunBytes : 2 * chunk_bytes);
    return each;
  };
  const int64_t room = kSharedBytes / blocks_together(tokens) - kAlignment -
                       round_up(sizeof(ProductShared), kAlignment) - all_terms;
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
  memory.terms = memory.bytes;
  memory.bytes += all_terms;
  return memory;
}

Choice choose(const ProductShape& shape, const StagedWeight& weight, ProductKernels kernels,
              const EngineCosts& costs) {
  if (shape.segments > 0) {
    // Lengths are unknown, so tiles are a little longer than the mean, and usually one is enough.
    const auto holds_mean = [&](const ProductKernel& kernel) {
      return 4 * kernel.tokens * shape.segments >= 5 * shape.rows;
    };
    kernels = {std::find_if(kernels.begin(), kernels.end() - 1, holds_mean), 1};
  }
  const int multiprocessors = multiprocessor_count();
  Choice best = {kernels.front(), 1};
  for (const ProductKernel& kernel : kernels) {
    for (int splits = 1; splits <= std::clamp(shape.stages, 1, kMaxClusterBlocks); splits *= 2) {
      const int64_t cycles = cycles_of({kernel, splits}, shape, weight, costs, multiprocessors);
      if (cycles < best.cycles) best = {kernel, splits, cycles};
    }
  }
  return best;
}

Schedule schedule_of(const Epilogue& epilogue, const ProductShape& shape, const Choice& choice) {
  const int tokens = choice.kernel.tokens;
  const int sharers =
      choice.splits == 1 && shape.channel_tiles.size() > 1 && tokens >= kSharingTokens ? 2 : 1;
  const int64_t token_tiles = shape.segments > 0
                                  ? shape.segments + (shape.rows - shape.segments) / tokens
                                  : ceil_div(shape.rows, tokens);
  const int64_t across = ceil_div(shape.channel_tiles.size(), sharers);
  const int64_t band =
      shape.segments > 0 ? 1 : std::min<int64_t>(Schedule::kBandTokens / tokens, token_tiles);
  const int64_t before_last = round_down(token_tiles - 1, band);
  const int64_t count = token_tiles * across * sharers * choice.splits;
  if (std::max(count, shape.rows) > kMostRows) throw ValueError("too many rows for a GPU");
  return {.tokens = static_cast<int>(shape.rows),
          .width = static_cast<int>(epilogue.width),
          .gate = epilogue.activation.gate,
          .stages = shape.stages,
          .tile_tokens = tokens,
          .first_channel_tile = static_cast<int>(shape.channel_tiles.begin),
          .splits = Divisor(choice.splits),
          .sharers = sharers,
          .token_tiles_in_band = Divisor(band),
          .token_tiles_in_last_band = Divisor(token_tiles - before_last),
          .tiles_in_band = Divisor(band * across),
          .first_of_last_band = static_cast<int>(before_last * across),
          .count = static_cast<int>(count)};
}

ProductPlan plan_of(const ProductCall& call, const ProductShape& shape, const Choice& choice,
                    const EngineCosts& costs) {
  const Schedule schedule = schedule_of(call.epilogue, shape, choice);
  const int64_t resident = round_down(
      int64_t{multiprocessor_count()} * blocks_together(choice.kernel.tokens), schedule.sharers);
  const int64_t blocks =
      choice.splits > 1 ? schedule.count : std::min<int64_t>(schedule.count, resident);
  const ProductMemory memory = lay_out(call, choice, costs, blocks == schedule.count);
  const auto cluster = static_cast<unsigned>(choice.splits * schedule.sharers);
  return {choice.kernel,
          schedule,
          memory,
          {.blocks = blocks,
           .threads = kProductThreads,
           .shared_bytes = memory.bytes,
           .cluster_size = cluster > 1 ? cluster : 0}};
}

}  // namespace

std::pair<ProductPlan, std::optional<ProductPlan>> plan_product(const ProductCall& call,
                                                                const ProductShape& shape,
                                                                ProductKernels kernels,
                                                                const EngineCosts& costs) {
  const Choice whole = choose(shape, call.weight, kernels, costs);
  const int64_t token_tiles = ceil_div(shape.rows, kernels.back().tokens);
  const int64_t in_waves =
      round_down(token_tiles * shape.channel_tiles.end, multiprocessor_count());
  const int64_t cut = round_down(in_waves / token_tiles, 2);  // Pairs of blocks share x.
  // A wave of 8-bit tiles is too short to repay another launch.
  if (shape.segments == 0 && costs.operand_bytes == 2 && cut > 0 && cut < shape.channel_tiles.end) {
    ProductShape head = shape;
    ProductShape tail = shape;
    head.channel_tiles.end = tail.channel_tiles.begin = cut;
    const Choice first = choose(head, call.weight, kernels, costs);
    const Choice second = choose(tail, call.weight, kernels, costs);
    if (first.cycles + kLaunchCycles + second.cycles < whole.cycles) {
      return {plan_of(call, head, first, costs), plan_of(call, tail, second, costs)};
    }
  }
  return {plan_of(call, shape, whole, costs), std::nullopt};
}

}  // namespace tilewright::cuda
