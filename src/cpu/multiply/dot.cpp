// Multipliers on AVX-512's bf16 dot product.
#include "cpu/multiply/catalog.h"
#include "cpu/multiply/pair_decoders.h"
#include "cpu/multiply/register_tile.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {
namespace {

template <class Decoder>
constexpr Multiplier make_multiplier(const Multiplier* decoded = nullptr) {
  return {.left = DType::kBFloat16,
          .right = Decoder::kRight,
          .tile_rows = kTileRows,
          .tile_depth = line_depth(Decoder::kRight),
          .multiply = &multiply_in_registers<Decoder>,
          .decode = decoded != nullptr ? &decode_panel<Decoder> : nullptr,
          .decoded = decoded};
}

constexpr Multiplier kBFloat16 = make_multiplier<BFloat16Pairs>();
constexpr Multiplier kE4M3 = make_multiplier<E4M3Pairs>(&kBFloat16);
constexpr Multiplier kE5M2 = make_multiplier<E5M2Pairs>(&kBFloat16);

}  // namespace

const Multiplier& dot_multiplier(DType right) {
  if (right == DType::kBFloat16) return kBFloat16;
  return right == DType::kFloat8E4M3 ? kE4M3 : kE5M2;
}

const Multiplier& quad_dot_multiplier() {
  static constexpr Multiplier kQuads =
      quad_multiplier_of<Float8Pairs<Float8E4M3, Quads::kE4M3>>(DType::kBFloat16);
  return kQuads;
}

QuadWidener quad_widener(Quads right) {
  switch (right) {
    case Quads::kBytesBelow32:
      return &decode_panel<SmallCodePairs<Quads::kBytesBelow32>>;
    case Quads::kNibbles:
      return &decode_panel<SmallCodePairs<Quads::kNibbles>>;
    case Quads::kE2M1Nibbles:
      return &decode_panel<SmallCodePairs<Quads::kE2M1Nibbles>>;
    case Quads::kE4M3:
      return &decode_panel<Float8Pairs<Float8E4M3, Quads::kE4M3>>;
    default:
      return nullptr;
  }
}

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
