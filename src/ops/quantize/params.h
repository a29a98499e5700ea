#pragma once

#include "core/views.h"
#include "formats/fp8.h"
#include "ops/norm/params.h"
#include "tilewright/quantize.h"

namespace tilewright {

/// A scale or a zero for each row and group. Strides are in bytes.
struct GroupValues {
  std::byte* data = nullptr;
  int64_t row_stride = 0;
  int64_t group_stride = 0;
  DType dtype = DType::kOther;

  TILEWRIGHT_INLINE explicit operator bool() const { return data != nullptr; }

  template <class T>
  [[nodiscard]] TILEWRIGHT_INLINE T& at(int64_t row, int64_t group) const {
    return *reinterpret_cast<T*>(data + row * row_stride + group * group_stride);
  }
};

/// Rows of codes, cut into groups that each have a scale and a zero.
struct Codes {
  Rows rows;
  GroupValues scales;
  GroupValues zeros;
  int64_t width;  ///< In codes.
  int64_t group_size;
  int64_t group_count;

  [[nodiscard]] TILEWRIGHT_INLINE bool is_4_bit() const { return rows.dtype() == DType::kUInt8; }

  [[nodiscard]] TILEWRIGHT_INLINE Range columns(int64_t group) const {
    return Range{group * group_size, (group + 1) * group_size}.within({0, width});
  }

  [[nodiscard]] TILEWRIGHT_INLINE Range columns(Range groups) const {
    return {groups.begin * group_size, columns(groups.end - 1).end};
  }

  /// The zero of every group, if there are no `zeros`.
  [[nodiscard]] TILEWRIGHT_INLINE float middle() const { return is_4_bit() ? 8.0F : 0.0F; }

  [[nodiscard]] TILEWRIGHT_INLINE float scale(int64_t row, int64_t group) const {
    return visit_float(scales.dtype,
                       [&]<class T>() { return static_cast<float>(scales.at<T>(row, group)); });
  }

  [[nodiscard]] TILEWRIGHT_INLINE float zero(int64_t row, int64_t group) const {
    if (!zeros) return middle();
    return static_cast<float>(is_4_bit() ? zeros.at<std::uint8_t>(row, group)
                                         : zeros.at<std::int32_t>(row, group));
  }

  TILEWRIGHT_INLINE void set_zero(int64_t row, int64_t group, float zero) const {
    if (is_4_bit()) {
      zeros.at<std::uint8_t>(row, group) = static_cast<std::uint8_t>(zero);
    } else {
      zeros.at<std::int32_t>(row, group) = static_cast<std::int32_t>(zero);
    }
  }

  /// The same codes in groups of at most `size`, if a row is one group whose scale is only read.
  [[nodiscard]] Codes cut(int64_t size) const {
    Codes result = *this;
    if (group_count == 1 && width > size) {
      result.group_size = size;
      result.group_count = ceil_div(width, size);
    }
    return result;
  }
};

/// Where the scales come from.
enum class Scaling : std::uint8_t {
  kStatic,
  kPerGroup,
  kPerTensor,  ///< A pass of its own finds the scale, and the rest is `kStatic`.
};

struct Quantizer {
  Codes out;
  Scaling scaling;
  Formula formula;
  float lowest;  ///< Of the codes' values.
  float highest;
  float min_amax;
  const float* max_amax;

  /// For the pass that writes the codes. If that only reads the scales, long rows are cut, so that
  /// a single one still spreads.
  [[nodiscard]] Quantizer in_runs(int64_t run_length) const {
    if (scaling == Scaling::kPerGroup) return *this;
    Quantizer result = *this;
    result.out = out.cut(run_length);
    result.scaling = Scaling::kStatic;
    return result;
  }
};

struct QuantizeParams {
  static constexpr const char* kName = "quantize";
  Quantizer quantizer;
  Rows x;
};

struct RmsNormQuantizeParams {
  static constexpr const char* kName = "rms_norm_quantize";
  Quantizer quantizer;
  RmsNormParams norm;  ///< Without an `out`.
};

struct ActivateQuantizeParams {
  static constexpr const char* kName = "activate_quantize";
  Quantizer quantizer;
  Rows x;
  ActivationOptions activation;
};

struct DequantizeParams {
  static constexpr const char* kName = "dequantize";
  Rows out;
  Codes codes;
};

}  // namespace tilewright
