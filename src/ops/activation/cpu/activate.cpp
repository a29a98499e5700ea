#include "cpu/dispatch.h"
#include "cpu/threads.h"
#include "ops/activation/cpu/activate_run.h"
#include "ops/activation/params.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {
namespace {

constexpr int64_t kResultsPerWorker = 16384;
constexpr int64_t kRunLength = 8192;  // Rows are cut, so that a single long one still spreads.

}  // namespace

template <>
void run(const ActivateParams& params) {
  const int64_t runs_per_row = ceil_div(params.width, kRunLength);
  const int64_t x_step = params.options.gate == Gate::kInterleaved ? 2 : 1;
  const int workers = workers_for(params.out.count() * params.width, kResultsPerWorker);
  visit_float(params.x.dtype(), [&]<class T>() {
    parallel_ranges(params.out.count() * runs_per_row, workers, [&](Range runs, int /*worker*/) {
      for (int64_t index = runs.begin; index < runs.end; ++index) {
        const int64_t row = index / runs_per_row;
        const int64_t column = index % runs_per_row * kRunLength;
        const T* x = params.x.row<T>(row) + column * x_step;
        activate_run(params.out.row<T>(row) + column, x, x + params.width,
                     std::min(kRunLength, params.width - column), params.options);
      }
    });
  });
}

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
