// The shape and dtype that each format's codes have.
#include <algorithm>

#include "formats/weights/codes.h"
#include "ops/quantized_linear/names.h"
#include "ops/quantized_linear/weight_checks.h"

namespace tilewright {
namespace {

using enum WeightCode;
using enum WeightFormat;

constexpr int64_t kMaxSize = int64_t{1} << 24;  // Kernels count channels and inputs in ints.

bool holds_code(WeightFormat format, WeightCode code) {
  if (code == kFloat) return format <= kColumns;
  if (code == kInt4) return format == kRows || format == kColumns;
  const bool whole = code == kUInt4 || code == kUInt8;
  switch (format) {
    case kRows:
      return code != kUInt2 && code != kUInt3;
    case kPacked:
      return whole || code == kInt8 || code == kE4M3 || code == kE2M1;
    case kColumns:
      return code == kInt8;
    case kGptq:
      return is_unsigned(code) || code == kE4M3;
    case kMarlin:
      return whole || code == kE4M3;
    case kAwq:
    case kMarlinSparse:
      return whole;
    case kWna16:
    case kQqq:
      return code == kUInt4;
    case kAqlm:
      return true;
  }
  return false;
}

/// What a format's channels and inputs come in multiples of.
WeightShape granule_of(WeightFormat format, WeightCode code) {
  switch (format) {
    case kColumns:
      return {code == kInt4 ? 8 : 1, 1};
    case kAwq:
      return {32 / bits_of(code), 1};
    case kWna16:
      return {16, 1};
    case kMarlin:
    case kQqq:
      return {kMarlinChannels, kMarlinInputs};
    case kMarlinSparse:
      return {kMarlinChannels, 2 * kMarlinInputs};
    case kAqlm:
      return {1, kAqlmInputs};
    default:
      return {1, is_ggml(code)
                     ? visit_code(code, []<WeightCode kCode>() { return Block<kCode>::kInputs; })
                     : 1};
  }
}

const Argument& require_bytes_or_words(const Argument& argument) {
  return argument.dtype({DType::kUInt8, DType::kInt8, DType::kFloat8E4M3, DType::kInt32});
}

void check_code_rows(const Checks& checks, const Argument& argument, const char* name,
                     const Tensor& codes, WeightCode code, WeightShape shape) {
  if (code == kFloat) {
    argument.shape({shape.channels, shape.depth});
    return;
  }
  if (code == kUInt4 && codes.dtype == DType::kFloat32) {
    argument.shape({shape.channels, ceil_div(shape.depth, 2)});
    return;
  }
  if (!is_ggml(code)) {
    require_bytes_or_words(argument).shape(
        {shape.channels, ceil_div(shape.depth * bits_of(code), 8 * size_of(codes.dtype))});
    return;
  }
  const int64_t bytes = visit_code(code, [&]<WeightCode kCode>() {
    return shape.depth / Block<kCode>::kInputs * Block<kCode>::kBytes;
  });
  argument.dtype(DType::kUInt8).shape({shape.channels, bytes});
  checks.require(Rows(codes).aligned_to(2), name, "have rows at even addresses", "an odd one");
}

}  // namespace

ByteRows byte_rows_of(const Tensor& tensor) {
  const int64_t size = size_of(tensor.dtype);
  return {.data = static_cast<std::byte*>(tensor.data),
          .stride = tensor.stride(0) * size,
          .width = tensor.size(0) == 0 ? 0 : tensor.numel() / tensor.size(0) * size};
}

WeightShape capacity_of(const Tensor& codes, WeightFormat format, WeightCode code) {
  const int64_t rows = codes.size(0);
  const int64_t bytes_each = codes.dtype == DType::kFloat32 ? 1 : size_of(codes.dtype);
  const int64_t fields =
      code == kFloat ? codes.size(1) : codes.size(1) * bytes_each * 8 / bits_of(code);
  switch (format) {
    case kColumns:
    case kAwq:
      return {fields, rows};
    case kGptq:
      return {codes.size(1), rows * 32 / bits_of(code)};
    case kWna16:
      return {rows * 16, fields / 16};
    case kMarlin:
      return {fields / kMarlinInputs, rows * kMarlinInputs};
    default:
      return {rows, fields};
  }
}

ByteRows check_codes(const Checks& checks, const Argument& argument, const char* name,
                     const Tensor& codes, WeightFormat format, WeightCode code, WeightShape shape) {
  if (!holds_code(format, code)) {
    checks.fail("code", text("be one that ", name_of(format), " holds"), text(name_of(code)));
  }
  const auto [n, k] = shape;
  const WeightShape granule = granule_of(format, code);
  if (n % granule.channels != 0 || k % granule.depth != 0 || std::max(n, k) > kMaxSize) {
    checks.fail(name,
                text("hold multiples of ", granule.channels, " channels and ", granule.depth,
                     " inputs, up to ", kMaxSize),
                text(n, " and ", k));
  }
  if (code == kFloat) {
    argument.floating();
    if (codes.device.kind == DeviceKind::kCuda) argument.dtype({DType::kBFloat16, DType::kFloat16});
  }
  const int64_t bits = bits_of(code);
  const auto words = [&](int64_t rows, int64_t fields_each) {
    argument.dtype(DType::kInt32).shape({rows, fields_each * bits / 32});
  };
  switch (format) {
    case kRows:
    case kPacked:
      // Only a CPU reads floats that each hold a byte, and only in rows.
      if (code != kFloat && (format == kPacked || codes.device.kind != DeviceKind::kCpu)) {
        require_bytes_or_words(argument);
      }
      check_code_rows(checks, argument, name, codes, code, shape);
      break;
    case kColumns:
      if (code == kInt8) argument.dtype({DType::kInt8, DType::kUInt8});
      if (code == kInt4) {
        words(k, n);
      } else {
        argument.shape({k, n});
      }
      break;
    case kGptq:
      argument.dtype(DType::kInt32).shape({ceil_div(k * bits, 32), n});
      break;
    case kAwq:
      words(k, n);
      break;
    case kWna16:
      words(n / 16, 16 * k);
      break;
    case kMarlin:
    case kMarlinSparse:
    case kQqq:
      words(k / granule.depth, kMarlinInputs * n);
      break;
    case kAqlm:
      argument.dtype({DType::kInt16, DType::kInt8})
          .shape({n, k / kAqlmInputs, 2 / size_of(codes.dtype)});
      break;
  }
  argument.dense(format == kPacked || format == kAqlm ? 2 : 1);
  return byte_rows_of(codes);
}

}  // namespace tilewright
