// A weight, cut into parts of 64 channels and stages of 64, 128 or 256 inputs.
#pragma once

#include "cuda/guard.cuh"
#include "cuda/wgmma.cuh"
#include "ops/grouped_linear/params.h"
#include "ops/quantized_linear/cuda/weights/window.cuh"

namespace tilewright::cuda {

inline constexpr int kPartChannels = kGroupRows;
inline constexpr int kWarpChannels = kPartChannels / kGroupWarps;
inline constexpr int kPieceInputs = 128;            ///< A stage of codes has one or two pieces.
inline constexpr int kWarpInputs = 2 * kRunInputs;  ///< That a warp decodes at a time.
inline constexpr int kHalfRun = kRunInputs / 2;
inline constexpr int kAqlmBookBytes = 256 * kVectorBytes;  ///< If there are two.

/// The tensors of a weight. `kTable` is 2:4's positions or QQQ's group scales.
enum Source : std::uint8_t { kScales, kZeros, kOffsets, kTable, kCodes, kSources };

/// A part has 64 channels of this many bytes in a row of codes, in formats whose rows run across
/// channels.
constexpr int pitch_of(WeightFormat format, int bits) {
  if (format == WeightFormat::kGptq) return kPartChannels * 4;
  if (format == WeightFormat::kColumns || format == WeightFormat::kAwq) {
    return kPartChannels * bits / 8;
  }
  // Four rows of 16 channels, each with 256 inputs.
  if (format == WeightFormat::kWna16) return 16 * 2 * kPieceInputs * bits / 8;
  return kPartChannels * kMarlinInputs * bits / 8;
}

/// 7 if no byte of the code's quads reaches 128, or else 8.
constexpr int code_bits_of(WeightCode code) {
  using enum WeightCode;
  if (is_ggml(code)) return code == kQ8_0 || code == kIq4_Nl || code == kIq4_Xs ? 8 : 7;
  return bits_of(code) < 8 ? 7 : 8;
}

inline constexpr int kPositionsPitch = kPartChannels * 4;
/// Decoders may read this far past the last stage, for bits that they then drop.
inline constexpr int kOverrunBytes = kVectorBytes;

/// A table, as its window lies in shared memory.
struct StagedTable {
  DType dtype = DType::kOther;  ///< Of a table that has no window.
  std::uint8_t bits = 0;        ///< Of zeros that are packed in words.
  int word_stride = 0;          ///< For those.
  int group_stride = 0;
  /// Every order of channels only moves the bits of their numbers, so the place of a part's channel
  /// is the sum of a step for each of its bits. In bytes, or for packed zeros in bits.
  std::uint16_t steps[std::countr_zero(unsigned{kPartChannels})] = {};

  [[nodiscard]] TILEWRIGHT_DEVICE int place_of(int channel) const {
    int place = 0;
#pragma unroll
    for (int bit = 0; 1 << bit < kPartChannels; ++bit) place += (channel >> bit & 1) * steps[bit];
    return place;
  }
};

struct StagedWeight {
  Window windows[kSources];
  StagedTable tables[kCodes];
  /// Without its scales if they are `channel_scales`.
  WeightView view;
  /// Scales that do not change along the inputs, and so can multiply whole sums.
  GroupTable channel_scales;
  int64_t matrices;
  MatrixSteps steps;
  Divisor group_size;
  int stage_inputs;
  int stage_bytes;
  int code_bits;       ///< As `code_bits_of`, given the format too.
  int scaling_inputs;  ///< The largest power of two that share their scaling, within a stage.
  /// A grid or two codebooks, which kernels keep at the start of their shared memory.
  int lookup_bytes = 0;
  /// Whether scales, zeros and offsets have no windows, and are looked up input by input.
  bool is_irregular = false;
  Guard in_groups;

  /// For stages of `parts` parts. `groups_rule` is the message for a bad element of `groups`.
  StagedWeight(const WeightView& weight, int parts, bool irregular, const char* groups_rule,
               int64_t matrix_count = 1, const MatrixSteps& matrix_steps = {});

  [[nodiscard]] TILEWRIGHT_INLINE int depth() const { return static_cast<int>(view.depth); }
  [[nodiscard]] TILEWRIGHT_INLINE int stages() const {
    return (depth() + stage_inputs - 1) / stage_inputs;
  }

  [[nodiscard]] TILEWRIGHT_DEVICE float channel_scale(int channel) const {
    return channel_scales ? channel_scales.value(channel_scales.locate(channel), 0) : 1.0F;
  }
};

/// Where a part's windows are in shared memory, for one stage.
struct alignas(kVectorBytes) StagedPart {
  int first_group;
  int at[kSources];
};

}  // namespace tilewright::cuda
