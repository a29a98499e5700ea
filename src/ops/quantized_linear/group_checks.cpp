// The tensors that have a value for each channel and group: scales, offsets and zeros.
#include <algorithm>

#include "formats/weights/codes.h"
#include "ops/quantized_linear/weight_checks.h"

namespace tilewright {
namespace {

using enum WeightFormat;

/// Checks one table after another, which must agree on the groups.
class GroupChecks {
 public:
  GroupChecks(Checks& checks, const QuantizedWeight& weight, int64_t channels)
      : checks_(checks), weight_(weight), channels_(channels) {}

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
    const int64_t implied = shared ? most : 1;
    const int64_t each = asked > 0 ? std::min(asked, most) : implied;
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
  bool by_rows_ = weight_.format == kRows || weight_.format == kPacked || weight_.format == kAqlm;
  int64_t count_ = kAnySize;
};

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

void check_group_tables(Checks& checks, const QuantizedWeight& weight, WeightView& view) {
  checks.require(weight.channels_per_scale >= 0, "channels_per_scale", "be 0 or more",
                 weight.channels_per_scale);
  // Zeros in words have a field for each channel.
  const bool shares =
      weight.scales || weight.offsets || (weight.zeros && weight.zeros.dtype != DType::kInt32);
  checks.require(shares || weight.channels_per_scale == 0, "channels_per_scale",
                 "be left out without scales, offsets or uint8 zeros", weight.channels_per_scale);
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
}

void check_group_size(const Checks& checks, const WeightView& weight) {
  if (weight.groups || weight.depth == 0) return;
  if (ceil_div(weight.depth, weight.group_size) == weight.group_count) return;
  checks.fail("group_size",
              text("cut ", weight.depth, " inputs into ", weight.group_count, " groups"),
              text(weight.group_size));
}

}  // namespace tilewright
