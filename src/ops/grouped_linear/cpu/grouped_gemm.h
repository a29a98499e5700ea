// The GEMM driver, under a scheduler that groups rows.
//
// All groups share one parallel loop. Each is cut into pieces of about the same cost, so a popular
// matrix spreads over many workers, and a worker's consecutive pieces mostly belong to one group.
// When it comes to another, it sets up the product that suits that group's rows, and gathers them
// into its own cache. So nothing waits for a copy, and scratch memory does not grow with the rows.
#pragma once

#include "ops/grouped_linear/cpu/row_groups.h"
#include "ops/grouped_linear/params.h"
#include "ops/linear/cpu/gemm.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {

/// A matrix of scratch memory, whose rows fall into different cache sets.
inline Rows take_rows(Workspace& workspace, DType dtype, int64_t count, int64_t width) {
  const int64_t stride = spread_stride(width * size_of(dtype));
  return Rows(Tensor::contiguous(workspace.take<std::byte>(count * stride), dtype,
                                 {count, stride / size_of(dtype)}));
}

/// target[i] = source[map[i]], from rows of one float each.
inline void gather_floats(float* target, const Rows& source, RowMap map, int64_t count) {
  visit_float(source.dtype(), [&]<class T>() {
    for (int64_t i = 0; i < count; ++i) target[i] = static_cast<float>(*source.row<T>(map[i]));
  });
}

/// For float or quantised weights.
const GemmOperands& operands_of(const QuantizedLinearParams& params, GemmSite& site);

class GroupedGemm {
 public:
  /// Takes the memory for all `groups`, and keeps a reference to `product`.
  GroupedGemm(const StackedProduct& product, std::span<const RowGroup> groups,
              Workspace& workspace);

  /// For some of those groups. `rows` has a row for each place.
  void run(std::span<const RowGroup> groups, const GemmRows& rows) const;

 private:
  struct Seat;

  [[nodiscard]] int64_t cost_of(const RowGroup& group) const;
  [[nodiscard]] int64_t total_cost(std::span<const RowGroup> groups) const;
  [[nodiscard]] int workers_at(int64_t cost) const;
  const Seat& seat_at(const RowGroup& group, const GemmRows& rows, int worker) const;

  const StackedProduct& product_;
  int workers_;
  int64_t* piece_ends_;
  PerWorker<const RowGroup*> seated_;  // What each seat is set up for.
  PerWorker<Seat> seats_;
  PerWorker<std::byte> slabs_;
};

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
