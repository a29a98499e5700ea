#include "ops/quantized_linear/cuda/product/byte_engines.cuh"
#include "ops/quantized_linear/cuda/product/kernel.cuh"

namespace tilewright::cuda {

ProductKernels exact_kernels() { return kernels_of<ExactEngine, 16, 64, 256>(); }

ProductKernels promoting_kernels(DType operand) {
  return operand == DType::kInt8 ? kernels_of<PromotingEngine<std::int8_t>, 16, 64, 128>()
                                 : kernels_of<PromotingEngine<Float8E4M3>, 16, 128>();
}

ProductKernels masking_kernels(DType operand) {
  return operand == DType::kInt8 ? kernels_of<MaskingEngine<std::int8_t>, 64>()
                                 : kernels_of<MaskingEngine<Float8E4M3>, 64>();
}

}  // namespace tilewright::cuda
