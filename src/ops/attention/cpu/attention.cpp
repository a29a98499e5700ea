// The attention loop, for prefill and decode alike.
//
// A task walks its keys tile by tile. Within a tile, each strip of rows goes through scores,
// softmax and values before the next strip starts, so scores never leave L1 and a causal strip
// stops at its own diagonal.
#include <atomic>
#include <memory>

#include "cpu/dispatch.h"
#include "cpu/nvfp4.h"
#include "cpu/subnormals.h"
#include "cpu/threads.h"
#include "ops/attention/cpu/softmax.h"
#include "ops/attention/cpu/tile_loader.h"
#include "ops/attention/sparse_params.h"
#include "tilewright/error.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {
namespace {

constexpr int64_t kMaxStripRows = 32;
constexpr int64_t kScoresStride = spread_stride(kKeyTile * sizeof(float)) / sizeof(float);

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
struct Context {
  Context(const PagedAttentionParams& params, Workspace& workspace)
      : params(params),
        multiplier(select_multiplier(params.query.dtype, params.keys.dtype())),
        strip_rows(round_down(kMaxStripRows, multiplier.tile_rows)),
        plan(plan_attention(params, strip_rows, workspace)),
        sums_width(round_up(params.values.width, kPanelWidth)),
        sums_stride(spread_stride(sums_width * sizeof(float)) / sizeof(float)),
        query_stride(left_stride_for(multiplier, params.keys.width)),
        weights_stride(left_stride_for(multiplier, kKeyTile)),
        partials{workspace.take<SoftmaxState>(plan.partial_rows),
                 workspace.take<float>(plan.partial_rows * sums_width), sums_width} {
    const int64_t rows = round_up(plan.max_rows, kRowPadding);
    queries = workspace.take_each<std::byte>(plan.workers, rows * query_stride);
    // Rows for the split in hand, then for the merged ones.
    states = workspace.take_each<SoftmaxState>(plan.workers, 2 * rows);
    sums = workspace.take_each<float>(plan.workers, 2 * rows * sums_stride);
    scores = workspace.take_each<float>(plan.workers, kMaxStripRows * kScoresStride);
    weights = workspace.take_each<std::byte>(plan.workers, kMaxStripRows * weights_stride);
    tiles =
        workspace.take_each<std::byte>(plan.workers, TileLoader::scratch_bytes(params, multiplier));
  }

  const PagedAttentionParams& params;
  const Multiplier& multiplier;
  int64_t strip_rows;
  AttentionPlan plan;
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

class TaskRunner {
 public:
  TaskRunner(const Context& context, const AttentionTask& task, int worker)
      : context_(context),
        params_(context.params),
        task_(task),
        request_(params_.request(task.request)),
        rows_(task.tokens.size() * params_.group_size),
        worker_(worker),
        own_{context.states[worker], context.sums[worker], context.sums_stride},
        loader_(params_, task, context.multiplier, rows_ > context.strip_rows,
                context.tiles[worker]) {}

  void run() {
    const MultiplierScope scope(context_.multiplier, rows_);
    copy_queries();
    if (task_.all_splits.size() == 1) {
      attend(task_.splits.begin);
      return write_rows(own_);
    }
    const Accumulators merged = own_.from(round_up(rows_, kRowPadding));
    clear(merged);
    for (int64_t split = task_.splits.begin; split < task_.splits.end; ++split) {
      attend(split);
      task_.pending_splits == nullptr ? merge(merged, own_) : save_partial(split);
    }
    if (task_.pending_splits != nullptr) {
      // Whichever task finishes last merges, always in the order of the keys.
      const std::atomic_ref pending(*task_.pending_splits);
      if (pending.fetch_sub(task_.splits.size(), std::memory_order_acq_rel) > task_.splits.size()) {
        return;
      }
      for (int64_t split = task_.all_splits.begin; split < task_.all_splits.end; ++split) {
        merge(merged, partial_of(split));
      }
    }
    write_rows(merged);
  }

 private:
  template <class Visit>
  TILEWRIGHT_INLINE void for_each_row(Range rows, const Visit& visit) const {
    const int64_t group = params_.group_size;
    int64_t token = task_.tokens.begin + rows.begin / group;
    int64_t member = rows.begin % group;
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      visit(row, token, task_.kv_head * group + member);
      if (++member == group) {
        member = 0;
        ++token;
      }
    }
  }

