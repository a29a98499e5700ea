#include "bindings/arguments.h"

#include <tvm/ffi/extra/c_env_api.h>

#include <algorithm>
#include <array>
#include <new>

#include "ops/quantized_linear/names.h"

namespace tilewright::bindings {
namespace {

using namespace std::string_view_literals;

[[noreturn]] void mismatch() { throw TypeError("an argument has the wrong type"); }

DType dtype_of(DLDataType type) {
  struct Known {
    std::uint8_t code;
    std::uint8_t bits;
    DType dtype;
  };
  constexpr std::array<Known, 11> kKnown = {{{kDLBfloat, 16, DType::kBFloat16},
                                             {kDLFloat, 32, DType::kFloat32},
                                             {kDLFloat, 16, DType::kFloat16},
                                             {kDLInt, 64, DType::kInt64},
                                             {kDLInt, 32, DType::kInt32},
                                             {kDLFloat8_e4m3fn, 8, DType::kFloat8E4M3},
                                             {kDLFloat8_e5m2, 8, DType::kFloat8E5M2},
                                             {kDLUInt, 8, DType::kUInt8},
                                             {kDLInt, 8, DType::kInt8},
                                             {kDLInt, 16, DType::kInt16},
                                             {kDLBool, 8, DType::kBool}}};
  for (const Known& known : kKnown) {
    if (known.code == type.code && known.bits == type.bits && type.lanes == 1) return known.dtype;
  }
  return DType::kOther;
}

Device device_of(DLDevice device) {
  if (device.device_type == kDLCPU || device.device_type == kDLCUDAHost) return {};
  if (device.device_type != kDLCUDA) mismatch();
  return {.kind = DeviceKind::kCuda,
          .index = device.device_id,
          .stream = TVMFFIEnvGetStream(kDLCUDA, device.device_id)};
}

}  // namespace

std::span<const std::string_view> spellings(Activation /*tag*/) {
  static constexpr std::array kNames = {"identity"sv,  "silu"sv,       "gelu"sv,
                                        "gelu_tanh"sv, "gelu_quick"sv, "swiglu_oai"sv};
  return kNames;
}

std::span<const std::string_view> spellings(Gate /*tag*/) {
  static constexpr std::array kNames = {"none"sv, "halves"sv, "interleaved"sv};
  return kNames;
}

std::span<const std::string_view> spellings(Layout /*tag*/) {
  static constexpr std::array kNames = {"rows"sv, "packed"sv};
  return kNames;
}

std::span<const std::string_view> spellings(Scoring /*tag*/) {
  static constexpr std::array kNames = {"softmax"sv, "sigmoid"sv};
  return kNames;
}

std::span<const std::string_view> spellings(Formula /*tag*/) {
  static constexpr std::array kNames = {"reciprocal"sv, "divide"sv, "ratio"sv};
  return kNames;
}

std::span<const std::string_view> spellings(WeightFormat /*tag*/) { return kWeightFormatNames; }

std::span<const std::string_view> spellings(WeightCode /*tag*/) { return kWeightCodeNames; }

std::span<const std::string_view> spellings(InputCode /*tag*/) {
  static constexpr std::array kNames = {"none"sv, "int8"sv, "e4m3"sv};
  return kNames;
}

std::span<const std::string_view> spellings(Isa /*tag*/) {
  static const std::array names = {name_of(Isa::kAmxEmulated), name_of(Isa::kAvx2),
                                   name_of(Isa::kAvx512), name_of(Isa::kAvx512Bf16),
                                   name_of(Isa::kAmx)};
  return names;
}

Tensor Value::tensor() const {
  if (any_.type_index == kTVMFFINone) return {};
  if (any_.type_index != kTVMFFITensor && any_.type_index != kTVMFFIDLTensorPtr) mismatch();
  const DLTensor& source = any_.type_index == kTVMFFITensor
                               ? *TVMFFITensorGetDLTensorPtr(any_.v_obj)
                               : *static_cast<DLTensor*>(any_.v_ptr);
  if (source.ndim > Tensor::kMaxRank) mismatch();
  Tensor tensor{.data = static_cast<std::byte*>(source.data) + source.byte_offset,
                .dtype = dtype_of(source.dtype),
                .device = device_of(source.device),
                .rank = source.ndim};
  std::int64_t dense_stride = 1;
  for (int dim = source.ndim - 1; dim >= 0; --dim) {
    tensor.shape[dim] = source.shape[dim];
    tensor.strides[dim] = source.strides != nullptr ? source.strides[dim] : dense_stride;
    dense_stride *= source.shape[dim];
  }
  return tensor;
}

TensorList Value::tensors() const {
  if (any_.type_index != kTVMFFIArray) mismatch();
  // An object's cell follows its header.
  const auto& array = *reinterpret_cast<const TVMFFISeqCell*>(any_.v_obj + 1);
  TensorList list;
  list.reserve(array.size);
  for (const TVMFFIAny& each : std::span(static_cast<const TVMFFIAny*>(array.data), array.size)) {
    list.push_back(Value(each).tensor());
  }
  return list;
}

std::int64_t Value::integer() const {
  if (any_.type_index != kTVMFFIInt && any_.type_index != kTVMFFIBool) mismatch();
  return any_.v_int64;
}

float Value::real() const {
  return any_.type_index == kTVMFFIFloat ? static_cast<float>(any_.v_float64)
                                         : static_cast<float>(integer());
}

int Value::choice(std::span<const std::string_view> choices) const {
  std::string_view text;
  if (any_.type_index == kTVMFFIRawStr) {
    text = any_.v_c_str;
  } else if (any_.type_index == kTVMFFISmallStr) {
    text = {any_.v_bytes, any_.small_str_len};
  } else if (any_.type_index == kTVMFFIStr) {
    const TVMFFIByteArray* bytes = TVMFFIBytesGetByteArrayPtr(any_.v_obj);
    text = {bytes->data, bytes->size};
  }
  const auto found = std::ranges::find(choices, text);
  if (found == choices.end()) mismatch();
  return static_cast<int>(found - choices.begin());
}

int raise_current_exception() noexcept {
  try {
    throw;
  } catch (const ValueError& error) {
    TVMFFIErrorSetRaisedFromCStr("ValueError", error.what());
  } catch (const TypeError& error) {
    TVMFFIErrorSetRaisedFromCStr("TypeError", error.what());
  } catch (const std::bad_alloc&) {
    TVMFFIErrorSetRaisedFromCStr("MemoryError", "not enough memory for the op's scratch space");
  } catch (const std::exception& error) {
    TVMFFIErrorSetRaisedFromCStr("RuntimeError", error.what());
  }
  return -1;
}

void set_result(TVMFFIAny* result, int value) {
  result->type_index = kTVMFFIInt;
  result->v_int64 = value;
}

void set_result(TVMFFIAny* result, std::string_view value) {
  const TVMFFIByteArray bytes{value.data(), value.size()};
  TVMFFIStringFromByteArray(&bytes, result);
}

}  // namespace tilewright::bindings
