#include "ops/attention/cpu/plan.h"

#include <algorithm>

#include "cpu/threads.h"

namespace tilewright::cpu {
namespace {

constexpr int64_t kTasksPerWorker = 4;
constexpr int64_t kCostPerWorker = 65536;
constexpr int64_t kShortestSplit = 512;
constexpr int64_t kMaxSplits = 32;
constexpr int64_t kKeysPerPartialRow = 8;  // Keeps partial results far smaller than the keys.
constexpr int64_t kRowsPerRead = 4;        // Reading a key costs as much as using it this often.

// Roughly in multiply-adds.
int64_t cost_of(const PagedAttentionParams& params, Range tokens, int64_t keys) {
  return (tokens.size() * params.group_size + kRowsPerRead) * (keys + 1) *
         (params.keys.width + params.values.width);
}

int64_t split_length_of(int64_t rows, Range keys) {
  if (rows > kMaxTaskRows) return PagedAttentionParams::kNoWindow;
  return round_up(std::max({kShortestSplit, rows * kKeysPerPartialRow, keys.size() / kMaxSplits}),
                  kKeyTile);
}

// Calls `emit(task)` for tasks of about `target_cost` or less, where the work allows.
template <class Emit>
void cut_request(const AttentionCall& call, int64_t index, int64_t strip_rows, int64_t target_cost,
                 const Emit& emit) {
  const PagedAttentionParams& params = call.params;
  const Request request = call.request(index);
  const Range keys = request.keys_seen_by(request.tokens);
  const int64_t length = split_length_of(request.tokens.size() * params.group_size, keys);
  const Range splits = {keys.begin / length, std::max<int64_t>(ceil_div(keys.end, length), 1)};

  const int64_t strip_cost =
      cost_of(params, {0, ceil_div(strip_rows, params.group_size)}, std::min(keys.size(), length));
  const int64_t strips =
      std::clamp<int64_t>(target_cost / strip_cost, 1, kMaxTaskRows / strip_rows);
  const int64_t token_step = std::max<int64_t>(strips * strip_rows / params.group_size, 1);

  // Each share of a group reads the keys again, so they are only for workers that would be idle.
  const int64_t split_cost = cost_of(params, {0, 1}, std::min(keys.size(), length));
  const int64_t shares = std::clamp<int64_t>(split_cost / (target_cost * kTasksPerWorker), 1,
                                             ceil_div(params.group_size, strip_rows));

  for (int64_t share = 0; share < params.group_count() * shares; ++share) {
    const Range heads = share_of(params.group_size, shares, share);
    for (int64_t token = request.tokens.begin; token < request.tokens.end; token += token_step) {
      const Range tokens = Range{token, token + token_step}.within(request.tokens);
      const int64_t cost =
          ceil_div(cost_of(params, tokens, request.keys_seen_by(tokens).size()), shares);
      const int64_t pieces = std::min(ceil_div(cost, target_cost), splits.size());
      for (int64_t piece = 0; piece < pieces; ++piece) {
        const Range own = share_of(splits.size(), pieces, piece);
        emit(AttentionTask{.request = index,
                           .kv_head = params.cache_head_of(share / shares),
                           .heads = heads,
                           .tokens = tokens,
                           .split_length = length,
                           .splits = {splits.begin + own.begin, splits.begin + own.end},
                           .all_splits = splits,
                           .first_partial = 0,
                           .pending_splits = nullptr,
                           .cost = cost / pieces});
      }
    }
  }
}

}  // namespace

AttentionPlan plan_attention(const AttentionCall& call, int64_t strip_rows, Workspace& workspace) {
  const PagedAttentionParams& params = call.params;
  int64_t total_cost = 0;
  for (int64_t index = 0; index < call.request_count(); ++index) {
    const Request request = call.request(index);
    total_cost += params.group_count() *
                  cost_of(params, request.tokens, request.keys_seen_by(request.tokens).size());
  }
  const int workers = workers_for(total_cost, kCostPerWorker);
  const int64_t target_cost = ceil_div(total_cost, workers == 1 ? 1 : workers * kTasksPerWorker);
  const auto for_each_task = [&](const auto& emit) {
    for (int64_t index = 0; index < call.request_count(); ++index) {
      cut_request(call, index, strip_rows, target_cost, emit);
    }
  };

  int64_t count = 0;
  for_each_task([&](const AttentionTask& /*task*/) { ++count; });
  const std::span tasks(workspace.take<AttentionTask>(count), count);
  auto* const counters = workspace.take<int64_t>(count);

  AttentionPlan plan{.tasks = tasks, .workers = workers, .max_rows = 0, .partial_rows = 0};
  int64_t next = 0;
  for_each_task([&](AttentionTask task) {
    plan.max_rows = std::max(plan.max_rows, task.rows());
    if (task.splits.begin > task.all_splits.begin) {
      task.first_partial = tasks[next - 1].first_partial;
      task.pending_splits = tasks[next - 1].pending_splits;
    } else if (task.splits.end < task.all_splits.end) {
      counters[next] = task.all_splits.size();
      task.pending_splits = &counters[next];
      task.first_partial = plan.partial_rows;
      plan.partial_rows += task.partial_rows() * task.all_splits.size();
    }
    tasks[next++] = task;
  });
  if (workers > 1) std::ranges::sort(tasks, std::greater{}, &AttentionTask::cost);
  return plan;
}

}  // namespace tilewright::cpu
