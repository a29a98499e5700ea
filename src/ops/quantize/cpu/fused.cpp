// A worker leaves the norm or the activation of a row in its own scratch row, which stays in cache,
// and quantises it from there.
#include "core/workspace.h"
#include "cpu/dispatch.h"
#include "ops/activation/cpu/activate_run.h"
#include "ops/norm/cpu/normalize.h"
#include "ops/quantize/cpu/quantize_row.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {

template <>
void run(const RmsNormQuantizeParams& params) {
  const Rows& x = params.norm.x;
  const int64_t width = params.norm.width;
  const int workers = workers_for(x.count() * width, kValuesPerWorker);
  Workspace workspace;
  const auto scratch = workspace.take_each<std::byte>(workers, width * size_of(x.dtype()));
  parallel_ranges(x.count(), workers, [&](Range rows, int worker) {
    RmsNormParams norm = params.norm;
    norm.out = Rows(Tensor{.data = scratch[worker],
                           .dtype = x.dtype(),
                           .rank = 2,
                           .shape = {x.count(), width},
                           .strides = {0, 1}});
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      normalize(norm, {row, row + 1});
      quantize_row(params.quantizer, row, {0, params.quantizer.out.group_count}, scratch[worker],
                   x.row(std::min(row + 1, rows.end - 1)), x.dtype());
    }
  });
}

template <>
void run(const ActivateQuantizeParams& params) {
  const Quantizer quantizer = params.quantizer.in_runs(kRunLength);
  const int64_t width = quantizer.out.width;
  const int64_t x_step = params.activation.gate == Gate::kInterleaved ? 2 : 1;
  const int workers = workers_for(params.x.count() * width, kValuesPerWorker);
  Workspace workspace;
  visit_float(params.x.dtype(), [&]<class T>() {
    const auto scratch = workspace.take_each<T>(workers, width);
    for_each_run(quantizer.out, workers, [&](int64_t row, Range groups, int worker) {
      const Range columns = quantizer.out.columns(groups);
      const T* const x = params.x.row<T>(row) + columns.begin * x_step;
      activate_run(scratch[worker] + columns.begin, x, x + width, columns.size(),
                   params.activation);
      const T* const next = params.x.row<T>(std::min(row + 1, params.x.count() - 1));
      quantize_row(quantizer, row, groups, scratch[worker], next, params.x.dtype());
    });
  });
}

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
