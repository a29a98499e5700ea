#include "ops/quantized_linear/cuda/product/direct_engine.cuh"

namespace tilewright::cuda {

ProductKernels direct_kernels(BFloat16 /*operand*/, int family) {
  return direct_family<BFloat16>(family);
}

}  // namespace tilewright::cuda
