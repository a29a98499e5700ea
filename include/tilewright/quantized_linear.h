// Linear layers on quantised weights. docs/weights.md gives each format's tensors and shapes.
#pragma once

#include <cstdint>

#include "tilewright/activation.h"
#include "tilewright/export.h"
#include "tilewright/tensor.h"

namespace tilewright {

/// Where the code of each of n channels and k inputs lies.
enum class WeightFormat : std::uint8_t {
  kRows,          ///< Each channel's codes in a row, from the low bits up.
  kPacked,        ///< As `repack_weight` left them on this device. For memory only, not for files.
  kColumns,       ///< The transpose of `kRows`, for floats and signed integers.
  kGptq,          ///< Each channel's codes down a column of words.
  kAwq,           ///< Each input's codes in a row of words, interleaved.
  kWna16,         ///< As `kColumns`, in strips of 16 channels, for 4-bit codes.
  kMarlin,        ///< Tiles of 64 channels by 16 inputs, in the order of a tensor core's operand.
  kMarlinSparse,  ///< The same for the two inputs of every four that `table` names.
  kQqq,           ///< Marlin's tiles for 8-bit operands: 4-bit codes that expand to int8.
  kAqlm,          ///< Indices into the codebooks in `table`.
};

/// What a code means. From `kQ4_0` on they are ggml's blocks, which hold their own scales.
// NOLINTBEGIN(readability-identifier-naming): ggml's spellings.
enum class WeightCode : std::uint8_t {
  kFloat,  ///< The weights themselves, as bf16, f16 or f32. Only in a stack of matrices.
  kInt8,
  kInt4,  ///< Two's complement nibbles.
  kE4M3,
  kE2M1,
  kUInt2,
  kUInt3,
  kUInt4,
  kUInt8,
  kQ4_0,
  kQ4_1,
  kQ5_0,
  kQ5_1,
  kQ8_0,
  kQ2_K,
  kQ3_K,
  kQ4_K,
  kQ5_K,
  kQ6_K,
  kIq1_S,
  kIq1_M,
  kIq2_Xxs,
  kIq2_Xs,
  kIq2_S,
  kIq3_Xxs,
  kIq3_S,
  kIq4_Nl,
  kIq4_Xs,
};
// NOLINTEND(readability-identifier-naming)

/// An `[n, k]` matrix: weight = ((code - zero) · scale + offset) · global_scale. A scale, a zero
/// and an offset belong to a channel and to a group of inputs.
struct QuantizedWeight {
  Tensor codes;
  Tensor scales;  ///< Floats, e4m3, or uint8 for e8m0. Absent is 1.
  Tensor zeros;   ///< For unsigned codes: uint8, or int32 words as the format packs them.
  WeightFormat format = WeightFormat::kRows;
  WeightCode code = WeightCode::kInt8;
  std::int64_t group_size = 0;          ///< Inputs in a group. 0 shares them out evenly.
  std::int64_t channels_per_scale = 0;  ///< 0 is one, or all of them if there is one scale row.
  std::int64_t zero = -1;               ///< Without `zeros`. -1 is the middle of the codes' range.
  Tensor offsets;                       ///< Floats, shaped like `scales`.
  Tensor groups;                        ///< `[k]`: each stored input's group, in any order.
  Tensor order;                         ///< `[k]`: the column of x that each stored input takes.
  Tensor table;                         ///< For `kMarlinSparse`, `kQqq` and `kAqlm`.
  Tensor global_scale;                  ///< One float.
};

struct QuantizedLinearOptions {
  Tensor bias;  ///< `[n]`, of any float dtype.
  /// For an int8 or e4m3 x: f32, with one element, one for each row, or `[rows, groups]`.
  Tensor x_scales;
  /// The inputs in each of those groups, a multiple of 32. The last may be shorter. 0 is k /
  /// groups.
  std::int64_t x_group_size = 0;
  Tensor x_zeros;  ///< For an int8 x: int32, with one element or one for each row.
  /// `[n]`: what each channel's sum loses for each unit of `x_zeros`, or once if that is absent.
  /// int32 sums of codes, which are subtracted exactly, or f32 sums of weights.
  Tensor weight_sums;
  float product_scale = 1.0F;
  ActivationOptions activation;
  Tensor residual;  ///< Shaped like `out`, of any float dtype. May be `out`.
  float residual_scale = 1.0F;
};

/// out = activation(product_scale · x · weightᵀ + bias) + residual_scale · residual. x is `[…, k]`:
/// floats, int8 or e4m3. out is `[…, n]`, or `[…, n/2]` with a gate, of any float dtype.
TILEWRIGHT_API void quantized_linear(const Tensor& out, const Tensor& x,
                                     const QuantizedWeight& weight,
                                     const QuantizedLinearOptions& options = {});

/// out `[n, k]` = weight, with inputs in their stored order. Either dimension may be the dense one.
TILEWRIGHT_API void dequantize_weight(const Tensor& out, const QuantizedWeight& weight);

struct RepackOptions {
  WeightFormat out_format = WeightFormat::kPacked;  ///< `kRows`, `kPacked`, `kGptq` or `kMarlin`.
  /// `[⌈n/32⌉, groups, 32]`: the scales in their dtype, and the zeros as uint8, in the order that
  /// `kPacked` reads fastest.
  Tensor scales_out;
  Tensor zeros_out;
};

/// Moves the codes of `weight` to `out`, whose shape gives n and k. With `weight.order`, input i of
/// `out` is input `order[i]` of `weight`. `weight.group_size` has no effect.
TILEWRIGHT_API void repack_weight(const Tensor& out, const QuantizedWeight& weight,
                                  const RepackOptions& options = {});

}  // namespace tilewright
