// A weight, cut into parts of 64 channels and stages of 128 or 256 inputs.
#pragma once

#include "cuda/guard.cuh"
#include "cuda/wgmma.cuh"
#include "ops/quantized_linear/cuda/weights/window.cuh"

namespace tilewright::cuda {

inline constexpr int kPartChannels = kGroupRows;
inline constexpr int kWarpChannels = kPartChannels / kGroupWarps;
inline constexpr int kPieceInputs = 128;            ///< A stage has one or two pieces.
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

inline constexpr int kPositionsPitch = kPartChannels * 4;
/// Decoders may read this far past the last stage, for bits that they then drop.
inline constexpr int kOverrunBytes = kVectorBytes;

struct StagedWeight {
  Window windows[kSources];
  /// The tables that have a window, with the strides of its copy.
  GroupTable copies[kCodes];
  /// Without its scales if they are `channel_scales`.
  WeightView view;
  /// Scales that do not change along the inputs, and so can multiply whole sums.
  GroupTable channel_scales;
  Divisor group_size;
  int stage_inputs;
  int stage_bytes;
  int code_bits;       ///< 7 if no byte of a quad reaches 128, or else 8.
  int scaling_inputs;  ///< The largest power of two that share their scaling, within a stage.
  /// A grid or two codebooks, which kernels keep at the start of their shared memory.
  int lookup_bytes = 0;
  /// Whether scales, zeros and offsets have no windows, and are looked up input by input.
  bool is_irregular = false;
  Guard in_groups;

  /// For stages of `parts` parts. `groups_rule` is the message for a bad element of `groups`.
  StagedWeight(const WeightView& weight, int parts, bool irregular, const char* groups_rule);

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
