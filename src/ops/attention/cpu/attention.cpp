// The attention loop, for prefill and decode alike.
//
// A task walks its keys tile by tile. Within a tile, each strip of rows goes through scores,
// softmax and values before the next strip starts, so scores never leave L1 and a causal strip
// stops at its own diagonal.
#include <atomic>
#include <memory>
#include <utility>

#include "cpu/dispatch.h"
#include "cpu/nvfp4.h"
#include "cpu/subnormals.h"
#include "cpu/threads.h"
#include "ops/attention/cpu/latent_loader.h"
#include "ops/attention/cpu/pattern.h"
#include "ops/attention/cpu/softmax.h"
#include "ops/attention/cpu/tile_loader.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {
namespace {

/// Rows' softmax states, with their sums of values.
struct Accumulators {
  SoftmaxState* states;
  float* sums;
  int64_t stride;  ///< Of `sums`.

  [[nodiscard]] float* sums_of(int64_t row) const { return sums + row * stride; }
  [[nodiscard]] Accumulators from(int64_t row) const {
    return {states + row, sums_of(row), stride};
  }
};

/// What all tasks of one call share.
template <class Loader>
struct Context {
  static constexpr int64_t kScoresStride =
      spread_stride(Loader::kTileKeys * sizeof(float)) / sizeof(float);

  Context(const AttentionCall& call, Workspace& workspace)
      : call(call),
        params(call.params),
        multiplier(select_multiplier(params.query.dtype, call.operand_dtype())),
        strip_rows(Loader::strip_rows(multiplier)),
        plan(plan_attention(call, short_strip_rows(multiplier), workspace)),
        rope_start(round_up(params.keys.width, kDepthPadding)),
        sums_width(round_up(params.values.width, kPanelWidth)),
        sums_stride(spread_stride(sums_width * sizeof(float)) / sizeof(float)),
        query_stride(left_stride_for(multiplier, rope_start + call.rope_width())),
        weights_stride(left_stride_for(multiplier, Loader::kTileKeys)),
        partials{workspace.take<SoftmaxState>(plan.partial_rows),
                 workspace.take<float>(plan.partial_rows * sums_stride), sums_stride} {
    const int64_t rows = round_up(plan.max_rows, kRowPadding);
    queries = workspace.take_each<std::byte>(plan.workers, rows * query_stride);
    // Rows for the merged splits, then for the one in hand.
    states = workspace.take_each<SoftmaxState>(plan.workers, 2 * rows);
    sums = workspace.take_each<float>(plan.workers, 2 * rows * sums_stride);
    const int64_t strip = std::min(rows, round_up(strip_rows, kRowPadding));
    scores = workspace.take_each<float>(plan.workers, strip * kScoresStride);
    weights = workspace.take_each<std::byte>(plan.workers, strip * weights_stride);
    tiles = workspace.take_each<std::byte>(plan.workers, Loader::scratch_bytes(call, multiplier));
  }

  const AttentionCall& call;
  const PagedAttentionParams& params;
  const Multiplier& multiplier;
  int64_t strip_rows;
  AttentionPlan plan;
  int64_t rope_start;  ///< In a query's row.
  int64_t sums_width;
  int64_t sums_stride;
  int64_t query_stride;
  int64_t weights_stride;
  Accumulators partials;
  PerWorker<std::byte> queries;
  PerWorker<SoftmaxState> states;
  PerWorker<float> sums;
  PerWorker<float> scores;
  PerWorker<std::byte> weights;
  PerWorker<std::byte> tiles;
};

template <class Loader>
class TaskRunner {
 public:
  TaskRunner(const Context<Loader>& context, const AttentionTask& task, int worker)
      : context_(context),
        params_(context.params),
        task_(task),
        request_(context.call.request(task.request)),
        rows_(task.rows()),
        worker_(worker),
        pattern_(params_, task),
        loader_(context.call, task, context.multiplier, context.tiles[worker]) {}

  void run() {
    const MultiplierScope scope(context_.multiplier, rows_);
    copy_queries();
    task_.pending_splits == nullptr ? run_all_splits() : run_own_splits();
  }

 private:
  void run_all_splits() {
    const Accumulators total = {context_.states[worker_], context_.sums[worker_],
                                context_.sums_stride};
    const Accumulators part = total.from(round_up(rows_, kRowPadding));
    attend(total, task_.splits.begin);
    for (int64_t split = task_.splits.begin + 1; split < task_.splits.end; ++split) {
      attend(part, split);
      for (int64_t row = 0; row < rows_; ++row) merge(total, part, row);
    }
    for_each_row({0, rows_}, [&](int64_t row, int64_t token, int64_t head) {
      write_row(total.states[row], total.sums_of(row), token, head);
    });
  }

