// What kernels see of a checked tensor: plain structs that also pass by value to a GPU.
#pragma once

#include <limits>
#include <optional>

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
    stride_ = strides_[last_];
  }

  static Rows elements_of(const Tensor& tensor) { return {tensor, tensor.rank}; }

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
    return reinterpret_cast<T*>(address + index * stride_);
  }

  /// The address of one element of a row.
  [[nodiscard]] TILEWRIGHT_INLINE std::byte* at(int64_t index, int64_t column) const {
    return row(index) + column * size_of(dtype_);
  }

  /// The same rows, `bytes` further on.
  [[nodiscard]] TILEWRIGHT_INLINE Rows moved(int64_t bytes) const {
    Rows rows = *this;
    rows.data_ += bytes;
    return rows;
  }

  /// The bytes from each row to the next, if that is one number.
  [[nodiscard]] std::optional<int64_t> even_stride() const {
    return last_ == 0 ? std::optional(stride_) : std::nullopt;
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
  int64_t stride_ = 0;  // The outermost, here so that a GPU finds it in the same cache line.
  int64_t sizes_[Tensor::kMaxRank] = {1};   // Innermost first.
  int64_t strides_[Tensor::kMaxRank] = {};  // In bytes.
};

/// The elements of a vector: `Rows` for the common case, in a quarter of the bytes.
class List {
 public:
  List() = default;
  TILEWRIGHT_INLINE List(std::byte* data, DType dtype, int64_t count, int64_t stride)
      : data_(data), stride_(stride), count_(count), dtype_(dtype) {}

  /// `tensor` is absent, has one dimension, or has one element.
  static List elements_of(const Tensor& tensor) {
    return {static_cast<std::byte*>(tensor.data), tensor.dtype, tensor.numel(),
            tensor.strides[0] * size_of(tensor.dtype)};
  }

  [[nodiscard]] TILEWRIGHT_INLINE int64_t count() const { return count_; }
  [[nodiscard]] TILEWRIGHT_INLINE DType dtype() const { return dtype_; }

  template <class T = std::byte>
  [[nodiscard]] TILEWRIGHT_INLINE T* row(int64_t index) const {
    return reinterpret_cast<T*>(data_ + index * stride_);
  }

  /// The elements of `range`, `offset` bytes further on.
  [[nodiscard]] TILEWRIGHT_INLINE List part(Range range, int64_t offset) const {
    return {row(range.begin) + offset, dtype_, range.size(), stride_};
  }
  [[nodiscard]] TILEWRIGHT_INLINE List moved(int64_t bytes) const {
    return part({0, count_}, bytes);
  }

 private:
  std::byte* data_ = nullptr;
  int64_t stride_ = 0;  // In bytes.
  int64_t count_ = 0;
  DType dtype_ = DType::kOther;
};

/// Every element of an int64, int32 or bool tensor, in row-major order.
template <class Elements>
class IntegerView {
 public:
  IntegerView() = default;
  TILEWRIGHT_INLINE explicit IntegerView(const Elements& elements) : elements_(elements) {}
  explicit IntegerView(const Tensor& tensor) : elements_(Elements::elements_of(tensor)) {}

  TILEWRIGHT_INLINE explicit operator bool() const { return count() > 0; }
  [[nodiscard]] TILEWRIGHT_INLINE int64_t count() const { return elements_.count(); }

  TILEWRIGHT_INLINE int64_t operator[](int64_t index) const {
    const std::byte* element = elements_.row(index);
    if (elements_.dtype() == DType::kInt64) return *reinterpret_cast<const int64_t*>(element);
    if (elements_.dtype() == DType::kInt32) return *reinterpret_cast<const std::int32_t*>(element);
    return static_cast<int64_t>(*element);
  }

  /// An int64 or int32 element, or the largest int if it does not fit in one. It has no branch, so
  /// a GPU can have several in flight.
  [[nodiscard]] TILEWRIGHT_INLINE int narrowed(unsigned index) const {
    const auto* words = reinterpret_cast<const std::int32_t*>(elements_.row(index));
    const bool wide = elements_.dtype() == DType::kInt64;
    const int low = words[0];
    const int high = words[wide ? 1 : 0];
    return wide && high != low >> 31 ? std::numeric_limits<int>::max() : low;
  }

  [[nodiscard]] TILEWRIGHT_INLINE IntegerView moved(int64_t bytes) const {
    return IntegerView(elements_.moved(bytes));
  }

  TILEWRIGHT_INLINE void set(int64_t index, int64_t value) const {
    std::byte* element = elements_.row(index);
    if (elements_.dtype() == DType::kInt64) {
      *reinterpret_cast<int64_t*>(element) = value;
    } else {
      *reinterpret_cast<std::int32_t*>(element) = static_cast<std::int32_t>(value);
    }
  }

 private:
  Elements elements_;
};

using Integers = IntegerView<List>;
using IntegerGrid = IntegerView<Rows>;  ///< Of any rank.

/// An int64 or int32 matrix. A vector is its only row.
class IntegerTable {
 public:
  IntegerTable() = default;
  explicit IntegerTable(const Tensor& tensor) {
    if (!tensor) return;
    const int64_t size = size_of(tensor.dtype);
    first_row_ = {static_cast<std::byte*>(tensor.data), tensor.dtype, tensor.size(-1),
                  tensor.stride(-1) * size};
    row_stride_ = tensor.strides[0] * size;
  }

  [[nodiscard]] TILEWRIGHT_INLINE int64_t columns() const { return first_row_.count(); }

  [[nodiscard]] TILEWRIGHT_INLINE Integers row(int64_t index, Range columns) const {
    return Integers(first_row_.part(columns, index * row_stride_));
  }
  [[nodiscard]] TILEWRIGHT_INLINE Integers row(int64_t index) const {
    return row(index, {0, columns()});
  }
  TILEWRIGHT_INLINE int64_t operator()(int64_t index, int64_t column) const {
    return row(index)[column];
  }

 private:
  List first_row_;
  int64_t row_stride_ = 0;  // In bytes.
};

}  // namespace tilewright
