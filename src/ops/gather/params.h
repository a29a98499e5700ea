#pragma once

#include "core/views.h"

namespace tilewright {

struct GatherColumnsParams {
  static constexpr const char* kName = "gather_columns";
  Rows out;
  Rows x;
  int64_t x_width;
  Integers columns;

  /// Calls `function.template operator()<T>()` with an integer type of an element's size.
  template <class Function>
  void visit_size(const Function& function) const {
    if (size_of(x.dtype()) == 1) return function.template operator()<std::uint8_t>();
    if (size_of(x.dtype()) == 2) return function.template operator()<std::uint16_t>();
    function.template operator()<std::uint32_t>();
  }
};

}  // namespace tilewright
