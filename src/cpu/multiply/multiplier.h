// The matrix multipliers under linear layers and attention: rows × panels → f32 sums.
//
// A multiplier adds each sum's terms in depth order, whatever the number of rows or panels. So a
// result has the same bits however callers block, batch or thread the work.
#pragma once

#include "core/common.h"
#include "cpu/panel.h"
#include "tilewright/tensor.h"

namespace tilewright::cpu {

/// Multipliers may read a left row, or write sums, as far as the next multiples of these. Callers
/// allocate that much, and keep the extra depth finite. int8 rows are read twice as far.
inline constexpr int64_t kDepthPadding = 32;
inline constexpr int64_t kRowPadding = 16;

/// What turns a panel's codes into weights over one span: (code - zero) · scale + offset.
struct alignas(kCacheLine) SpanWeights {
  float scale[kPanelWidth];
  float zero[kPanelWidth];
  float offset[kPanelWidth];
};

/// A left row over one span.
struct SpanRow {
  std::int32_t start;  ///< What its sums start from, as their bits: this takes off a shared zero.
  float sum;
  float scale;
};

/// Cuts a product into spans of depth, whose sums are scaled before they are added.
struct Spans {
  int64_t depth;               ///< Of each but the last. A multiple of 16.
  const SpanWeights* weights;  ///< By panel, then span.
  int64_t weights_stride;
  const SpanRow* rows;  ///< By span, then row.
  int64_t rows_stride;
  bool has_zeros;  ///< Whether `SpanWeights::zero` is set.
  bool has_offsets;
  bool has_row_scales;
};

/// sums[row][16 panel + channel] (+)= Σ left[row][step] · panels[panel][channel][step]
struct Product {
  const std::byte* left;
  int64_t left_stride;  ///< In bytes.
  int64_t rows;
  const std::byte* const* panels;
  /// For each panel, bytes that the caller will want next. They are prefetched while this
  /// product runs, and never read.
  const std::byte* const* upcoming;
  int64_t panel_count;
  int64_t depth;  ///< Whole lines.
  float* sums;
  int64_t sums_stride;  ///< In floats.
  bool accumulate;
  /// For panels of quads, or bf16 ones of codes. Without spans, integer multipliers leave i32 sums.
  const Spans* spans = nullptr;
  int64_t upcoming_line = kCacheLine;  ///< The upcoming bytes for each line of a panel.
  bool is_upcoming_near = false;  ///< Whether they are wanted so soon that they should go to L1.
};

struct Multiplier {
  DType left;   ///< What left rows hold: bf16, f32 or int8.
  DType right;  ///< What panels hold.
  /// The rows that share one pass over the panels, and the depth that one step consumes. Multiples
  /// of these run fastest.
  int64_t tile_rows;
  int64_t tile_depth;
  /// The smallest block of a large product that reuses its operands enough to hide their arrival.
  int64_t block_rows = 96;
  int64_t block_panels = 4;
  /// Sums come out divided by this power of two, which spares a decoder one multiplication.
  float gain = 1.0F;

  void (*multiply)(const Product& product);

  /// If set, decoding is costly enough to do once for many rows: `decode` turns `depth` steps of
  /// a panel into one for `decoded`, which then gives the same sums.
  void (*decode)(std::byte* target, const std::byte* panel, int64_t depth) = nullptr;
  const Multiplier* decoded = nullptr;

  /// If set, these bracket a thread's products. See `MultiplierScope`.
  void (*enter)(int64_t max_rows) = nullptr;
  void (*leave)() = nullptr;
};

/// The fastest multiplier at the active level for `left` activations and `right` panels.
const Multiplier& select_multiplier(DType left, DType right);

/// Panels of quantised weights. A line has a word for each channel: a quad of four unsigned codes
/// for consecutive inputs, or for the two kinds of nibbles one quad in the low nibbles and the next
/// in the high.
enum class Quads : std::uint8_t {
  kBytes,
  kBytesBelow128,
  kBytesBelow32,
  kNibbles,
  kE2M1Nibbles,
  kE4M3
};

constexpr int64_t line_depth(Quads quads) {
  return quads == Quads::kNibbles || quads == Quads::kE2M1Nibbles ? 8 : 4;
}

/// The same for `rows` rows of `left` and panels of quads, in spans of `span` steps. Integer quads
/// take int8 rows.
const Multiplier& select_multiplier(DType left, Quads right, int64_t rows, int64_t span);

/// Turns `depth` steps of a panel of quads into a bf16 panel of the same codes, which is exact.
using QuadWidener = void (*)(std::byte* target, const std::byte* panel, int64_t depth);

/// Null, unless the active level multiplies `left` as bf16 and has a quick way for `right`.
QuadWidener select_widener(DType left, Quads right);

/// The same for `kE2M1Nibbles`, times a power of two for each 32 steps, which is exact too. It
/// gives up, and returns false, at a scale that is near the ends of bf16's range.
using MxWidener = bool (*)(std::byte* target, const std::byte* panel, int64_t depth,
                           const SpanWeights* scales);
inline constexpr int64_t kMxGroupSize = 32;

/// Null, unless the active level multiplies `left` as bf16.
MxWidener select_mx_widener(DType left);

/// Null, unless the active level multiplies `left` by such quads as bf16 in its registers.
const Multiplier* select_widening_multiplier(DType left, Quads right);

/// For few rows, which wait for memory: prefetches a little way ahead in the product's own
/// panels, and only near their ends goes on to the upcoming ones. `steps` fill a line.
void multiply_streams(const Multiplier& multiplier, const Product& product, int64_t steps);

/// Readies the calling thread for products of up to `max_rows` rows. Other libraries change the
/// tile configuration between our calls, so every task opens one.
class MultiplierScope {
 public:
  MultiplierScope(const Multiplier& multiplier, int64_t max_rows) : leave_(multiplier.leave) {
    if (multiplier.enter != nullptr) multiplier.enter(max_rows);
  }
  ~MultiplierScope() {
    if (leave_ != nullptr) leave_();
  }
  MultiplierScope(const MultiplierScope&) = delete;
  MultiplierScope(MultiplierScope&&) = delete;
  MultiplierScope& operator=(const MultiplierScope&) = delete;
  MultiplierScope& operator=(MultiplierScope&&) = delete;

 private:
  void (*leave_)();
};

/// A stride for rows of `bytes` that is an odd number of cache lines, so that consecutive rows
/// fall into different cache sets.
constexpr int64_t spread_stride(int64_t bytes) {
  return (ceil_div(bytes, kCacheLine) | 1) * kCacheLine;
}

/// The stride of left rows of `depth` steps, padding included.
constexpr int64_t left_stride_for(const Multiplier& multiplier, int64_t depth) {
  return spread_stride(round_up(depth, kDepthPadding) * size_of(multiplier.left));
}

}  // namespace tilewright::cpu
