// The functions that Python sees. Python passes every parameter in order, a struct as its fields.
#include <numeric>
#include <utility>

#include "bindings/arguments.h"
#include "tilewright/probe.h"

namespace tilewright::bindings {
namespace {

template <class T>
concept Options = std::is_aggregate_v<T> && !std::same_as<T, Tensor>;

template <std::size_t>
using ValueAt = Value;

// How many values a parameter takes: the most that can initialise it.
template <class T, std::size_t... kIndex>
constexpr std::size_t value_count(std::index_sequence<kIndex...> /*so_far*/ = {}) {
  if constexpr (!Options<T>) {
    return 1;
  } else if constexpr (requires { T{std::declval<ValueAt<kIndex>>()..., std::declval<Value>()}; }) {
    return value_count<T>(std::make_index_sequence<sizeof...(kIndex) + 1>{});
  } else {
    return sizeof...(kIndex);
  }
}

template <class T>
T read(const TVMFFIAny* values) {
  if constexpr (Options<T>) {
    return [&]<std::size_t... kIndex>(std::index_sequence<kIndex...>) {
      // NOLINTNEXTLINE(clang-diagnostic-missing-braces): nested options take values in turn.
      return T{Value(values[kIndex])...};
    }(std::make_index_sequence<value_count<T>()>{});
  } else if constexpr (std::same_as<T, TensorList>) {
    return Value(*values).tensors();
  } else if constexpr (std::same_as<T, std::optional<TensorList>>) {
    return values->type_index == kTVMFFINone ? T{} : T{read<TensorList>(values)};
  } else {
    return Value(*values);
  }
}

template <class Result, class... Parameters>
int call(Result (*function)(Parameters...), const TVMFFIAny* values, int count,
         TVMFFIAny* result) noexcept {
  try {
    constexpr auto kStarts = [] {
      std::array<int, sizeof...(Parameters) + 1> starts = {
          0, value_count<std::decay_t<Parameters>>()...};
      std::partial_sum(starts.begin(), starts.end(), starts.begin());
      return starts;
    }();
    if (count != kStarts.back()) {
      throw Error("the Python package and its native library are from different builds");
    }
    [&]<std::size_t... kIndex>(std::index_sequence<kIndex...>) {
      if constexpr (std::is_void_v<Result>) {
        function(read<std::decay_t<Parameters>>(values + kStarts[kIndex])...);
      } else {
        set_result(result, function(read<std::decay_t<Parameters>>(values + kStarts[kIndex])...));
      }
    }(std::index_sequence_for<Parameters...>{});
    return 0;
  } catch (...) {
    return raise_current_exception();
  }
}

}  // namespace

#define TILEWRIGHT_BIND(name)                                                               \
  extern "C" TILEWRIGHT_API int __tvm_ffi_##name(void*, const TVMFFIAny* values, int count, \
                                                 TVMFFIAny* result) {                       \
    return call(&tilewright::name, values, count, result);                                  \
  }

TILEWRIGHT_BIND(activate)
TILEWRIGHT_BIND(activate_quantize)
TILEWRIGHT_BIND(add_lora)
TILEWRIGHT_BIND(advance_requests)
TILEWRIGHT_BIND(apply_penalties)
TILEWRIGHT_BIND(combine_routes)
TILEWRIGHT_BIND(copy_pages)
TILEWRIGHT_BIND(dequantize)
TILEWRIGHT_BIND(dequantize_weight)
TILEWRIGHT_BIND(filter_logits)
TILEWRIGHT_BIND(gather_columns)
TILEWRIGHT_BIND(gather_packed_rows)
TILEWRIGHT_BIND(grouped_linear)
TILEWRIGHT_BIND(head_linear)
TILEWRIGHT_BIND(linear)
TILEWRIGHT_BIND(map_slots)
TILEWRIGHT_BIND(mask_vocabulary)
TILEWRIGHT_BIND(mix_experts)
TILEWRIGHT_BIND(pack_weight)
TILEWRIGHT_BIND(paged_attention)
TILEWRIGHT_BIND(permute_quantize)
TILEWRIGHT_BIND(permute_rows)
TILEWRIGHT_BIND(project_latent)
TILEWRIGHT_BIND(quantize)
TILEWRIGHT_BIND(quantize_latent)
TILEWRIGHT_BIND(quantized_linear)
TILEWRIGHT_BIND(repack_weight)
TILEWRIGHT_BIND(rms_norm)
TILEWRIGHT_BIND(rms_norm_quantize)
TILEWRIGHT_BIND(rotary)
TILEWRIGHT_BIND(route_tokens)
TILEWRIGHT_BIND(sample)
TILEWRIGHT_BIND(select_keys)
TILEWRIGHT_BIND(sort_routes)
TILEWRIGHT_BIND(sparse_attention)
TILEWRIGHT_BIND(store_latent)
TILEWRIGHT_BIND(transpose_pages)
TILEWRIGHT_BIND(unsort_routes)
TILEWRIGHT_BIND(write_kv_cache)
TILEWRIGHT_BIND(write_latent_cache)

TILEWRIGHT_BIND(active_isa)
TILEWRIGHT_BIND(bind_memory)
TILEWRIGHT_BIND(check_cuda_faults)
TILEWRIGHT_BIND(cuda_attribute)
TILEWRIGHT_BIND(cuda_obstacle)
TILEWRIGHT_BIND(isa_obstacle)
TILEWRIGHT_BIND(set_isa)
TILEWRIGHT_BIND(thread_count)

TILEWRIGHT_BIND(probe_multiply)
TILEWRIGHT_BIND(probe_read)

}  // namespace tilewright::bindings
