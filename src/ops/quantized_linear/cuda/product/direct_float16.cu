#include "ops/quantized_linear/cuda/product/direct_engine.cuh"

namespace tilewright::cuda {

ProductKernels direct_kernels(Float16 /*operand*/, int family) {
  return direct_family<Float16>(family);
}

}  // namespace tilewright::cuda
