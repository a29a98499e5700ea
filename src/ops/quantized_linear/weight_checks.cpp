#include "ops/quantized_linear/weight_checks.h"

#include "formats/weights/codes.h"
#include "ops/quantized_linear/names.h"

namespace tilewright {
namespace {

using enum WeightCode;
using enum WeightFormat;

void check_unused(const Checks& checks, const QuantizedWeight& weight) {
  const bool aqlm = weight.format == kAqlm;
  const bool floats = !aqlm && weight.code == kFloat;
  const bool self_scaled = floats || (!aqlm && is_ggml(weight.code));
  const bool one_group = self_scaled || aqlm || weight.format == kQqq;
  const bool has_zero = !one_group && is_unsigned(weight.code);
  const bool sparse = weight.format == kMarlinSparse;
  const auto absent = [&](bool unused, const char* name, bool given) {
    if (!unused || !given) return;
    checks.fail(name,
                text("be left out for ", name_of(weight.code), " in ", name_of(weight.format)),
                "a value");
  };
  absent(self_scaled, "scales", static_cast<bool>(weight.scales));
  absent(self_scaled, "channels_per_scale", weight.channels_per_scale != 0);
  absent(!has_zero || sparse, "zeros", static_cast<bool>(weight.zeros));
  absent(!has_zero || weight.zeros, "zero", weight.zero != -1);
  absent(!has_zero || sparse, "offsets", static_cast<bool>(weight.offsets));
  absent(one_group || sparse, "groups", static_cast<bool>(weight.groups));
  absent(one_group || weight.groups, "group_size", weight.group_size != 0);
  absent(floats, "order", static_cast<bool>(weight.order));
  absent(floats, "global_scale", static_cast<bool>(weight.global_scale));
  absent(!aqlm && !sparse && weight.format != kQqq, "table", static_cast<bool>(weight.table));
}

void check_table(Checks& checks, const QuantizedWeight& weight, WeightView& view) {
  const Tensor& table = weight.table;
  if (weight.format == kMarlinSparse) {
    checks.input("table", table)
        .dtype(DType::kInt16)
        .shape({view.depth / 32, 2 * view.channels})
        .dense();
    view.table = byte_rows_of(table);
  } else if (weight.format == kAqlm) {
    const int64_t books = weight.codes.size(2);
    checks.input("table", table)
        .dtype(DType::kFloat16)
        .shape({books, books == 1 ? 65536 : 256, 1, kAqlmInputs})
        .dense(3);
    view.table = byte_rows_of(table);
    checks.require(Rows(table, 1).aligned_to(16), "table", "be aligned to 16 bytes", "less");
  } else if (table) {
    checks.input("table", table).dtype(DType::kFloat16).shape({kAnySize, view.channels}).dense();
    const int64_t groups = table.size(0);
    checks.require(groups > 0 && view.depth % (groups * kRunInputs) == 0, "table",
                   "have groups of a multiple of 32 inputs", groups);
    view.qqq_scales = {.data = static_cast<std::byte*>(table.data),
                       .tile_stride = GroupTable::kTile * sizeof(Float16),
                       .channel_stride = sizeof(Float16),
                       .group_stride = byte_rows_of(table).stride,
                       .dtype = table.dtype,
                       .order = ChannelOrder::kMarlinGrouped};
    view.qqq_group_size = view.depth / groups;
  }
}

int zero_of(const QuantizedWeight& weight) {
  if (weight.format == kAqlm) return 0;
  if (weight.format == kQqq) return 128;
  if (weight.code == kE2M1) return kE2M1Zero;
  if (!is_unsigned(weight.code)) return static_cast<int>(sign_bit_of(weight.code));
  if (weight.zeros) return weight.format == kGptq && weight.zeros.dtype == DType::kInt32 ? 1 : 0;
  return weight.zero >= 0 ? static_cast<int>(weight.zero) : 1 << (bits_of(weight.code) - 1);
}

}  // namespace

WeightView check_weight(Checks& checks, const QuantizedWeight& weight, WeightShape shape) {
  const WeightCode code = weight.format == kAqlm ? kInt8 : weight.code;
  WeightView view{.channels = shape.channels,
                  .depth = shape.depth,
                  .format = weight.format,
                  .code = code,
                  .float_dtype = code == kFloat || weight.codes.dtype == DType::kFloat32
                                     ? weight.codes.dtype
                                     : DType::kOther};
  view.codes = check_codes(checks, checks.input("codes", weight.codes), "codes", weight.codes,
                           weight.format, code, shape);
  check_unused(checks, weight);
  checks.require(weight.zero >= -1 && weight.zero <= 255, "zero", "be from 0 to 255, or -1",
                 weight.zero);
  view.zero = zero_of(weight);
  view.unit = code == kE2M1 ? 0.5F : 1.0F;
  check_group_tables(checks, weight, view);
  check_table(checks, weight, view);
  checks.optional_input("groups", weight.groups).integer().shape({shape.depth});
  checks.optional_input("order", weight.order).integer().shape({shape.depth});
  checks.optional_input("global_scale", weight.global_scale).floating();
  checks.require(!weight.global_scale || weight.global_scale.numel() == 1, "global_scale",
                 "have one element", weight.global_scale.numel());
  view.groups = Integers(weight.groups);
  view.order = Integers(weight.order);
  view.global_scale = Floats(weight.global_scale);
  return view;
}

void check_indices(const Checks& checks, const Device& device, const WeightView& weight) {
  if (device.kind != DeviceKind::kCpu) return;
  checks.within("groups", weight.groups, weight.group_count);
  checks.within("order", weight.order, weight.depth);
}

}  // namespace tilewright
