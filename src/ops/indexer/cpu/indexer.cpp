// Takes a few tokens at a time, so that scratch stays bounded: workers first share out their keys
// to score them, and then the tokens to rank them.
#include <span>

#include "cpu/dispatch.h"
#include "cpu/threads.h"
#include "ops/indexer/cpu/ranker.h"
#include "ops/indexer/cpu/scorer.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {
namespace {

constexpr int64_t kCostsPerWorker = 1 << 19;
constexpr int64_t kMinTaskKeys = 256;
constexpr int64_t kTasksPerWorker = 8;
constexpr int64_t kProductsPerWorker = 1 << 20;

/// Tokens that share each tile of keys.
struct Team {
  IndexedRequest request;
  Range tokens;
  int64_t keys;
  int64_t end_task;
};

class Indexer {
 public:
  Indexer(const SelectKeysParams& params, int64_t longest, Workspace& workspace)
      : params_(params),
        batch_(params.batch),
        workers_(workers_for(batch_.tokens * longest * params.heads,
                             ceil_div(kProductsPerWorker, params.size))),
        longest_(longest),
        stride_(round_up(longest + 1, KeyScorer::kTileKeys)),
        rows_(std::min(workers_ * ceil_div(kCostsPerWorker, stride_), batch_.tokens)),
        costs_(workspace.take<float>(rows_ * stride_)),
        teams_(workspace.take<Team>(rows_)),
        memory_(workspace.take_each<std::byte>(workers_, bytes_per_worker())) {}

  void run() {
    for (int64_t first = 0; first < batch_.tokens; first += rows_) {
      const Range tokens = {first, std::min(first + rows_, batch_.tokens)};
      score(tokens);
      parallel_for(tokens.size(), workers_, Schedule::kDynamic,
                   [&](int64_t row, int worker) { rank(first + row, row, worker); });
    }
  }

 private:
  [[nodiscard]] Ranker ranker_in(Slab& slab) const {
    return {slab, longest_, std::min(longest_, params_.count)};
  }

  [[nodiscard]] int64_t bytes_per_worker() const {
    Slab for_scores;
    Slab for_ranks;
    [[maybe_unused]] const KeyScorer scorer(params_, for_scores);
    [[maybe_unused]] const Ranker ranker = ranker_in(for_ranks);
    return std::max(for_scores.used(), for_ranks.used());
  }

  // Returns the end of `teams_`.
  Team* form_teams(Range tokens) {
    Team* team = teams_;
    while (!tokens.empty()) {
      const IndexedRequest request = batch_.request_of(tokens.begin);
      const Range own = tokens.within(request.queries);
      for (int64_t first = own.begin; first < own.end; first += KeyScorer::kMaxTokens) {
        const int64_t end = std::min(first + KeyScorer::kMaxTokens, own.end);
        *team++ = {request, {first, end}, batch_.visible(request, end - 1)};
      }
      tokens.begin = request.next_token;
    }
    return team;
  }

  void score(Range tokens) {
    const std::span teams(teams_, form_teams(tokens));
    int64_t keys = 0;
    for (const Team& team : teams) keys += team.keys;
    const int64_t task_keys =
        round_up(std::max(keys / (workers_ * kTasksPerWorker), kMinTaskKeys), KeyScorer::kTileKeys);
    int64_t tasks = 0;
    for (Team& team : teams) team.end_task = tasks += ceil_div(team.keys, task_keys);
    parallel_for(tasks, workers_, Schedule::kDynamic, [&](int64_t task, int worker) {
      const Team& team = *std::ranges::upper_bound(teams, task, {}, &Team::end_task);
      const int64_t first = (ceil_div(team.keys, task_keys) - (team.end_task - task)) * task_keys;
      Slab slab(memory_[worker]);
      KeyScorer(params_, slab)
          .score(costs_ + (team.tokens.begin - tokens.begin) * stride_, stride_, team.request,
                 team.tokens, {first, std::min(first + task_keys, team.keys)});
    });
  }

  void rank(int64_t token, int64_t row, int worker) const {
    auto* const positions = params_.positions.row<std::int32_t>(token);
    const int64_t count = batch_.visible(batch_.request_of(token), token);
    const int64_t wanted = std::min(count, params_.count);
    Slab slab(memory_[worker]);
    if (wanted > 0) ranker_in(slab).rank(positions, costs_ + row * stride_, count, wanted);
    std::fill(positions + wanted, positions + params_.count, -1);
  }

  const SelectKeysParams& params_;
  const IndexedBatch& batch_;
  int workers_;
  int64_t longest_;
  int64_t stride_;
  int64_t rows_;
  float* costs_;
  Team* teams_;
  PerWorker<std::byte> memory_;
};

}  // namespace

template <>
void run(const SelectKeysParams& params) {
  int64_t longest = 0;
  for (int64_t request = 0; request < params.batch.requests; ++request) {
    longest = std::max(longest, params.batch.keys_of(request).size());
  }
  Workspace workspace;
  Indexer(params, longest, workspace).run();
}

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
