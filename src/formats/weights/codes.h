// Picks a decoder from a `WeightCode`.
#pragma once

#include <utility>

#include "formats/weights/ggml_grids.h"

namespace tilewright {

/// Calls `function.template operator()<kCode>()` if `code` is one from `kFirst` to `kLast`.
template <WeightCode kFirst = WeightCode::kInt8, WeightCode kLast = WeightCode::kIq4_Xs,
          class Function>
constexpr auto visit_code(WeightCode code, const Function& function) {
  if constexpr (kFirst != kLast) {
    constexpr auto kNext = static_cast<WeightCode>(static_cast<int>(kFirst) + 1);
    if (code != kFirst) return visit_code<kNext, kLast>(code, function);
  }
  return function.template operator()<kFirst>();
}

}  // namespace tilewright
