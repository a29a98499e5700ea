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

template <class Decoder>
constexpr Multiplier kOnQuads = quad_multiplier_of<Decoder>(DType::kBFloat16);

}  // namespace

const Multiplier& dot_multiplier(DType right) {
  if (right == DType::kBFloat16) return kBFloat16;
  return right == DType::kFloat8E4M3 ? kE4M3 : kE5M2;
}

const Multiplier* quad_dot_multiplier(Quads right) {
  if (right == Quads::kE4M3) return &kOnQuads<Float8Pairs<Float8E4M3, Quads::kE4M3>>;
  if (right == Quads::kNibbles) return &kOnQuads<SmallCodePairs<Quads::kNibbles>>;
  return right == Quads::kE2M1Nibbles ? &kOnQuads<SmallCodePairs<Quads::kE2M1Nibbles>> : nullptr;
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

[[gnu::flatten]] bool widen_mx(std::byte* target, const std::byte* panel, int64_t depth,
                               const SpanWeights* scales) {
  using Decoder = SmallCodePairs<Quads::kE2M1Nibbles, kE2M1Zero>;
  using Shorts = std::int16_t __attribute__((vector_size(sizeof(I32))));
  for (int64_t first = 0; first < depth; first += kMxGroupSize, ++scales) {
    const F32 scale = load(scales->scale);
    if ((lanes_above(scale, splat(0x1p-126F)) & lanes_above(splat(0x1p124F), scale)) != 0xFFFF)
      return false;
    // Multiplying adds to the exponent of each value but zero.
    const U32 exponents = U32(scale) - U32(splat(1.0F));
    const auto added = Shorts(exponents | exponents >> 16);
    for (int64_t done = first; done < std::min(first + kMxGroupSize, depth);
         done += 2 * Decoder::kSteps, panel += kCacheLine) {
      Shorts values[Decoder::kSteps];
      TILEWRIGHT_UNROLL
      for (int step = 0; step < Decoder::kSteps; ++step)
        values[step] = Shorts(Decoder::decode(panel, step, 0));
      TILEWRIGHT_UNROLL
      for (const Shorts& own : values) {
        store_words(target, I32(own != 0 ? own + added : own), Full{});
        target += kCacheLine;
      }
    }
  }
  return true;
}

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
