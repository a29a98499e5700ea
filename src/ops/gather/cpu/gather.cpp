// Rows are taken four at a time, so that an index is loaded once for four elements. Vector gathers
// have no narrow form, and are no faster than these loads.
#include "core/workspace.h"
#include "cpu/dispatch.h"
#include "cpu/threads.h"
#include "ops/gather/params.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {
namespace {

constexpr int64_t kValuesPerWorker = 8192;
constexpr int kRowsTogether = 4;

template <class T, int kRows>
void gather_rows(const GatherColumnsParams& params, const int* columns, int64_t first) {
  const T* x[kRows];
  T* out[kRows];
  for (int row = 0; row < kRows; ++row) {
    x[row] = params.x.row<T>(first + row);
    out[row] = params.out.row<T>(first + row);
  }
  const int64_t count = params.columns.count();
  for (int64_t i = 0; i < count; ++i) {
    const int column = columns[i];
    TILEWRIGHT_UNROLL
    for (int row = 0; row < kRows; ++row) out[row][i] = x[row][column];
  }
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
        gather_rows<T, kRowsTogether>(params, columns, row);
      }
      for (; row < rows.end; ++row) gather_rows<T, 1>(params, columns, row);
    });
  });
}

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
