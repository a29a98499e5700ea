// The GEMM driver. It has x copied once into the multiplier's operand type; then each task sums its
// block into f32 scratch and runs the epilogue from there, while the sums are still in cache.
#pragma once

#include <new>
#include <span>

#include "core/workspace.h"
#include "ops/linear/cpu/blocking.h"
#include "ops/linear/params.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {

inline constexpr int64_t kPanelSlots = Blocking::kMaxPanels + 1;

/// Rows of a tensor, in some order.
struct RowMap {
  const int* list = nullptr;  ///< Absent is 0, 1, 2, …
  int64_t offset = 0;         ///< Added to each.

  int64_t operator[](int64_t index) const {
    return offset + (list == nullptr ? index : list[index]);
  }
  [[nodiscard]] RowMap from(int64_t index) const {
    return list == nullptr ? RowMap{nullptr, offset + index} : RowMap{list + index, offset};
  }
};

/// What each row of the copy of x stands for.
struct GemmRows {
  int64_t count = 0;
  RowMap x;
  RowMap out;
  const float* input_weights = nullptr;   ///< These multiply the product,
  const float* output_weights = nullptr;  ///< and these the activation.

  [[nodiscard]] GemmRows part(Range rows) const {
    const auto own = [&](const float* all) { return all == nullptr ? nullptr : all + rows.begin; };
    return {rows.size(), x.from(rows.begin), out.from(rows.begin), own(input_weights),
            own(output_weights)};
  }
};

/// One task's part of a product.
struct GemmBlock {
  Range rows;     ///< Of the copy of x.
  RowMap x_rows;  ///< What those are copies of.
  std::span<const int64_t> panels;
  std::span<const int64_t> next_panels;  ///< What the worker will probably read next.
  int64_t next_offset;  ///< The bytes from this matrix's codes to those that have `next_panels`.
  /// 16 for each panel, with room for a multiple of `kRowPadding` rows.
  float* sums;
  int64_t sums_stride;
  int worker;

  [[nodiscard]] float* row_sums(int64_t row) const { return sums + row * sums_stride; }
  [[nodiscard]] int64_t width() const { return std::ssize(panels) * kPanelWidth; }
  [[nodiscard]] int64_t next_panel(std::size_t slot) const {
    return next_panels[std::min(slot, next_panels.size() - 1)];
  }
  /// The consecutive panels that start at `slot`.
  [[nodiscard]] Range neighbours_from(std::size_t slot) const {
    Range run = {panels[slot], panels[slot] + 1};
    for (++slot; slot < panels.size() && panels[slot] == run.end; ++slot) ++run.end;
    return run;
  }
};

/// A kind of x and a kind of weights, as the driver sees them.
class GemmOperands {
 public:
  [[nodiscard]] virtual const Blocking& blocking() const = 0;
  /// Makes row `row` of the copy from row `source` of x.
  virtual void copy_row(int64_t row, int64_t source, int worker) const = 0;
  /// Leaves x · weightᵀ in the block's sums.
  virtual void multiply(const GemmBlock& block) const = 0;

 protected:
  ~GemmOperands() = default;
};

/// Where the operands of one product live.
class GemmSite {
 public:
  /// For a product that all workers share, in rounds of rows.
  GemmSite(int64_t rows, Workspace& workspace);
  /// For `rows` of a product's `all_rows`, which one worker takes alone.
  GemmSite(int64_t rows, int64_t all_rows, Slab& slab)
      : rows_(rows), all_rows_(all_rows), is_alone_(true), scratch_(slab) {}

  /// That are copied at a time.
  [[nodiscard]] int64_t rows() const { return rows_; }
  /// These alone may decide anything that changes a bit of the result.
  [[nodiscard]] int64_t all_rows() const { return all_rows_; }
  [[nodiscard]] bool is_alone() const { return is_alone_; }
  [[nodiscard]] Scratch& scratch() const { return scratch_; }

  /// The operands last as long as the site. Making them touches none of its scratch memory.
  template <class Operands, class... Arguments>
  const GemmOperands& make(const Arguments&... arguments) {
    static_assert(sizeof(Operands) <= sizeof(storage_) &&
                  std::is_trivially_destructible_v<Operands>);
    return *new (storage_) Operands(arguments..., *this);
  }

 private:
  int64_t rows_;
  int64_t all_rows_;
  bool is_alone_;
  Scratch& scratch_;
  alignas(std::max_align_t) std::byte storage_[640];
};

/// The floats that `run_task` needs for its sums.
int64_t sums_count(const Blocking& blocking);

/// Runs one task of the blocking, once `rows` have been copied. After the last task, the worker
/// will probably take the first of the matrix that lies `next_offset` bytes on.
void run_task(const GemmOperands& operands, const Epilogue& epilogue, const GemmRows& rows,
              int64_t task, float* sums, int worker, int64_t next_offset = 0);

/// Runs all tasks, on all rows of the result.
void run_gemm(const GemmOperands& operands, const Epilogue& epilogue, Workspace& workspace);

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
