#include "cuda/tma.cuh"

namespace tilewright::cuda {
namespace {

// From the runtime, so that the library links without a driver.
auto find_encoder() {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                         cudaEnableDefault));
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

}  // namespace

std::optional<CUtensorMap> describe_array(void* data, const std::array<std::uint64_t, 4>& sizes,
                                          const std::array<std::uint64_t, 3>& strides,
                                          int box_rows) {
  static const auto encode_map = find_encoder();
  const std::array<unsigned, 4> box = {kSlabBytes, static_cast<unsigned>(box_rows), 1, 1};
  const std::array<unsigned, 4> steps = {1, 1, 1, 1};
  CUtensorMap map;
  const CUresult result = encode_map(
      &map, CU_TENSOR_MAP_DATA_TYPE_UINT8, sizes.size(), data, sizes.data(), strides.data(),
      box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
      CU_TENSOR_MAP_L2_PROMOTION_NONE, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return result == CUDA_SUCCESS ? std::optional(map) : std::nullopt;
}

}  // namespace tilewright::cuda