  // Whichever task finishes last merges, always in the order of the keys.
  void run_own_splits() {
    for (int64_t split = task_.splits.begin; split < task_.splits.end; ++split) {
      attend(partial_of(split), split);
    }
    const int64_t own = task_.splits.size();
    if (std::atomic_ref(*task_.pending_splits).fetch_sub(own, std::memory_order_acq_rel) > own) {
      return;
    }
    const Range all = task_.all_splits;
    const Accumulators total = partial_of(all.begin);
    for_each_row({0, rows_}, [&](int64_t row, int64_t token, int64_t head) {
      for (int64_t split = all.begin + 1; split < all.end; ++split) {
        merge(total, partial_of(split), row);
      }
      write_row(total.states[row], total.sums_of(row), token, head);
    });
  }

  template <class Visit>
  TILEWRIGHT_INLINE void for_each_row(Range rows, const Visit& visit) const {
    const Range heads = task_.heads;
    int64_t token = task_.tokens.begin + rows.begin / heads.size();
    int64_t head = heads.begin + rows.begin % heads.size();
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      visit(row, token, head);
      if (++head == heads.end) {
        head = heads.begin;
        ++token;
      }
    }
  }

  void copy_queries() const {
    const DType left = context_.multiplier.left;
    const int64_t rope = context_.call.rope_width();
    for_each_row({0, rows_}, [&](int64_t row, int64_t token, int64_t head) {
      std::byte* const target = context_.queries[worker_] + row * context_.query_stride;
      copy_operand(target, left, params_.query.at(token, head), params_.query.dtype,
                   params_.keys.width, context_.rope_start);
      if (rope == 0) return;
      copy_operand(target + context_.rope_start * size_of(left), left,
                   context_.call.sparse->query_rope.at(token, head), params_.query.dtype, rope,
                   round_up(rope, kDepthPadding));
    });
  }

  void clear(const Accumulators& rows) const {
    std::uninitialized_default_construct_n(rows.states, rows_);
    std::fill_n(rows.sums, rows_ * rows.stride, 0.0F);
  }

  // The first tile of `keys` that any row sees a part of.
  [[nodiscard]] Range first_tile(Range keys) const {
    const int64_t size = pattern_.tile_keys(Loader::kTileKeys);
    while (!keys.empty()) {
      const Range tile = keys.within({0, round_down(keys.begin, size) + size});
      if (pattern_.shows_any(tile, request_.position_of(task_.tokens.begin))) return tile;
      keys.begin = tile.end;
    }
    return {};
  }

  void attend(const Accumulators& rows, int64_t split) {
    own_ = rows;
    clear(own_);
    const Range keys =
        request_.keys_seen_by(task_.tokens)
            .within({split * task_.split_length, task_.splits.end * task_.split_length});
    Range next = first_tile(keys);
    while (!next.empty() && next.begin < (split + 1) * task_.split_length) {
      const Range wanted = std::exchange(next, first_tile({next.end, keys.end}));
      const Range tile = loader_.load(wanted, next);
      for (int64_t row = 0; row < rows_; row += context_.strip_rows) {
        const Range strip = {row, std::min(row + context_.strip_rows, rows_)};
        if (context_.multiplier.left == DType::kBFloat16) {
          attend_strip<BFloat16>(strip, tile);
        } else {
          attend_strip<float>(strip, tile);
        }
      }
    }
  }

