// The GEMM driver. It has x copied once into the multiplier's operand type; then each task sums its
// block into f32 scratch and runs the epilogue from there, while the sums are still in cache.
#pragma once

#include <span>

#include "core/workspace.h"
#include "ops/linear/cpu/blocking.h"
#include "ops/linear/params.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {

inline constexpr int64_t kPanelSlots = Blocking::kMaxPanels + 1;

/// One task's part of a product.
struct GemmBlock {
  Range rows;         ///< Of the copy of x.
  int64_t first_row;  ///< The row of x that the copy starts at.
  std::span<const int64_t> panels;
  std::span<const int64_t> next_panels;  ///< What the worker will probably read next.
  /// 16 for each panel, with room for a multiple of `kRowPadding` rows.
  float* sums;
  int64_t sums_stride;
  int worker;

  [[nodiscard]] float* row_sums(int64_t row) const { return sums + row * sums_stride; }
  [[nodiscard]] int64_t width() const { return std::ssize(panels) * kPanelWidth; }
  [[nodiscard]] int64_t next_panel(std::size_t slot) const {
    return next_panels[slot % next_panels.size()];
  }
};

/// A kind of x and a kind of weights, as the driver sees them.
class GemmOperands {
 public:
  /// Makes row `row` of the copy from row `source` of x.
  virtual void copy_row(int64_t row, int64_t source, int worker) const = 0;
  /// Leaves x · weightᵀ in the block's sums.
  virtual void multiply(const GemmBlock& block) const = 0;

 protected:
  ~GemmOperands() = default;
};

/// How many of `rows` rows are copied at a time.
int64_t rows_per_round(int64_t rows);

/// `blocking` is for `rows_per_round` rows.
void run_gemm(const GemmOperands& operands, const Epilogue& epilogue, const Blocking& blocking,
              Workspace& workspace);

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
