// A quantised matrix, as a source of panels of quads.
//
// On a CPU, `kPacked` is such panels already, in the bytes of each 16 rows, with two quads to a
// word if codes have 4 bits. The last n mod 16 rows have the same words in a row. If a row is not
// whole words, the matrix stays as `kRows`.
#pragma once

#include "ops/quantized_linear/cpu/panel_groups.h"
#include "ops/quantized_linear/cpu/unpack.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {

constexpr bool holds_panels(WeightFormat format, const ByteRows& codes) {
  return format == WeightFormat::kPacked && codes.width % 4 == 0;
}

/// A panel that a worker goes through, from its first input to its last.
struct OpenPanel {
  int64_t index;
  int64_t next;         ///< The panel that will take its place.
  int64_t next_offset;  ///< The bytes to the codes of that panel's matrix.
  Range neighbours;     ///< The consecutive panels, this one included, that are read side by side.
  PanelGroups groups;

  void open(const WeightView& weight, int64_t own, int64_t following, Range together,
            int64_t offset = 0) {
    index = own;
    next = following;
    next_offset = offset;
    neighbours = together;
    groups.open(weight, own, following);
  }
};

/// A panel, and what the product that takes it should prefetch.
struct Unpacked {
  const std::byte* panel;
  const std::byte* upcoming;
  int64_t upcoming_bytes;
};

class WeightReader {
 public:
  explicit WeightReader(const WeightView& weight);

  [[nodiscard]] const WeightView& view() const { return weight_; }
  [[nodiscard]] bool is_packed() const { return unpack_ == nullptr; }

  /// What `unpack` gives, and what `packed_panel` does.
  [[nodiscard]] Quads quads() const { return quads_; }
  [[nodiscard]] Quads packed_quads() const;

  /// The inputs that share a scale, unless the weight names each input's group.
  [[nodiscard]] int64_t group_size() const { return group_size_; }
  /// The zero of all codes, or 0 if they have `zeros`.
  [[nodiscard]] int shared_zero() const { return shared_zero_; }
  [[nodiscard]] bool has_offsets() const { return has_offsets_; }
  /// Whether one scale for each channel, after the sum, is all that code - zero needs.
  [[nodiscard]] bool scales_after_sum() const { return !weight_.is_grouped() && !weight_.offsets; }
  /// How many panels a task should read side by side, for whole cache lines and long runs of them.
  [[nodiscard]] int64_t panels_together() const;

  /// Null, unless this is packed MXFP4 and the active level multiplies `left` as bf16.
  [[nodiscard]] MxWidener mx_widener(DType left) const;

  /// Whether a panel's codes lie in 16 rows.
  [[nodiscard]] bool is_in_rows() const;

  /// `inputs` of a panel, for a product with `rows` rows, in `scratch` or the matrix's own memory.
  /// ggml's blocks also fill `spans`.
  Unpacked unpack(const OpenPanel& panel, Range inputs, int64_t rows, std::byte* scratch,
                  SpanWeights* spans) const;

  /// The same for a packed matrix, as `packed_quads`.
  Unpacked packed_panel(const OpenPanel& panel, Range inputs, std::byte* scratch) const;

  /// The memory that the panel's slot will read after `inputs`.
  [[nodiscard]] Prefetcher ahead_of(const OpenPanel& panel, Range inputs) const;

 private:
  [[nodiscard]] int64_t bytes_of(int64_t inputs) const {
    return inputs * unit_bytes_ / kUnitInputs * kPanelWidth;
  }

  const WeightView& weight_;
  Unpacker unpack_ = nullptr;
  Quads quads_;
  int64_t group_size_;
  int64_t unit_bytes_;  // Of `kUnitInputs` inputs of a channel.
  int shared_zero_;
  bool has_offsets_;
};

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
