#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <numeric>

#include "tilewright/error.h"

namespace tilewright {

enum class DType : std::uint8_t {
  kFloat32,
  kBFloat16,
  kFloat16,
  kFloat8E4M3,
  kFloat8E5M2,
  kInt64,
  kInt32,
  kInt16,
  kInt8,
  kUInt8,
  kBool,
  kOther,  ///< Any type that no op takes.
};

/// Bytes in one element.
constexpr std::int64_t size_of(DType dtype) {
  switch (dtype) {
    case DType::kInt64:
      return 8;
    case DType::kFloat32:
    case DType::kInt32:
      return 4;
    case DType::kBFloat16:
    case DType::kFloat16:
    case DType::kInt16:
      return 2;
    default:
      return 1;
  }
}

enum class DeviceKind : std::uint8_t { kCpu, kCuda };

struct Device {
  DeviceKind kind = DeviceKind::kCpu;
  int index = 0;
  /// A `cudaStream_t`. An op runs on the stream of its first tensor.
  void* stream = nullptr;
};

/// How the elements of a weight matrix or of a cache page are ordered.
enum class Layout : std::uint8_t {
  kRows,    ///< As the shape and strides say.
  kPacked,  ///< As `pack_weight` or `write_kv_cache` left them. For memory only, not for files.
};

/// A view of memory that the caller owns. A default-constructed tensor is an absent argument.
struct Tensor {
  static constexpr int kMaxRank = 8;

  void* data = nullptr;
  DType dtype = DType::kOther;
  Device device;
  int rank = -1;
  std::array<std::int64_t, kMaxRank> shape{};
  std::array<std::int64_t, kMaxRank> strides{};  ///< In elements.

  /// A row-major view of `data`.
  static Tensor contiguous(void* data, DType dtype, std::initializer_list<std::int64_t> shape,
                           Device device = {}) {
    if (shape.size() > kMaxRank) throw ValueError("a tensor has at most 8 dimensions");
    Tensor tensor{.data = data, .dtype = dtype, .device = device, .rank = 0};
    for (const std::int64_t size : shape) tensor.shape[tensor.rank++] = size;
    std::int64_t stride = 1;
    for (int dim = tensor.rank - 1; dim >= 0; --dim) {
      tensor.strides[dim] = stride;
      stride *= tensor.shape[dim];
    }
    return tensor;
  }

  explicit operator bool() const { return rank >= 0; }

  /// A negative `dim` counts from the last dimension.
  [[nodiscard]] std::int64_t size(int dim) const { return shape[dim < 0 ? dim + rank : dim]; }
  [[nodiscard]] std::int64_t stride(int dim) const { return strides[dim < 0 ? dim + rank : dim]; }

  [[nodiscard]] std::int64_t numel() const {
    return rank < 0 ? 0
                    : std::reduce(shape.begin(), shape.begin() + rank, std::int64_t{1},
                                  std::multiplies{});
  }
};

}  // namespace tilewright
