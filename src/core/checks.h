// Argument checks, shared by all back ends. Every message names the op, the argument, what was
// expected and what came.
#pragma once

#include <array>
#include <initializer_list>
#include <span>
#include <sstream>
#include <string>

#include "core/views.h"
#include "tilewright/tensor.h"

namespace tilewright {

/// Matches every size in `Argument::shape`.
inline constexpr int64_t kAnySize = -1;

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream stream;
  (stream << ... << parts);
  return stream.str();
}

/// "[2, 3]"
std::string shape_text(const Tensor& tensor);

class Checks;

/// Requirements on one tensor, for chaining. An absent optional tensor meets them all.
class Argument {
 public:
  Argument(const Checks& checks, const char* name, const Tensor& tensor)
      : checks_(checks), name_(name), tensor_(tensor) {}

  const Argument& dtype(std::initializer_list<DType> allowed) const;
  const Argument& dtype(DType required) const { return dtype({required}); }
  const Argument& floating() const {
    return dtype({DType::kBFloat16, DType::kFloat16, DType::kFloat32});
  }
  const Argument& floating_or_float8() const {
    return dtype({DType::kBFloat16, DType::kFloat16, DType::kFloat32, DType::kFloat8E4M3,
                  DType::kFloat8E5M2});
  }
  const Argument& integer() const { return dtype({DType::kInt64, DType::kInt32}); }

  const Argument& shape(std::span<const int64_t> sizes) const;
  const Argument& shape(std::initializer_list<int64_t> sizes) const {
    return shape(std::span(sizes));
  }
  /// The shape of `other`, but with `width` as the last size.
  const Argument& shape_with_width(const Tensor& other, int64_t width) const;
  /// The dtype and shape of `other`.
  const Argument& like(const Tensor& other) const;
  const Argument& min_rank(int rank) const;

  /// The last `dims` dimensions exist and are contiguous.
  const Argument& dense(int dims = 1) const;

 private:
  template <class Exception>
  [[noreturn, gnu::cold]] void fail(const std::string& expected, const std::string& got) const;

  const Checks& checks_;
  const char* name_;
  const Tensor& tensor_;
};

/// The checks of one call. Declare each tensor, then call `finish` before anything is written.
class Checks {
 public:
  explicit Checks(const char* op) : op_(op) {}

  /// For the first of `count` slices of tensors that `whole` has, with `prefix` before their names.
  /// Messages speak of the whole tensors. Only `whole` is finished.
  Checks(const Checks& whole, const char* prefix, int64_t count)
      : op_(whole.op_), whole_(&whole), prefix_(prefix), slices_(count) {}

  Argument input(const char* name, const Tensor& tensor) { return add(name, tensor, false, true); }
  Argument output(const char* name, const Tensor& tensor) { return add(name, tensor, true, true); }
  Argument optional_input(const char* name, const Tensor& tensor) {
    return add(name, tensor, false, false);
  }
  Argument optional_output(const char* name, const Tensor& tensor) {
    return add(name, tensor, true, false);
  }

  /// Throws "op: `name` must `expected`, got `got`" unless `holds`.
  template <class Got>
  void require(bool holds, const char* name, const char* expected, const Got& got) const {
    if (!holds) [[unlikely]] {
      fail(name, expected, text(got));
    }
  }

  /// Requires every value to be less than `limit`. For host memory only.
  void below(const char* name, const Tensor& tensor, int64_t limit) const;

  /// Requires every value to be from 0 up to, but not including, `limit`. For host memory only.
  void within(const char* name, const Integers& values, int64_t limit) const;

  /// Requires `starts` to cut `count` items into consecutive ranges. For host memory only.
  void ascending(const char* name, const Integers& starts, int64_t count) const;

  [[noreturn, gnu::cold]] void fail(const std::string& name, const std::string& expected,
                                    const std::string& got) const;

  /// An output, and an input that may be the very same view.
  struct InPlace {
    const Tensor& output;
    const Tensor& input;
  };

  /// Refuses mixed devices, and any output that overlaps itself or another argument. Returns
  /// the device to run on.
  [[nodiscard]] Device finish(std::initializer_list<InPlace> allowed = {}) const;

 private:
  friend class Argument;

  struct Entry {
    const char* name;
    const Tensor* tensor;
    bool written;
  };

  [[nodiscard]] std::string message(const std::string& name, const std::string& expected,
                                    const std::string& got) const;
  Argument add(const char* name, const Tensor& tensor, bool written, bool required);
  void check_apart(const Entry& output, const Entry& other,
                   std::initializer_list<InPlace> allowed) const;

  const char* op_;
  const Checks* whole_ = nullptr;
  const char* prefix_ = "";
  int64_t slices_ = 0;
  std::array<Entry, 24> entries_{};
  int count_ = 0;
};

}  // namespace tilewright
