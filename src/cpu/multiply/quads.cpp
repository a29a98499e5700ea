// Multipliers for panels of quads: on the byte dot product, and for e4m3 on fused multiply-add.
#include "cpu/simd/quads.h"

#include "cpu/multiply/catalog.h"
#include "cpu/multiply/register_tile.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {
namespace {

template <Quads kQuads>
struct IntegerDecoder {
  using Left = std::int32_t;
  using Sum = I32;
  static constexpr bool kTakesSpans = true;
  static constexpr Quads kRight = kQuads;
  static constexpr int kSteps = line_depth(kQuads) / 4;

  static TILEWRIGHT_INLINE U32 decode(const std::byte* line, int step, int part) {
    const U32 words = load_quads(line + part * sizeof(U32));
    return kSteps == 1 ? words : quad_of_nibbles<kQuads == Quads::kE2M1Nibbles>(words, step);
  }

  static TILEWRIGHT_INLINE I32 multiply_add(Left left, U32 right, I32 sums) {
    return dot_bytes<kQuads != Quads::kBytes>(right, I32{} + left, sums);
  }
};

#ifndef __AVX512F__
/// Without a dot product, adding both quads' products in 16 bits saves a multiplication.
template <Quads kQuads>
  requires(line_depth(kQuads) == 8)
struct IntegerDecoder<kQuads> {
  using Left = std::array<std::int32_t, 2>;
  using Sum = I32;
  static constexpr bool kTakesSpans = true;
  static constexpr Quads kRight = kQuads;
  static constexpr int kSteps = 1;

  static TILEWRIGHT_INLINE U32 decode(const std::byte* line, int /*step*/, int part) {
    return load_quads(line + part * sizeof(U32));
  }

  static TILEWRIGHT_INLINE I32 multiply_add(Left left, U32 right, I32 sums) {
    constexpr bool kE2M1 = kQuads == Quads::kE2M1Nibbles;
    return dot_bytes_twice(quad_of_nibbles<kE2M1>(right, 0), I32{} + left[0],
                           quad_of_nibbles<kE2M1>(right, 1), I32{} + left[1], sums);
  }
};
#endif

struct E4M3Decoder {
  using Left = float;
  using Sum = F32;
  static constexpr bool kTakesSpans = true;
  static constexpr Quads kRight = Quads::kE4M3;
  static constexpr int kSteps = 4;

  static TILEWRIGHT_INLINE F32 decode(const std::byte* line, int step, int part) {
    return e4m3_of_quads(load_quads(line + part * sizeof(U32)), step);
  }

  static TILEWRIGHT_INLINE F32 multiply_add(float left, F32 right, F32 sums) {
    return fma(splat(left), right, sums);
  }
};

template <Quads kQuads>
constexpr Multiplier kInteger = quad_multiplier_of<IntegerDecoder<kQuads>>(DType::kInt8);

constexpr Multiplier kE4M3 =
    quad_multiplier_of<E4M3Decoder>(DType::kFloat32, kQuickLoadGain<Float8E4M3>);

}  // namespace

const Multiplier& quad_multiplier(Quads right) {
  // Only AVX2 has a faster product for small bytes.
  constexpr Quads kSmall = kLanes == kPanelWidth ? Quads::kBytes : Quads::kBytesBelow128;
  static constexpr std::array kByQuads = {&kInteger<Quads::kBytes>,
                                          &kInteger<kSmall>,
                                          &kInteger<kSmall>,
                                          &kInteger<Quads::kNibbles>,
                                          &kInteger<Quads::kE2M1Nibbles>,
                                          &kE4M3};
  return *kByQuads[static_cast<int>(right)];
}

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