  template <class Weight>
  [[gnu::flatten]] void attend_strip(Range rows, Range tile) {
    const Range tokens = {task_.tokens.begin + rows.begin / task_.heads.size(),
                          task_.tokens.begin + ceil_div(rows.end, task_.heads.size())};
    const Range keys = request_.keys_seen_by(tokens).within(tile);
    if (keys.empty() || !pattern_.shows_any(keys, request_.position_of(tokens.begin))) return;
    constexpr int64_t kScoresStride = Context<Loader>::kScoresStride;
    const Range columns = keys.rounded_out(kColumnStep);
    float* const scores = context_.scores[worker_];
    std::byte* const weights = context_.weights[worker_];

    loader_.multiply_keys({.left = context_.queries[worker_] + rows.begin * context_.query_stride,
                           .left_stride = context_.query_stride,
                           .rows = rows.size(),
                           .sums = scores,
                           .sums_stride = kScoresStride},
                          columns);
    const float scale = params_.logit_scale() * context_.multiplier.gain;
    for_each_row(rows, [&](int64_t row, int64_t token, int64_t head) {
      const Range visible = request_.keys_seen_by({token, token + 1}).within(keys);
      const LogitRule rule = {
          .scale = scale,
          .soft_cap = params_.soft_cap,
          .slope = params_.alibi_slopes.value_or(head, 0.0F),
          .first_distance = static_cast<float>(columns.begin - request_.position_of(token))};
      const int64_t line = row - rows.begin;
      float* const own_scores = scores + line * kScoresStride;
      const auto hide = [&] {
        pattern_.for_each_hidden(visible, request_.position_of(token), head, [&](Range part) {
          fill(own_scores + (part.begin - columns.begin), part.size(), -kInfinity);
        });
      };
      add_scores(own_.states[row], own_.sums_of(row), context_.sums_width, own_scores,
                 columns.size(), {visible.begin - columns.begin, visible.end - columns.begin}, rule,
                 reinterpret_cast<Weight*>(weights + line * context_.weights_stride), hide);
    });
    loader_.multiply_values({.left = weights,
                             .left_stride = context_.weights_stride,
                             .rows = rows.size(),
                             .sums = own_.sums_of(rows.begin),
                             .sums_stride = own_.stride},
                            columns);
  }

  [[nodiscard]] Accumulators partial_of(int64_t split) const {
    return context_.partials.from(task_.first_partial +
                                  (split - task_.all_splits.begin) * task_.partial_rows());
  }

  void merge(const Accumulators& total, const Accumulators& part, int64_t row) const {
    total.states[row].merge(total.sums_of(row), part.states[row], part.sums_of(row),
                            context_.sums_width);
  }

  void write_row(SoftmaxState& state, float* sums, int64_t token, int64_t head) const {
    const bool wants_log_sum = params_.log_sum_exp.data != nullptr;
    const bool is_sparse = context_.call.sparse != nullptr;
    if (wants_log_sum && is_sparse) {
      const float own = sum_of(state.weight);
      params_.store_log_sum(token, head, own == 0 ? kInfinity : state.max + std::log2(own));
    }
    const float sink = params_.sinks.value_or(head, -kInfinity) * kLog2E;
    if (sink > state.max) state.raise(sink, sums, context_.sums_width);
    const float weight =
        sum_of(state.weight) + (sink == -kInfinity ? 0.0F : std::exp2(sink - state.max));
    const float factor =
        weight == 0 ? 0.0F : params_.result_scale() * context_.multiplier.gain / weight;
    const int64_t width = params_.values.width;
    std::byte* const out = params_.out.at(token, head);
    if (const BlockScales& scales = params_.block_scales) {
      for (int64_t i = 0; i < width; i += kNvfp4Block) {
        scales.at(token, (head * width + i) / kNvfp4Block) =
            encode_nvfp4_block(out + i / 2, sums + i, factor, scales.global_scale);
      }
    } else {
      narrow(out, params_.out.dtype, sums, width, factor);
    }
    if (wants_log_sum && !is_sparse) {
      params_.store_log_sum(token, head, state.max + std::log2(weight));
    }
  }

  const Context<Loader>& context_;
  const PagedAttentionParams& params_;
  const AttentionTask& task_;
  Request request_;
  int64_t rows_;
  int worker_;
  Accumulators own_{};  // Those of the split in hand.
  TaskPattern pattern_;
  Loader loader_;
};

template <class Loader>
void attend_all(const AttentionCall& call) {
  Workspace workspace;
  const Context<Loader> context(call, workspace);
  const AttentionPlan& plan = context.plan;
  parallel_for(std::ssize(plan.tasks), plan.workers, Schedule::kDynamic,
               [&](int64_t task, int worker) {
                 const FlushSubnormals flush;
                 TaskRunner<Loader>(context, plan.tasks[task], worker).run();
               });
}

}  // namespace

template <>
void run(const PagedAttentionParams& params) {
  // Only the paged loader decodes fp8 once for all rows.
  const bool latent = params.values_in_keys() && !is_float8(params.keys.dtype());
  (latent ? attend_all<LatentLoader> : attend_all<TileLoader>)({params});
}

template <>
void run(const SparseAttentionParams& params) {
  attend_all<LatentLoader>({params.attention, &params});
}

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
