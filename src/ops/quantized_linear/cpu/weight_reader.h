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

  /// Returns the quads: `job.quads`, or the matrix's own memory.
  const std::byte* unpack(const Unpacking& job) const;

  /// For a packed matrix: `inputs` of a panel, where they lie, or else copied to `scratch`.
  const std::byte* packed_panel(int64_t panel, Range inputs, std::byte* scratch) const;
  /// And where what follows them lies.
  [[nodiscard]] const std::byte* upcoming(int64_t panel, int64_t next_panel, Range inputs) const {
    return inputs.end < weight_.depth ? packed_address(panel, inputs.end)
                                      : packed_address(next_panel, 0);
  }

 private:
  [[nodiscard]] const std::byte* packed_address(int64_t panel, int64_t input) const {
    return weight_.codes.row(panel * kPanelWidth) + input * bits_of(weight_.code) / 8 * kPanelWidth;
  }

  const WeightView& weight_;
  Unpacker unpack_ = nullptr;
  Quads quads_;
  int64_t group_size_;
  int shared_zero_;
  bool has_offsets_;
};

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
