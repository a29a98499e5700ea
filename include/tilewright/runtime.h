#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "tilewright/export.h"
#include "tilewright/tensor.h"

namespace tilewright {

/// The CPU levels, slowest first.
enum class Isa : std::uint8_t {
  kAmxEmulated,  ///< AMX's code path on a software tile unit. Only in test builds.
  kAvx2,
  kAvx512,
  kAvx512Bf16,
  kAmx,
};

TILEWRIGHT_API std::string_view name_of(Isa isa);

/// The level in use: the fastest that this CPU runs, capped by `TILEWRIGHT_ISA`.
TILEWRIGHT_API Isa active_isa();

/// Switches the process to `isa`, or throws if it cannot run here. Packed data stays valid.
/// Not to be called while another thread is inside an op.
TILEWRIGHT_API void set_isa(Isa isa);

/// Why `isa` cannot run here; empty if it can.
TILEWRIGHT_API std::string isa_obstacle(Isa isa);

/// Why ops on CUDA tensors cannot run here; empty if they can.
TILEWRIGHT_API std::string cuda_obstacle();

/// Throws if a CUDA kernel that has finished met a bad index or value. Every op on CUDA tensors
/// starts with this. It does not wait for the GPU.
TILEWRIGHT_API void check_cuda_faults();

/// How many threads an op called from this thread may use: OpenMP's setting.
TILEWRIGHT_API int thread_count();

/// Moves the process's memory to the NUMA `nodes`, and keeps what the calling thread and its OpenMP
/// team allocate there: bound to one node, or interleaved over several. Returns why the OS refused,
/// or nothing.
TILEWRIGHT_API std::string bind_memory(const Tensor& nodes);

}  // namespace tilewright
