// What kernels see of a checked tensor: plain structs that also pass by value to a GPU.
#pragma once

#include "core/common.h"
#include "tilewright/tensor.h"

namespace tilewright {

/// The leading dimensions of a tensor, walked as one sequence of rows.
class Rows {
 public:
  Rows() = default;

  /// All dimensions but the last.
  explicit Rows(const Tensor& tensor) : Rows(tensor, tensor.rank - 1) {}

  /// The first `leading` dimensions. An absent tensor gives no rows.
  Rows(const Tensor& tensor, int leading)
      : data_(static_cast<std::byte*>(tensor.data)), dtype_(tensor.dtype), count_(tensor ? 1 : 0) {
    // Merging dimensions leaves one for nearly every tensor, so `row` need not divide.
    for (int dim = leading - 1; dim >= 0; --dim) {
      const int64_t size = tensor.shape[dim];
      const int64_t stride = tensor.strides[dim] * size_of(dtype_);
      count_ *= size;
      if (size == 1) continue;
      if (sizes_[last_] == 1) {
        strides_[last_] = stride;
      } else if (stride != sizes_[last_] * strides_[last_]) {
        sizes_[++last_] = 1;
        strides_[last_] = stride;
      }
      sizes_[last_] *= size;
    }
  }

  TILEWRIGHT_INLINE explicit operator bool() const { return count_ > 0; }
  [[nodiscard]] TILEWRIGHT_INLINE int64_t count() const { return count_; }
  [[nodiscard]] TILEWRIGHT_INLINE DType dtype() const { return dtype_; }

  template <class T = std::byte>
  [[nodiscard]] TILEWRIGHT_INLINE T* row(int64_t index) const {
    std::byte* address = data_;
#ifdef __CUDA_ARCH__
#pragma unroll 1  // This rarely runs, and each copy of a 64-bit division is long.
#endif
    for (int dim = 0; dim < last_; ++dim) {
      address += index % sizes_[dim] * strides_[dim];
      index /= sizes_[dim];
    }
    return reinterpret_cast<T*>(address + index * strides_[last_]);
  }

  /// The address of one element of a row.
  [[nodiscard]] std::byte* at(int64_t index, int64_t column) const {
    return row(index) + column * size_of(dtype_);
  }

  /// Whether every row starts at a multiple of `bytes`.
  [[nodiscard]] bool aligned_to(int64_t bytes) const {
    bool aligned = reinterpret_cast<std::uintptr_t>(data_) % bytes == 0;
    for (int dim = 0; dim <= last_; ++dim) aligned = aligned && strides_[dim] % bytes == 0;
    return aligned;
  }

 private:
  std::byte* data_ = nullptr;
  DType dtype_ = DType::kOther;
  int last_ = 0;
  int64_t count_ = 0;
  int64_t sizes_[Tensor::kMaxRank] = {1};   // Innermost first.
  int64_t strides_[Tensor::kMaxRank] = {};  // In bytes.
};

/// Every element of an int64, int32 or bool tensor, in row-major order.
class Integers {
 public:
  Integers() = default;
  explicit Integers(const Tensor& tensor) : elements_(tensor, tensor.rank) {}

  TILEWRIGHT_INLINE explicit operator bool() const { return count() > 0; }
  [[nodiscard]] TILEWRIGHT_INLINE int64_t count() const { return elements_.count(); }

  TILEWRIGHT_INLINE int64_t operator[](int64_t index) const {
    if (elements_.dtype() == DType::kInt64) return *elements_.row<int64_t>(index);
    if (elements_.dtype() == DType::kInt32) return *elements_.row<std::int32_t>(index);
    return *elements_.row<std::uint8_t>(index);
  }

  TILEWRIGHT_INLINE void set(int64_t index, int64_t value) const {
    if (elements_.dtype() == DType::kInt64) {
      *elements_.row<int64_t>(index) = value;
    } else {
      *elements_.row<std::int32_t>(index) = static_cast<std::int32_t>(value);
    }
  }

 private:
  Rows elements_;
};

/// An int64 or int32 matrix.
class IntegerTable {
 public:
  IntegerTable() = default;
  explicit IntegerTable(const Tensor& tensor)
      : data_(tensor.data),
        wide_(tensor.dtype == DType::kInt64),
        columns_(tensor.shape[1]),
        row_stride_(tensor.strides[0]),
        column_stride_(tensor.strides[1]) {}

  [[nodiscard]] TILEWRIGHT_INLINE int64_t columns() const { return columns_; }

  TILEWRIGHT_INLINE int64_t operator()(int64_t row, int64_t column) const {
    const int64_t offset = row * row_stride_ + column * column_stride_;
    return wide_ ? static_cast<const int64_t*>(data_)[offset]
                 : static_cast<const std::int32_t*>(data_)[offset];
  }

 private:
  const void* data_ = nullptr;
  bool wide_ = false;
  int64_t columns_ = 0;
  int64_t row_stride_ = 0;
  int64_t column_stride_ = 0;
};

}  // namespace tilewright
