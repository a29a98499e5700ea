// Penalties touch only the tokens that a request has seen, so their cost is independent of the
// vocabulary: even the table of counts is cleared for those tokens alone.
#include <utility>

#include "core/workspace.h"
#include "cpu/dispatch.h"
#include "cpu/threads.h"
#include "ops/sampling/params.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {
namespace {

constexpr int64_t kTokensPerWorker = 1024;
constexpr int kAlreadyPenalized = -1;

template <class Visit>
void for_each_token(const IntegerTable& tokens, int64_t request, const Visit& visit) {
  for (int64_t i = 0; i < tokens.columns(); ++i) {
    if (const int64_t token = tokens(request, i); token >= 0) visit(token);
  }
}

template <class T>
void penalize(const ApplyPenaltiesParams& params, int64_t request, int* counts) {
  T* const logits = params.logits.row<T>(request);
  const Penalty penalty = params.penalty_of(request);
  const auto for_each_seen = [&](const auto& visit) {
    for_each_token(params.prompt_tokens, request, visit);
    for_each_token(params.generated_tokens, request, visit);
  };

  for_each_seen([&](int64_t token) { counts[token] = 0; });
  for_each_token(params.generated_tokens, request, [&](int64_t token) { ++counts[token]; });
  for_each_seen([&](int64_t token) {
    const int count = std::exchange(counts[token], kAlreadyPenalized);
    if (count == kAlreadyPenalized) return;
    logits[token] = static_cast<T>(penalty.applied_to(static_cast<float>(logits[token]), count));
  });
}

}  // namespace

template <>
void run(const ApplyPenaltiesParams& params) {
  const int64_t requests = params.logits.count();
  const int64_t seen = params.prompt_tokens.columns() + params.generated_tokens.columns();
  const auto workers =
      static_cast<int>(std::min<int64_t>(workers_for(requests * seen, kTokensPerWorker), requests));
  Workspace workspace;
  const auto counts = workspace.take_each<int>(workers, params.vocabulary);
  visit_float(params.logits.dtype(), [&]<class T>() {
    parallel_for(requests, workers, Schedule::kDynamic, [&](int64_t request, int worker) {
      penalize<T>(params, request, counts[worker]);
    });
  });
}

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
