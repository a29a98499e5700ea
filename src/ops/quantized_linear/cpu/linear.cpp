// Chooses between the two ways to multiply.
#include <numeric>
#include <optional>

#include "cpu/dispatch.h"
#include "ops/quantized_linear/cpu/code_rows.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {
namespace {

constexpr int64_t kMinSpan = 16;
/// Up to this many float rows, it costs less to multiply the codes than to widen them.
constexpr int64_t kDigitRows = 4;
constexpr int64_t kE4M3Rows = 6;

/// The most inputs, a power of two, over which no scale of the weight or of x changes.
int64_t span_of(const QuantizedLinearParams& params, const WeightReader& reader) {
  const WeightView& weight = params.weight;
  if ((weight.groups && weight.group_count > 1) || weight.format == WeightFormat::kAqlm) return 1;
  return std::gcd(std::gcd(reader.group_size(), kUnitInputs), params.x_scales.group_size);
}

/// Empty if it is better to scale each weight, once for all rows, than each span's sums.
std::optional<CodePlan> plan_for(const QuantizedLinearParams& params, const WeightReader& reader,
                                 int64_t rows) {
  const WeightView& weight = params.weight;
  const DType dtype = params.x.dtype();
  CodePlan plan = {.quads = reader.is_packed() ? reader.packed_quads() : reader.quads(),
                   .in_place = reader.is_packed(),
                   .is_exact = dtype == DType::kInt8 && params.x_scales.group_size == 0 &&
                               reader.scales_after_sum() && !weight.zeros};
  plan.span = plan.is_exact ? round_up(weight.depth + 1, kUnitInputs) : span_of(params, reader);
  if (plan.span < kMinSpan) return std::nullopt;

  // Where one pass can widen the codes as it goes, that costs less than three digits do.
  const Multiplier* const widening = select_widening_multiplier(dtype, plan.quads);
  if (widening != nullptr && rows <= widening->tile_rows) {
    plan.multiplier = widening;
    return plan;
  }
  const QuadWidener widener = select_widener(dtype, plan.quads);
  const int64_t few = weight.is_integer() ? kDigitRows : kE4M3Rows;
  if (dtype == DType::kInt8 || rows <= few) {
    const int64_t copies =
        rows * CodeRows::rows_each(params, weight.is_integer() ? DType::kInt8 : dtype);
    plan.multiplier = &select_multiplier(dtype, plan.quads, copies, plan.span);
    // Tiles cannot take nibbles apart, and are worth doing that first.
    const Multiplier& unpacked = select_multiplier(dtype, reader.quads(), copies, plan.span);
    if (unpacked.tile_rows > plan.multiplier->tile_rows) {
      plan.multiplier = &unpacked;
      plan.quads = reader.quads();
      plan.in_place = false;
    }
    return plan;
  }
  plan.widener = widener;
  plan.multiplier = &select_multiplier(dtype, DType::kBFloat16);
  const bool pays = widener != nullptr && plan.span % plan.multiplier->tile_depth == 0 &&
                    2 * rows <= plan.span && reader.mx_widener(dtype) == nullptr;
  return pays ? std::optional(plan) : std::nullopt;
}

}  // namespace

const GemmOperands& quantized_operands(const QuantizedLinearParams& params, GemmSite& site) {
  const WeightReader reader(params.weight);
  const std::optional<CodePlan> plan = plan_for(params, reader, site.all_rows());
  return plan ? code_operands(params, reader, *plan, site) : decoded_operands(params, reader, site);
}

template <>
void run(const QuantizedLinearParams& params) {
  Workspace workspace;
  GemmSite site(params.x.count(), workspace);
  run_gemm(quantized_operands(params, site), params.epilogue, workspace);
}

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
