// How messages and Python spell each format and code, in the enums' order.
#pragma once

#include <array>
#include <string_view>

#include "tilewright/quantized_linear.h"

namespace tilewright {

inline constexpr auto kWeightFormatNames =
    std::to_array<std::string_view>({"rows", "packed", "columns", "gptq", "awq", "wna16", "marlin",
                                     "marlin_sparse", "qqq", "aqlm"});

inline constexpr auto kWeightCodeNames = std::to_array<std::string_view>(
    {"float", "int8",    "int4",   "e4m3",  "e2m1",    "uint2", "uint3",  "uint4", "uint8", "q4_0",
     "q4_1",  "q5_0",    "q5_1",   "q8_0",  "q2_k",    "q3_k",  "q4_k",   "q5_k",  "q6_k",  "iq1_s",
     "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s", "iq4_nl", "iq4_xs"});

inline std::string_view name_of(WeightFormat format) {
  return kWeightFormatNames.at(static_cast<std::size_t>(format));
}

inline std::string_view name_of(WeightCode code) {
  return kWeightCodeNames.at(static_cast<std::size_t>(code));
}

}  // namespace tilewright
