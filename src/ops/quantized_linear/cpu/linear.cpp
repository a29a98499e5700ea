// Chooses between the two ways to multiply, and holds what they share.
#include <numeric>

#include "cpu/dispatch.h"
#include "cpu/simd/simd.h"
#include "ops/quantized_linear/cpu/operands.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {
namespace {

constexpr int64_t kMinSpan = 16;

/// Up to this many float rows, multiplying the codes costs less than decoding them.
constexpr int64_t kIntegerRows = 5;
constexpr int64_t kE4M3Rows = 6;

template <class T>
void gather(T* target, const T* source, const Integers& order) {
  for (int64_t i = 0; i < order.count(); ++i) target[i] = source[order[i]];
}

}  // namespace

int64_t span_of(const QuantizedLinearParams& params, const WeightReader& reader) {
  if (params.weight.groups && params.weight.group_count > 1) return 0;
  if (params.weight.format == WeightFormat::kAqlm) return 0;
  const int64_t span =
      std::gcd(std::gcd(reader.group_size(), kUnitInputs), params.x_scales.group_size);
  return span < kMinSpan ? 0 : span;
}

OrderedRows::OrderedRows(const QuantizedLinearParams& params, int workers, Workspace& workspace)
    : params_(params),
      scratch_(workspace.take_each<std::byte>(
          workers, params.weight.order.count() * size_of(params.x.dtype()))) {}

const std::byte* OrderedRows::row(int64_t index, int worker) const {
  const Integers& order = params_.weight.order;
  if (!order) return params_.x.row(index);
  const auto gather_as = [&]<class T>() {
    gather(reinterpret_cast<T*>(scratch_[worker]), params_.x.row<T>(index), order);
  };
  size_of(params_.x.dtype()) == 1 ? gather_as.operator()<std::byte>()
                                  : visit_float(params_.x.dtype(), gather_as);
  return scratch_[worker];
}

void scale_sums(const QuantizedLinearParams& params, const WeightReader& reader,
                const GemmBlock& block, const BlockGroups& groups, bool by_channel, float gain) {
  const float factor = gain * params.weight.global_scale.value_or(0, 1.0F);
  const int64_t width = std::ssize(block.panels) * kPanelWidth;
  alignas(kCacheLine) float factors[kSumsStride];
  for (std::size_t slot = 0; slot < block.panels.size(); ++slot) {
    groups[slot].load_factors(factors + slot * kPanelWidth, factor,
                              by_channel && reader.scales_after_sum());
  }
  for (int64_t row = 0; row < block.rows.size(); ++row) {
    const float own = row_factor(params, block.first_row + block.rows.begin + row);
    float* const sums = block.sums + row * kSumsStride;
    for (int64_t i = 0; i < width; i += kLanes)
      store(sums + i, load(sums + i) * load(factors + i) * own);
  }
}

template <>
void run(const QuantizedLinearParams& params) {
  const WeightReader reader(params.weight);
  const bool few_rows = params.x.count() <= (params.weight.is_integer() ? kIntegerRows : kE4M3Rows);
  const bool by_codes =
      span_of(params, reader) > 0 && (few_rows || params.x.dtype() == DType::kInt8);
  (by_codes ? multiply_codes : multiply_decoded)(params, reader);
}

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
