// Multipliers on f32 fused multiply-add, for every panel format.
#include "cpu/multiply/catalog.h"
#include "cpu/multiply/register_tile.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {
namespace {

template <class T, DType kDType>
struct FloatDecoder {
  using Left = float;
  using Sum = F32;
  static constexpr DType kRight = kDType;
  static constexpr int kSteps = line_depth(kDType);

  static TILEWRIGHT_INLINE F32 decode(const std::byte* line, int step, int part) {
    const T* values = reinterpret_cast<const T*>(line) + step * kPanelWidth + part * kLanes;
    if constexpr (std::is_same_v<T, BFloat16>) {
      const I32 pairs = load_words(line + part * sizeof(I32), Full{});
      return step == 0 ? even_bfloat16(pairs) : odd_bfloat16(pairs);
    } else if constexpr (Float8<T>) {
      return load_quickly(values);
    } else {
      return load(values);
    }
  }

  static TILEWRIGHT_INLINE F32 multiply_add(float left, F32 right, F32 sums) {
    return fma(splat(left), right, sums);
  }
};

template <class T, DType kDType>
constexpr Multiplier make_multiplier(const Multiplier* decoded = nullptr, float gain = 1.0F) {
  using Decoder = FloatDecoder<T, kDType>;
  return {.left = DType::kFloat32,
          .right = kDType,
          .tile_rows = kTileRows,
          .tile_depth = line_depth(kDType),
          .gain = gain,
          .multiply = &multiply_in_registers<Decoder>,
          .decode = decoded != nullptr ? &decode_panel<Decoder> : nullptr,
          .decoded = decoded};
}

constexpr Multiplier kFloat32 = make_multiplier<float, DType::kFloat32>();
constexpr Multiplier kBFloat16 = make_multiplier<BFloat16, DType::kBFloat16>();
constexpr Multiplier kFloat16 = make_multiplier<Float16, DType::kFloat16>();
constexpr Multiplier kE4M3 =
    make_multiplier<Float8E4M3, DType::kFloat8E4M3>(&kFloat32, kQuickLoadGain<Float8E4M3>);
constexpr Multiplier kE5M2 = make_multiplier<Float8E5M2, DType::kFloat8E5M2>(&kFloat32);

}  // namespace

const Multiplier& fma_multiplier(DType right) {
  for (const Multiplier* multiplier : {&kBFloat16, &kFloat16, &kE4M3, &kE5M2}) {
    if (multiplier->right == right) return *multiplier;
  }
  return kFloat32;
}

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
