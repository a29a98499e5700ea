// The host's way into the CUDA kernels. They live in a library of their own that loads on first
// use, so that a CPU user needs no CUDA runtime.
#pragma once

#include "tilewright/tensor.h"

namespace tilewright::cuda {

/// Launches an op's kernels on `device`'s stream, or throws.
using Entry = void (*)(const void* params, const Device& device);

/// The entry of the op called `name`. Throws if there is none.
Entry find_entry(const char* name);

template <class Params>
void dispatch(const Params& params, const Device& device) {
  static const Entry entry = find_entry(Params::kName);
  entry(&params, device);
}

}  // namespace tilewright::cuda