  void copy_queries() const {
    const int64_t width = params_.keys.width;
    for_each_row({0, rows_}, [&](int64_t row, int64_t token, int64_t head) {
      copy_operand(context_.queries[worker_] + row * context_.query_stride,
                   context_.multiplier.left, params_.query.at(token, head), params_.query.dtype,
                   width, round_up(width, kDepthPadding));
    });
  }

  void clear(const Accumulators& rows) const {
    std::uninitialized_default_construct_n(rows.states, rows_);
    std::fill_n(rows.sums, rows_ * rows.stride, 0.0F);
  }

  void attend(int64_t split) {
    clear(own_);
    const Range seen = request_.keys_seen_by(task_.tokens);
    const Range keys = seen.within({split * task_.split_length, (split + 1) * task_.split_length});
    if (keys.empty()) return;
    const Range ahead = seen.within({0, task_.splits.end * task_.split_length});
    for (int64_t start = round_down(keys.begin, kKeyTile); start < keys.end; start += kKeyTile) {
      const Range tile = keys.within({start, start + kKeyTile});
      loader_.load(tile, ahead.within({start + kKeyTile, start + 2 * kKeyTile}));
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
    const Range tokens = {task_.tokens.begin + rows.begin / params_.group_size,
                          task_.tokens.begin + ceil_div(rows.end, params_.group_size)};
    const Range keys = request_.keys_seen_by(tokens).within(tile);
    if (keys.empty()) return;
    const Range columns = keys.rounded_out(TileLoader::kColumnStep);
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
      add_scores(own_.states[row], own_.sums_of(row), context_.sums_width,
                 scores + line * kScoresStride, columns.size(),
                 {visible.begin - columns.begin, visible.end - columns.begin}, rule,
                 reinterpret_cast<Weight*>(weights + line * context_.weights_stride));
    });
    loader_.multiply_values({.left = weights,
                             .left_stride = context_.weights_stride,
                             .rows = rows.size(),
                             .sums = own_.sums_of(rows.begin),
                             .sums_stride = own_.stride},
                            columns);
  }

  [[nodiscard]] Accumulators partial_of(int64_t split) const {
    return context_.partials.from(task_.first_partial + (split - task_.all_splits.begin) * rows_);
  }

  void save_partial(int64_t split) const {
    const Accumulators partial = partial_of(split);
    std::uninitialized_copy_n(own_.states, rows_, partial.states);
    for (int64_t row = 0; row < rows_; ++row) {
      std::copy_n(own_.sums_of(row), context_.sums_width, partial.sums_of(row));
    }
  }

  void merge(const Accumulators& total, const Accumulators& part) const {
    for (int64_t row = 0; row < rows_; ++row) {
      total.states[row].merge(total.sums_of(row), part.states[row], part.sums_of(row),
                              context_.sums_width);
    }
  }

  void write_rows(const Accumulators& total) const {
    for_each_row({0, rows_}, [&](int64_t row, int64_t token, int64_t head) {
      write_row(total.states[row], total.sums_of(row), token, head);
    });
  }

  void write_row(SoftmaxState& state, float* sums, int64_t token, int64_t head) const {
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
    if (params_.log_sum_exp.data != nullptr) {
      params_.store_log_sum(token, head, state.max + std::log2(weight));
    }
  }

  const Context& context_;
  const PagedAttentionParams& params_;
  const AttentionTask& task_;
  Request request_;
  int64_t rows_;
  int worker_;
  Accumulators own_;
  TileLoader loader_;
};

}  // namespace

template <>
void run(const PagedAttentionParams& params) {
  Workspace workspace;
  const Context context(params, workspace);
  const AttentionPlan& plan = context.plan;
  parallel_for(std::ssize(plan.tasks), plan.workers, Schedule::kDynamic,
               [&](int64_t task, int worker) {
                 const FlushSubnormals flush;
                 TaskRunner(context, plan.tasks[task], worker).run();
               });
}

template <>
void run(const SparseAttentionParams& /*params*/) {
  throw Error("sparse_attention: there is no CPU kernel yet");
}

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
