#include "ops/quantized_linear/weight.h"

#include <algorithm>

#include "formats/weights/codes.h"
#include "ops/quantized_linear/names.h"

namespace tilewright {
namespace {

using enum WeightCode;
using enum WeightFormat;

constexpr int64_t kMaxSize = int64_t{1} << 24;  // Kernels count channels and inputs in ints.
constexpr int64_t kAqlmInputs = 8;

bool holds_code(WeightFormat format, WeightCode code) {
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

ByteRows rows_of(const Tensor& tensor) {
  const int64_t size = size_of(tensor.dtype);
  return {.data = static_cast<std::byte*>(tensor.data),
          .stride = tensor.stride(0) * size,
          .width = tensor.size(0) == 0 ? 0 : tensor.numel() / tensor.size(0) * size};
}

void check_code_rows(const Checks& checks, const Argument& argument, const char* name,
                     const Tensor& codes, WeightCode code, WeightShape shape) {
  if (!is_ggml(code)) {
    argument.dtype({DType::kUInt8, DType::kInt8, DType::kFloat8E4M3, DType::kInt32})
        .shape({shape.channels, ceil_div(shape.depth * bits_of(code), 8 * size_of(codes.dtype))});
    return;
  }
  const int64_t bytes = visit_code(code, [&]<WeightCode kCode>() {
    return shape.depth / Block<kCode>::kInputs * Block<kCode>::kBytes;
  });
  argument.dtype(DType::kUInt8).shape({shape.channels, bytes});
  checks.require(Rows(codes).aligned_to(2), name, "have rows at even addresses", "an odd one");
}

/// Checks the tensors that have a value for each group, which must agree on the groups.
class GroupChecks {
 public:
  GroupChecks(Checks& checks, const QuantizedWeight& weight, int64_t channels)
      : checks_(checks),
        weight_(weight),
        channels_(channels),
        by_rows_(weight.format == kRows || weight.format == kPacked || weight.format == kAqlm) {}

  [[nodiscard]] int64_t count() const { return count_ == kAnySize ? 1 : count_; }

  GroupTable values(const char* name, const Tensor& tensor, std::initializer_list<DType> dtypes) {
    const Argument argument = checks_.optional_input(name, tensor).dtype(dtypes);
    if (!tensor) return {};
    if (tensor.rank == 3 && weight_.format == kPacked && weight_.channels_per_scale <= 1) {
      GroupTable table = check_tiles(argument, tensor, channels_, count_);
      count_ = tensor.size(1);
      return table;
    }
    const int dim = by_rows_ || tensor.rank < 2 ? 0 : 1;
    const bool shared = tensor.rank == 0 || tensor.size(dim) == 1;
    const int64_t most = std::max<int64_t>(channels_, 1);
    const int64_t asked = weight_.channels_per_scale;
    const int64_t each = asked > 0 ? std::min(asked, most) : shared ? most : 1;
    GroupTable table =
        view(argument, name, tensor, ceil_div(shared && asked == 0 ? most : channels_, each));
    table.channels_each = static_cast<int>(each);
    table.order = order();
    if (each > 1 && table.order != ChannelOrder::kNatural) {
      checks_.fail(name, "have a value for each channel in this format", shape_text(tensor));
    }
    return table;
  }

  GroupTable zeros() {
    const Tensor& zeros = weight_.zeros;
    if (!zeros || zeros.dtype != DType::kInt32) {
      return values("zeros", zeros, {DType::kUInt8, DType::kInt32});
    }
    const int bits = bits_of(weight_.code);
    const Argument argument = checks_.input("zeros", zeros).min_rank(2);
    GroupTable table = view(argument, "zeros", zeros, ceil_div(channels_ * bits, 32));
    table.bits = bits;
    table.is_interleaved = weight_.format == kAwq || weight_.format == kMarlin;
    if (weight_.format == kMarlin) table.order = ChannelOrder::kMarlinGrouped;
    return table;
  }

 private:
  GroupTable view(const Argument& argument, const char* name, const Tensor& tensor,
                  int64_t length) {
    const int64_t size = size_of(tensor.dtype);
    GroupTable table{.data = static_cast<std::byte*>(tensor.data), .dtype = tensor.dtype};
    if (tensor.rank < 2) {
      if (count() != 1) checks_.fail(name, text("have ", count_, " groups"), "a vector");
      if (tensor.rank == 1 || length != 1) argument.shape({length});
      count_ = 1;
      table.channel_stride = tensor.strides[0] * size;
    } else {
      by_rows_ ? argument.shape({length, count_}) : argument.shape({count_, length});
      count_ = tensor.size(by_rows_ ? 1 : 0);
      table.channel_stride = tensor.stride(by_rows_ ? 0 : 1) * size;
      table.group_stride = tensor.stride(by_rows_ ? 1 : 0) * size;
    }
    table.tile_stride = GroupTable::kTile * table.channel_stride;
    return table;
  }

  [[nodiscard]] ChannelOrder order() const {
    if (weight_.format == kMarlin || weight_.format == kQqq) {
      return count_ > 1 ? ChannelOrder::kMarlinGrouped : ChannelOrder::kMarlinSingle;
    }
    const bool permuted = weight_.format == kMarlinSparse && count_ > 1;
    return permuted ? ChannelOrder::kMarlinSparse : ChannelOrder::kNatural;
  }

  Checks& checks_;
  const QuantizedWeight& weight_;
  int64_t channels_;
  bool by_rows_;
  int64_t count_ = kAnySize;
};

void check_unused(const Checks& checks, const QuantizedWeight& weight) {
  const bool aqlm = weight.format == kAqlm;
  const bool self_scaled = !aqlm && is_ggml(weight.code);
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
  absent(!aqlm && !sparse && weight.format != kQqq, "table", static_cast<bool>(weight.table));
}

void check_table(Checks& checks, const QuantizedWeight& weight, WeightView& view) {
  const Tensor& table = weight.table;
  if (weight.format == kMarlinSparse) {
    checks.input("table", table)
        .dtype(DType::kInt16)
        .shape({view.depth / 32, 2 * view.channels})
        .dense();
    view.table = rows_of(table);
  } else if (weight.format == kAqlm) {
    const int64_t books = weight.codes.size(2);
    checks.input("table", table)
        .dtype(DType::kFloat16)
        .shape({books, books == 1 ? 65536 : 256, 1, kAqlmInputs})
        .dense(3);
    view.table = rows_of(table);
    checks.require(Rows(table, 1).aligned_to(16), "table", "be aligned to 16 bytes", "less");
  } else if (table) {
    checks.input("table", table).dtype(DType::kFloat16).shape({kAnySize, view.channels}).dense();
    const int64_t groups = table.size(0);
    checks.require(groups > 0 && view.depth % (groups * kRunInputs) == 0, "table",
                   "have groups of a multiple of 32 inputs", groups);
    view.qqq_scales = {.data = static_cast<std::byte*>(table.data),
                       .tile_stride = GroupTable::kTile * sizeof(Float16),
                       .channel_stride = sizeof(Float16),
                       .group_stride = rows_of(table).stride,
                       .dtype = table.dtype,
                       .order = ChannelOrder::kMarlinGrouped};
    view.qqq_group_size = view.depth / groups;
  }
}

int zero_of(const QuantizedWeight& weight) {
  if (weight.format == kAqlm) return 0;
  if (weight.format == kQqq || weight.code == kInt8) return 128;
  if (weight.code == kE2M1) return kE2M1Zero;
  if (!is_unsigned(weight.code)) return 0;
  if (weight.zeros) return weight.format == kGptq && weight.zeros.dtype == DType::kInt32 ? 1 : 0;
  return weight.zero >= 0 ? static_cast<int>(weight.zero) : 1 << (bits_of(weight.code) - 1);
}

void check_groups(Checks& checks, const QuantizedWeight& weight, WeightView& view) {
  checks.require(weight.channels_per_scale >= 0, "channels_per_scale", "be 0 or more",
                 weight.channels_per_scale);
  GroupChecks tables(checks, weight, view.channels);
  view.scales = tables.values(
      "scales", weight.scales,
      {DType::kBFloat16, DType::kFloat16, DType::kFloat32, DType::kFloat8E4M3, DType::kUInt8});
  view.offsets = tables.values("offsets", weight.offsets,
                               {DType::kBFloat16, DType::kFloat16, DType::kFloat32});
  view.zeros = tables.zeros();
  view.group_count = tables.count();
  const int64_t depth = std::max<int64_t>(view.depth, 1);
  checks.require(weight.group_size >= 0, "group_size", "be 0 or more", weight.group_size);
  checks.require(view.group_count > 0 || view.depth == 0, "scales", "have a group", "none");
  checks.require(view.group_count == 1 || (view.format != kAqlm && view.format != kQqq), "scales",
                 "have one group in this format", view.group_count);
  view.group_size = weight.group_size > 0 ? std::min(weight.group_size, depth)
                                          : ceil_div(depth, std::max<int64_t>(view.group_count, 1));
  if (!weight.groups && view.depth > 0 && ceil_div(depth, view.group_size) != view.group_count) {
    checks.fail("group_size", text("cut ", depth, " inputs into ", view.group_count, " groups"),
                text(view.group_size));
  }
}

}  // namespace

GroupTable check_tiles(const Argument& argument, const Tensor& tensor, int64_t channels,
                       int64_t groups) {
  argument.shape({ceil_div(channels, GroupTable::kTile), groups, GroupTable::kTile}).dense();
  if (!tensor) return {};
  const int64_t size = size_of(tensor.dtype);
  return {.data = static_cast<std::byte*>(tensor.data),
          .tile_stride = tensor.stride(0) * size,
          .channel_stride = size,
          .group_stride = tensor.stride(1) * size,
          .dtype = tensor.dtype};
}

WeightShape capacity_of(const Tensor& codes, WeightFormat format, WeightCode code) {
  const int64_t rows = codes.size(0);
  const int64_t fields = codes.size(1) * size_of(codes.dtype) * 8 / bits_of(code);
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
  const int64_t bits = bits_of(code);
  const auto words = [&](int64_t rows, int64_t fields_each) {
    argument.dtype(DType::kInt32).shape({rows, fields_each * bits / 32});
  };
  switch (format) {
    case kRows:
    case kPacked:
      check_code_rows(checks, argument, name, codes, code, shape);
      break;
    case kColumns:
      argument.dtype({DType::kInt8, DType::kUInt8}).shape({k, n});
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
  return rows_of(codes);
}

WeightView check_weight(Checks& checks, const QuantizedWeight& weight, WeightShape shape) {
  const WeightCode code = weight.format == kAqlm ? kInt8 : weight.code;
  WeightView view{
      .channels = shape.channels, .depth = shape.depth, .format = weight.format, .code = code};
  view.codes = check_codes(checks, checks.input("codes", weight.codes), "codes", weight.codes,
                           weight.format, code, shape);
  check_unused(checks, weight);
  checks.require(weight.zero >= -1 && weight.zero <= 255, "zero", "be from 0 to 255, or -1",
                 weight.zero);
  view.zero = zero_of(weight);
  view.unit = code == kE2M1 ? 0.5F : 1.0F;
  check_groups(checks, weight, view);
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
