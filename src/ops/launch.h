// Where an op's checks end and its back ends begin.
#pragma once

#include "cpu/dispatch.h"
#include "cuda/library.h"

namespace tilewright {

/// Runs the kernel that takes `Params`, a plain struct whose `kName` is its op's name.
template <class Params>
void launch(const Device& device, const Params& params) {
  if (device.kind == DeviceKind::kCpu) {
    cpu::dispatch(params);
  } else {
    cuda::dispatch(params, device);
  }
}

}  // namespace tilewright
