// Which weights have a main loop of their own for a 16-bit x. All others go through runs.
#pragma once

#include <array>

#include "ops/quantized_linear/cuda/weights/stage.cuh"

namespace tilewright::cuda {

struct DirectReader {
  WeightFormat format;
  WeightCode code;  ///< `kInt8` also stands for `kUInt8`.
  int period;       ///< Groups are a multiple of this.
};

/// The first that fits is used.
inline constexpr auto kDirectReaders = [] {
  using enum WeightCode;
  using enum WeightFormat;
  return std::to_array<DirectReader>(
      {{kPacked, kUInt4, 128}, {kPacked, kUInt4, 32}, {kMarlin, kUInt4, 128}, {kMarlin, kUInt4, 32},
       {kGptq, kUInt4, 128},   {kGptq, kUInt4, 32},   {kAwq, kUInt4, 128},    {kAwq, kUInt4, 32},
       {kRows, kUInt4, 128},   {kRows, kUInt4, 32},   {kWna16, kUInt4, 128},  {kPacked, kE2M1, 32},
       {kPacked, kE2M1, 16},   {kRows, kE2M1, 32},    {kRows, kE2M1, 16},     {kGptq, kInt8, 128},
       {kRows, kInt8, 128},    {kRows, kE4M3, 128},   {kMarlin, kInt8, 128},  {kMarlin, kE4M3, 128},
       {kColumns, kInt8, 128}});
}();

/// Where each family starts. A kernel has the loops of one, whose codes all have the same bits.
/// They share its other code, and more would compile too slowly.
inline constexpr std::array kFamilyStarts = {0, 5, 11, 15, static_cast<int>(kDirectReaders.size())};
inline constexpr int kFamilies = kFamilyStarts.size() - 1;

}  // namespace tilewright::cuda
