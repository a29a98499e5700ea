// Turns `RowGroups` into the `Grouping`s of products, without the host seeing an id.
#pragma once

#include "cuda/scratch.cuh"
#include "ops/quantized_linear/cuda/product/product.cuh"

namespace tilewright::cuda {

/// The messages of an op's faults.
struct GroupRules {
  const char* ids;
  const char* segments = nullptr;
  const char* order = nullptr;
  const char* groups = nullptr;
};

/// Segments are one round. Routes are sorted by id, in rounds that bound the scratch. If there are
/// few, each is a segment of its own instead, which spares the sort and the copy of x.
class Rounds {
 public:
  /// With a `first_id` of 0 or more, that is the first matrix's, and other ids are in order.
  Rounds(const GroupsView& groups, int64_t rows, const GroupRules& rules, int64_t first_id = -1);

  [[nodiscard]] bool sorts() const { return sorts_; }

  /// Fixes the size of a round, given the op's own scratch for each row, and reserves the sort's.
  /// Returns the most rows in a round.
  int64_t reserve(ScratchLayout& layout, int64_t row_bytes);

  [[nodiscard]] int64_t count() const { return ceil_div(rows_, round_rows_); }

  /// Sorts if need be. The grouping gathers x and scatters the results.
  [[nodiscard]] Grouping start(int64_t round, std::byte* scratch, cudaStream_t stream) const;

  /// The row of each of the round's routes, or -1, if they are sorted.
  [[nodiscard]] int* positions(std::byte* scratch) const {
    return reinterpret_cast<int*>(scratch + positions_);
  }

 private:
  const GroupsView& groups_;
  GroupRules rules_;
  int64_t rows_;
  int64_t round_rows_;
  Range ids_;
  bool skips_others_;
  bool sorts_;
  // In the scratch.
  int64_t order_ = 0;
  int64_t positions_ = 0;
  int64_t ends_ = 0;
  int64_t sorting_ = 0;
};

/// For results that stay in scratch, in the order of a round's rows.
inline Grouping without_scatter(Grouping grouping) {
  grouping.map.scatters = false;
  return grouping;
}

/// For a product that takes those as its x.
inline Grouping without_gather(Grouping grouping) {
  grouping.gathers = false;
  return grouping;
}

/// Rows of scratch that the copy engine can read in place.
struct ScratchRows {
  DType dtype;
  int64_t width;

  [[nodiscard]] int64_t row_bytes() const {
    return round_up(std::max<int64_t>(width, 1) * size_of(dtype), kVectorBytes);
  }
  [[nodiscard]] Rows at(std::byte* data, int64_t count) const {
    Tensor tensor = Tensor::contiguous(data, dtype, {count, width});
    tensor.strides[0] = row_bytes() / size_of(dtype);
    return Rows(tensor);
  }
};

}  // namespace tilewright::cuda
