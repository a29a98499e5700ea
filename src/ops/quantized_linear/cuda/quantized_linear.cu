#include "cuda/scratch.cuh"
#include "ops/quantized_linear/cuda/product/product.cuh"

namespace tilewright::cuda {
namespace {

void launch(const QuantizedLinearParams& params, cudaStream_t stream) {
  const int64_t rows = params.x.count();
  std::optional<Scratch> scratch;
  if (const int64_t bytes = copied_row_bytes(params, false); bytes > 0)
    scratch.emplace(stream, rows * bytes);
  multiply({.first = params},
           {.rows = rows,
            .order_rule = "quantized_linear: `order` must stay within the columns of `x`",
            .groups_rule = "quantized_linear: `groups` must be below the number of groups"},
           scratch ? scratch->data() : nullptr, stream);
}

}  // namespace

TILEWRIGHT_CUDA_ENTRY(quantized_linear, QuantizedLinearParams, launch)

}  // namespace tilewright::cuda
