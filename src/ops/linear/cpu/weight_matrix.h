// A linear layer's weights, as a source of panels.
//
// Packing turns each 16 rows into a panel in the same bytes, so it needs no padding or header and
// keeps rows in order, which serves both kinds of gate. What does not fill a panel stays row-major:
// the last n mod 16 rows, or the whole matrix if k is not whole lines. Row-major weights reach the
// multiplier through a scratch panel.
#pragma once

#include <algorithm>

#include "cpu/panel_copy.h"
#include "cpu/simd/simd.h"
#include "ops/quantized_linear/strips.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {

class WeightMatrix {
 public:
  /// `format` is `kRows`, `kPacked`, `kColumns`, whose rows are the inputs, or one of strips.
  WeightMatrix(void* data, DType dtype, int64_t channels, int64_t depth, int64_t row_stride,
               WeightFormat format)
      : data_(static_cast<std::byte*>(data)),
        dtype_(dtype),
        format_(format),
        channels_(channels),
        depth_(depth),
        row_stride_(row_stride),
        packed_panels_(format == WeightFormat::kPacked && depth_ % line_depth(dtype_) == 0
                           ? channels_ / kPanelWidth
                           : 0) {}
  /// The matrix in the last two dimensions of `tensor`, starting at `data`.
  WeightMatrix(const Tensor& tensor, Layout layout, void* data)
      : WeightMatrix(data, tensor.dtype, tensor.size(-2), tensor.size(-1),
                     tensor.stride(-2) * size_of(tensor.dtype),
                     layout == Layout::kPacked ? WeightFormat::kPacked : WeightFormat::kRows) {}
  WeightMatrix(const Tensor& tensor, Layout layout) : WeightMatrix(tensor, layout, tensor.data) {}

  [[nodiscard]] DType dtype() const { return dtype_; }
  [[nodiscard]] int64_t channels() const { return channels_; }
  [[nodiscard]] int64_t depth() const { return depth_; }
  [[nodiscard]] int64_t panel_count() const { return ceil_div(channels_, kPanelWidth); }
  [[nodiscard]] WeightFormat format() const { return format_; }
  [[nodiscard]] bool is_in_columns() const { return format_ == WeightFormat::kColumns; }
  [[nodiscard]] bool is_packed(int64_t panel) const { return panel < packed_panels_; }

  [[nodiscard]] std::byte* row(int64_t channel) const { return data_ + channel * row_stride_; }
  [[nodiscard]] std::byte* packed_panel(int64_t panel, int64_t step = 0) const {
    return row(panel * kPanelWidth) + panel_bytes(dtype_, step);
  }

  /// Where the first channel of a panel that is not packed has `step`, which starts a strip.
  [[nodiscard]] std::byte* corner(int64_t panel, int64_t step) const {
    if (format_ == kRowStrips) return row(step / kStripSteps) + panel * kPanelWidth * kStripBytes;
    if (is_in_columns()) return row(step) + panel * kPanelWidth * size_of(dtype_);
    if (format_ == kColumnStrips) return row(panel) + step * kStripBytes;
    return row(panel * kPanelWidth) + step * size_of(dtype_);
  }

  /// `steps` of a panel: where they lie if packed, or else copied to `scratch`, with `ahead` as for
  /// `pack_channels`.
  const std::byte* panel(int64_t panel, Range steps, std::byte* scratch, int64_t ahead = 0) const {
    if (is_packed(panel)) return packed_panel(panel, steps.begin);
    if (is_in_strips(format_)) return copy_strips(panel, steps, scratch, ahead);
    const std::byte* next = corner(panel, steps.begin);
    const int64_t last = channels_ - 1 - panel * kPanelWidth;
    const bool is_block = last >= kPanelWidth - 1 && row_stride_ == steps.size() * size_of(dtype_);
    if (is_block && pack_short_rows(dtype_, scratch, next, steps.size(), ahead)) return scratch;
    ChannelRows rows;
    // Channels past the end repeat the last one. Their sums are never stored.
    TILEWRIGHT_UNROLL
    for (int64_t i = 0; i < kPanelWidth; ++i) {
      rows[i] = next;
      if (i < last) next += row_stride_;
    }
    pack_channels(dtype_, scratch, rows, steps.size(), ahead);
    return scratch;
  }

  /// For `kColumns`: copies `steps` of consecutive `panels` to scratch panels, `stride` apart, with
  /// `ahead` as for `pack_channels`.
  void copy_columns(Range panels, Range steps, std::byte* scratch, int64_t stride,
                    int64_t ahead) const {
    constexpr int64_t kStepsAtOnce = 32;
    const int64_t at_once = ahead == 0 ? kStepsAtOnce : 4;
    const int64_t prefetched = ahead == 0 ? 0 : panels.size() * kPanelWidth * size_of(dtype_);
    const int64_t first = panels.begin * kPanelWidth;
    const PanelRun run = {scratch, stride, std::min(panels.end * kPanelWidth, channels_) - first};
    const std::byte* rows[kStepsAtOnce];
    for (int64_t done = 0; done < steps.size(); done += at_once) {
      const int64_t count = std::min(at_once, steps.size() - done);
      for (int64_t i = 0; i < count; ++i) {
        rows[i] = corner(panels.begin, steps.begin + done + i);
        for (int64_t byte = 0; byte < prefetched; byte += kCacheLine)
          prefetch(rows[i] + ahead + byte);
      }
      put_steps(dtype_, run, done, std::span(rows).first(count));
    }
    clear_steps(dtype_, run, {steps.size(), round_up(steps.size(), line_depth(dtype_))});
  }

 private:
  static constexpr int64_t kStripSteps = kStripBytes / 2;

  const std::byte* copy_strips(int64_t panel, Range steps, std::byte* scratch,
                               int64_t ahead) const {
    const PanelRun run = {scratch, 0, kPanelWidth};
    for (int64_t done = 0; done < steps.size(); done += kStripSteps) {
      const std::byte* const block = corner(panel, steps.begin + done);
      if (format_ == kRowStrips) {
        pack_short_rows(dtype_, scratch + panel_bytes(dtype_, done), block, kStripSteps, ahead);
        continue;
      }
      const std::byte* rows[kStripSteps];
      for (int64_t i = 0; i < kStripSteps; ++i) {
        rows[i] = block + i * kStripBytes;
        if (i % 2 == 0) prefetch(rows[i] + ahead);
      }
      put_steps(dtype_, run, done,
                std::span(rows).first(std::min(kStripSteps, steps.size() - done)));
    }
    clear_steps(dtype_, run, {steps.size(), round_up(steps.size(), line_depth(dtype_))});
    return scratch;
  }

  std::byte* data_;
  DType dtype_;
  WeightFormat format_;
  int64_t channels_;
  int64_t depth_;
  int64_t row_stride_;  // In bytes.
  int64_t packed_panels_;
};

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
