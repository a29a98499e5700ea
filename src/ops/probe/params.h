#pragma once

#include "core/common.h"
#include "tilewright/tensor.h"

namespace tilewright {

struct ProbeReadParams {
  static constexpr const char* kName = "probe_read";
  const std::byte* memory;
  int64_t bytes;
};

struct ProbeMultiplyParams {
  static constexpr const char* kName = "probe_multiply";
  DType dtype;
  int64_t operations;
};

}  // namespace tilewright
