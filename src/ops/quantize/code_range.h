#pragma once

#include <utility>

#include "formats/fp8.h"

namespace tilewright {

/// The lowest and the highest value of a kind of codes. uint8 holds 4-bit ones.
inline std::pair<float, float> code_range(DType codes) {
  constexpr float kE4M3 = decode_float8<Float8E4M3>(Float8E4M3::kMaxCode);
  constexpr float kE5M2 = decode_float8<Float8E5M2>(Float8E5M2::kMaxCode);
  if (codes == DType::kFloat8E4M3) return {-kE4M3, kE4M3};
  if (codes == DType::kFloat8E5M2) return {-kE5M2, kE5M2};
  return codes == DType::kInt8 ? std::pair(-128.0F, 127.0F) : std::pair(0.0F, 15.0F);
}

}  // namespace tilewright
