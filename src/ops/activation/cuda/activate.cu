#include "cuda/elementwise.cuh"
#include "ops/activation/cuda/activate_chunk.cuh"
#include "ops/activation/params.h"

namespace tilewright::cuda {
namespace {

/// Two vectors are in flight for each thread either way, which memory's latency needs.
template <class T, bool kGated>
struct Activate {
  static constexpr int kCount = (kGated ? 1 : 2) * kPerVector<T>;
  ActivateParams params;

  TILEWRIGHT_DEVICE void operator()(int64_t row, int64_t piece) const {
    const int64_t column = piece * kCount;
    const T* const x = params.x.row<T>(row);
    const auto results = activate_chunk<kCount, T>(
        column, params.width, params.options,
        [&](int64_t index, int64_t count) { return load_chunk<kCount>(x + index, count); });
    store_chunk(params.out.row<T>(row) + column, encode<T>(results), params.width - column);
  }
};

void launch(const ActivateParams& params, cudaStream_t stream) {
  visit_float(params.x.dtype(), [&]<class T>() {
    const auto run = [&]<class Body>(const Body& body) {
      for_each_piece(params.out.count(), ceil_div(params.width, Body::kCount), stream, body);
    };
    const bool gated = params.options.gate != Gate::kNone;
    gated ? run(Activate<T, true>{params}) : run(Activate<T, false>{params});
  });
}

}  // namespace

TILEWRIGHT_CUDA_ENTRY(activate, ActivateParams, launch)

}  // namespace tilewright::cuda
