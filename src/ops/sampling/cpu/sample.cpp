#include "cpu/dispatch.h"
#include "cpu/subnormals.h"
#include "cpu/threads.h"
#include "ops/sampling/cpu/filtered_row.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {
namespace {

constexpr int64_t kLogitsPerWorker = 16384;

// Calls `use(request, row)` with each request's `FilteredRow`.
template <class Use>
void for_each_filtered(const FilteredLogits& logits, const Use& use) {
  const int64_t requests = logits.rows.count();
  const auto workers = static_cast<int>(
      std::min<int64_t>(workers_for(requests * logits.vocabulary, kLogitsPerWorker), requests));
  Workspace workspace;
  const FilterScratch scratch(workspace, workers, logits.vocabulary);
  visit_float(logits.rows.dtype(), [&]<class T>() {
    parallel_for(requests, workers, Schedule::kDynamic, [&](int64_t request, int worker) {
      const FlushSubnormals flush;
      use(request, FilteredRow<T>(logits, request, scratch, worker));
    });
  });
}

}  // namespace

template <>
void run(const FilterLogitsParams& params) {
  for_each_filtered(params.logits, [&]<class T>(int64_t request, const FilteredRow<T>& row) {
    row.write(params.out.row<T>(request));
  });
}

template <>
void run(const SampleParams& params) {
  for_each_filtered(params.logits, [&](int64_t request, const auto& row) {
    params.tokens.set(request, row.draw(uniform_at(params.seeds[request], params.steps[request])));
  });
}

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
