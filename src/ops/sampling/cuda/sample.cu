#include <bit>

#include "cuda/guard.cuh"
#include "ops/sampling/cuda/filtered_row.cuh"
#include "ops/sampling/random.h"

namespace tilewright::cuda {
namespace {

constexpr int64_t kLogitsPerBlock = 8192;  // With fewer, exchanges cost more than they save.

template <class Params>
struct Filtering {
  Params params;
  Guard temperature{"sampling: `temperature` must be finite and 0 or more"};
  Guard share{"sampling: `min_p` and `top_p` must be 0 to 1"};

  /// A wrong filter gives way to one that keeps the best token.
  [[nodiscard]] TILEWRIGHT_DEVICE Filter filter_of(int64_t request) const {
    const Filter filter = params.logits.filter_of(request);
    const bool valid = temperature.holds(is_temperature(filter.temperature), filter.temperature) &&
                       share.holds(is_share(filter.min_p), filter.min_p) &&
                       share.holds(is_share(filter.top_p), filter.top_p);
    return valid ? filter : Filter{.temperature = 0};
  }
};

template <class T, bool kFits, class Params>
__global__ void __launch_bounds__(kFilterThreads, 1)
    filter_rows(const __grid_constant__ Filtering<Params> work) {
  __shared__ FilterShared shared;
  const Params& params = work.params;
  const FilteredLogits& logits = params.logits;
  const int64_t request = blockIdx.x / cluster_blocks();
  shared.selector.clear();
  await_inputs();

  const FilteredRow<T, kFits> row(logits.rows.row<T>(request), static_cast<int>(logits.vocabulary),
                                  work.filter_of(request), shared);
  if constexpr (std::is_same_v<Params, SampleParams>) {
    row.draw(uniform_at(params.seeds[request], params.steps[request]),
             [&](int token) { params.tokens.set(request, token); });
  } else {
    row.write(params.out.template row<T>(request));
  }
  sync_cluster();  // Other blocks may still be reading this one's memory.
}

template <class Params>
void launch(const Params& params, cudaStream_t stream) {
  const FilteredLogits& logits = params.logits;
  const int64_t requests = logits.rows.count();
  const int64_t useful =
      std::min(multiprocessor_count() / requests, logits.vocabulary / kLogitsPerBlock);
  const auto blocks = std::bit_floor<unsigned>(std::clamp<int64_t>(useful, 1, kMaxClusterBlocks));
  const Grid grid{.blocks = requests * blocks, .threads = kFilterThreads, .cluster_size = blocks};
  visit_float(logits.rows.dtype(), [&]<class T>() {
    const bool fits = logits.vocabulary <= blocks * kFilterThreads / kWarp * kLogitsThatFit;
    launch_kernel(fits ? filter_rows<T, true, Params> : filter_rows<T, false, Params>, grid, stream,
                  Filtering<Params>{params});
  });
}

}  // namespace

TILEWRIGHT_CUDA_ENTRY(filter_logits, FilterLogitsParams, launch)
TILEWRIGHT_CUDA_ENTRY(sample, SampleParams, launch)

}  // namespace tilewright::cuda
