#include "core/workspace.h"
#include "cpu/dispatch.h"
#include "cpu/threads.h"
#include "ops/gather/cpu/gather_rows.h"
#include "ops/gather/params.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {
namespace {

constexpr int64_t kValuesPerWorker = 8192;
constexpr int kRowsTogether = 4;

template <class T, int kRows>
void gather_from(const GatherColumnsParams& params, const int* columns, int64_t first) {
  std::array<const T*, kRows> x{};
  std::array<T*, kRows> out{};
  for (int row = 0; row < kRows; ++row) {
    x[row] = params.x.row<T>(first + row);
    out[row] = params.out.row<T>(first + row);
  }
  gather_rows(out, x, columns, params.columns.count());
}

}  // namespace

template <>
void run(const GatherColumnsParams& params) {
  const Integers given = params.columns;
  Workspace workspace;
  int* const columns = workspace.take<int>(given.count());
  for (int64_t i = 0; i < given.count(); ++i) columns[i] = static_cast<int>(given[i]);
  const int workers = workers_for(params.out.count() * given.count(), kValuesPerWorker);
  params.visit_size([&]<class T>() {
    parallel_ranges(params.out.count(), workers, [&](Range rows, int /*worker*/) {
      int64_t row = rows.begin;
      for (; row + kRowsTogether <= rows.end; row += kRowsTogether) {
        gather_from<T, kRowsTogether>(params, columns, row);
      }
      for (; row < rows.end; ++row) gather_from<T, 1>(params, columns, row);
    });
  });
}

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
