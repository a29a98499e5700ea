// Reads tvm-ffi's untyped values as the library's types. Only its stable C interface is used.
#pragma once

#include <tvm/ffi/c_api.h>

#include <concepts>
#include <optional>
#include <span>
#include <string_view>

#include "tilewright/tilewright.h"

namespace tilewright::bindings {

/// Python's spelling of each value of an enum, in order.
std::span<const std::string_view> spellings(Activation /*tag*/);
std::span<const std::string_view> spellings(Gate /*tag*/);
std::span<const std::string_view> spellings(Layout /*tag*/);
std::span<const std::string_view> spellings(Formula /*tag*/);
std::span<const std::string_view> spellings(Scoring /*tag*/);
std::span<const std::string_view> spellings(WeightFormat /*tag*/);
std::span<const std::string_view> spellings(WeightCode /*tag*/);
std::span<const std::string_view> spellings(InputCode /*tag*/);
std::span<const std::string_view> spellings(Isa /*tag*/);

/// One value of a call. It converts to whichever type the parameter or option has, or throws a
/// `TypeError` that Python then words from the op's signature.
class Value {
 public:
  explicit Value(const TVMFFIAny& any) : any_(any) {}

  template <class T>
    requires std::same_as<T, Tensor> || std::is_arithmetic_v<T> || std::is_enum_v<T> ||
             std::same_as<T, std::optional<float>>
  operator T() const {  // NOLINT(google-explicit-constructor): converting is its whole job.
    if constexpr (std::same_as<T, Tensor>) {
      return tensor();
    } else if constexpr (std::is_enum_v<T>) {
      return static_cast<T>(choice(spellings(T{})));
    } else if constexpr (std::is_integral_v<T>) {
      return static_cast<T>(integer());
    } else if constexpr (std::is_floating_point_v<T>) {
      return real();
    } else {
      return any_.type_index == kTVMFFINone ? T{} : T{real()};
    }
  }

  // Keeps `std::optional<float>` from constructing itself through a float, which would refuse None.
  explicit operator float() const = delete;

  [[nodiscard]] TensorList tensors() const;

 private:
  [[nodiscard]] Tensor tensor() const;
  [[nodiscard]] std::int64_t integer() const;
  [[nodiscard]] float real() const;
  [[nodiscard]] int choice(std::span<const std::string_view> choices) const;

  const TVMFFIAny& any_;
};

/// Hands the exception in flight to Python as the matching built-in. Returns tvm-ffi's failure
/// code.
int raise_current_exception() noexcept;

void set_result(TVMFFIAny* result, int value);
void set_result(TVMFFIAny* result, std::string_view value);
inline void set_result(TVMFFIAny* result, Isa value) { set_result(result, name_of(value)); }

}  // namespace tilewright::bindings
