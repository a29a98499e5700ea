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

/// `sizes` and `box` count elements of `type`.
template <std::size_t kRank>
std::optional<CUtensorMap> describe(void* data, CUtensorMapDataType type,
                                    const std::array<std::uint64_t, kRank>& sizes,
                                    const std::array<std::uint64_t, kRank - 1>& strides,
                                    const std::array<unsigned, kRank>& box, bool is_swizzled) {
  static const auto encode_map = find_encoder();
  const std::array<unsigned, 4> steps = {1, 1, 1, 1};
  CUtensorMap map;
  const CUresult result =
      encode_map(&map, type, kRank, data, sizes.data(), strides.data(), box.data(), steps.data(),
                 CU_TENSOR_MAP_INTERLEAVE_NONE,
                 is_swizzled ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE,
                 CU_TENSOR_MAP_L2_PROMOTION_NONE, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return result == CUDA_SUCCESS ? std::optional(map) : std::nullopt;
}

}  // namespace

std::optional<CUtensorMap> describe_array(void* data, const std::array<std::uint64_t, 4>& sizes,
                                          const std::array<std::uint64_t, 3>& strides,
                                          int box_rows) {
  return describe<4>(data, CU_TENSOR_MAP_DATA_TYPE_UINT8, sizes, strides,
                     {kSlabBytes, static_cast<unsigned>(box_rows), 1, 1}, true);
}

std::optional<CUtensorMap> describe_matrices(const ByteMatrices& matrices, const Box& box) {
  constexpr std::array kTypes = {CU_TENSOR_MAP_DATA_TYPE_UINT8, CU_TENSOR_MAP_DATA_TYPE_UINT16,
                                 CU_TENSOR_MAP_DATA_TYPE_UINT32, CU_TENSOR_MAP_DATA_TYPE_UINT64};
  auto [data, rows, width, stride, count, step] = matrices;
  const unsigned shift = box.element_shift();
  if (rows == 1) stride = round_up(width, kVectorBytes);
  if (count == 1) step = stride;
  if (shift >= kTypes.size() || width % (1 << shift) != 0 || stride < width || step < width) {
    return std::nullopt;
  }
  const auto wide = [](int64_t value) { return static_cast<std::uint64_t>(value); };
  return describe<3>(
      data, kTypes.at(shift), {wide(width >> shift), wide(rows), wide(count)},
      {wide(stride), wide(step)},
      {static_cast<unsigned>(box.bytes >> shift), static_cast<unsigned>(box.rows), 1},
      box.is_swizzled);
}

}  // namespace tilewright::cuda
