#include "cuda/elementwise.cuh"
#include "ops/activation/cuda/activate_chunk.cuh"
#include "ops/activation/params.h"

namespace tilewright::cuda {
namespace {

/// `kWhole` promises rows of whole, aligned chunks.
template <class T, Gate kGate, bool kWhole, int kVectors>
struct Activate {
  static constexpr int kCount = kVectors * kPerVector<T>;
  ActivateParams params;

  TILEWRIGHT_DEVICE void operator()(int64_t row, int64_t piece) const {
    const int64_t column = piece * kCount;
    const T* const x = params.x.row<T>(row);
    ActivationOptions options = params.options;
    options.gate = kGate;
    const auto results =
        activate_chunk<kCount, T>(column, params.width, options, [&](int64_t index, int64_t count) {
          return load_chunk<kCount>(x + index, whole_if<kWhole>(count));
        });
    store_chunk(params.out.row<T>(row) + column, encode<T>(results),
                whole_if<kWhole>(params.width - column));
  }
};

template <class T, Gate kGate>
void launch_as(const ActivateParams& params, cudaStream_t stream) {
  const auto run = [&]<class Body>(const Body& body) {
    for_each_piece(params.out.count(), ceil_div(params.width, Body::kCount), stream, body);
  };
  // Memory's latency needs two vectors in flight for each thread, and a gate already loads two.
  constexpr int kVectors = kGate == Gate::kNone ? 2 : 1;
  const bool whole = params.width % (kVectors * kPerVector<T>) == 0 &&
                     params.x.aligned_to(kVectorBytes) && params.out.aligned_to(kVectorBytes);
  if (!whole) return run(Activate<T, kGate, false, kVectors>{params});
  const bool leaves_gpu_idle =
      params.out.count() * params.width <
      int64_t{multiprocessor_count()} * kElementwiseThreads * kPerVector<T>;
  leaves_gpu_idle ? run(Activate<T, kGate, true, 1>{params})
                  : run(Activate<T, kGate, true, kVectors>{params});
}

void launch(const ActivateParams& params, cudaStream_t stream) {
  visit_float(params.x.dtype(), [&]<class T>() {
    switch (params.options.gate) {
      case Gate::kNone:
        return launch_as<T, Gate::kNone>(params, stream);
      case Gate::kHalves:
        return launch_as<T, Gate::kHalves>(params, stream);
      case Gate::kInterleaved:
        return launch_as<T, Gate::kInterleaved>(params, stream);
    }
  });
}

}  // namespace

TILEWRIGHT_CUDA_ENTRY(activate, ActivateParams, launch)

}  // namespace tilewright::cuda
