#include "ops/quantized_linear/cuda/weights/stage.cuh"

#include <algorithm>
#include <numeric>

#include "ops/quantized_linear/cuda/weights/blocks.cuh"
#include "ops/quantized_linear/strips.h"

namespace tilewright::cuda {
namespace {

using enum WeightFormat;

constexpr int64_t kLargestTableCopy = 4096;

/// The rectangle that a window has to cover.
struct Need {
  ByteRows source;
  int64_t source_rows;
  int64_t rows;
  int64_t bytes;
  Window::Axis channels;
  Window::Axis inputs;
  bool keeps_phase = false;
  bool is_swizzled = false;
  /// For rows that 16 lanes read side by side: an odd pitch in vectors spreads them over the banks.
  bool is_padded = false;
};

Window::Axis down(int64_t period, int64_t rows) {
  return {.period = Divisor(period), .rows = static_cast<int>(rows)};
}

Window::Axis across(int64_t period, int64_t bytes) {
  return {.period = Divisor(period), .bytes = static_cast<int>(bytes)};
}

/// The largest power of two, up to a vector's bytes, that divides the address of each row.
int64_t alignment_of(const ByteRows& rows, int64_t matrix_step = 0) {
  const auto address = static_cast<int64_t>(reinterpret_cast<std::uintptr_t>(rows.data));
  return std::gcd(std::gcd(address, rows.stride), std::gcd(matrix_step, kVectorBytes));
}

Window window_for(Need need, int64_t matrices = 1, int64_t matrix_step = 0) {
  if (need.source_rows == 1) need.source.stride = 0;
  if (matrices == 1) matrix_step = 0;
  const ByteRows& source = need.source;
  const int64_t alignment = alignment_of(source, matrix_step);
  const int64_t step = std::gcd(need.channels.bytes, need.inputs.bytes);
  const int64_t lead = need.keeps_phase ? kVectorBytes - std::gcd(alignment, step) : 0;
  const int64_t vectors = ceil_div(lead + need.bytes, kVectorBytes) | (need.is_padded ? 1 : 0);
  const Box box = {need.rows, vectors * kVectorBytes, need.is_swizzled};
  const ByteMatrices all = {source.data,   need.source_rows, source.width,
                            source.stride, matrices,         matrix_step};
  const auto map = alignment == kVectorBytes ? describe_matrices(all, box) : std::nullopt;
  const int64_t skew = need.keeps_phase ? source.stride & (kVectorBytes - 1) : 0;
  const int64_t pitch = box.bytes + skew;
  return {.map = map.value_or(CUtensorMap{}),
          .source = source,
          .matrix_step = matrix_step,
          .source_rows = static_cast<int>(need.source_rows),
          .channels = need.channels,
          .inputs = need.inputs,
          .rows = static_cast<int>(need.rows),
          .vectors = Divisor(vectors),
          .pitch = static_cast<int>(pitch),
          .bytes = static_cast<int>(
              round_up(need.rows * pitch + (skew == 0 ? 0 : kVectorBytes), kSlabBytes)),
          .element_shift = box.element_shift(),
          .has_map = map.has_value(),
          .is_swizzled = need.is_swizzled,
          .keeps_phase = need.keeps_phase};
}

/// For formats that have a row for each channel.
Need rows_of_codes(const WeightView& weight, int inputs, int64_t matrix_step) {
  Need need{.source = weight.codes,
            .source_rows = weight.channels,
            .rows = kPartChannels,
            .bytes = kSlabBytes,
            .channels = down(kPartChannels, kPartChannels)};
  if (weight.format == kAqlm) {
    need.bytes = inputs / kAqlmInputs * 2;
    need.is_padded = true;
  } else if (is_ggml(weight.code)) {
    visit_ggml(weight.code, [&]<WeightCode kCode>() {
      need.bytes = inputs / Block<kCode>::kInputs * Block<kCode>::kBytes;
      need.keeps_phase = alignment_of(weight.codes, matrix_step) >= kBlockAlignment<kCode>;
    });
    need.is_padded = true;
  } else {
    need.is_swizzled = true;
    // The rest of a last word could be e4m3's NaN.
    if (bits_of(weight.code) == 8) need.source.width = weight.depth;
  }
  need.inputs = across(inputs, need.bytes);
  return need;
}

/// Four strips by 64 of their rows, whichever way round the matrix is.
Need strips_of_codes(const WeightView& weight, int inputs) {
  constexpr int64_t kStrips = kSlabBytes / kStripBytes;
  constexpr int64_t kBytes = int64_t{kPartChannels} * kStripBytes;
  const bool by_rows = weight.format == kRowStrips;
  return {.source = weight.codes,
          .source_rows = ceil_div(by_rows ? weight.depth : weight.channels, inputs / kStrips),
          .rows = kStrips,
          .bytes = kBytes,
          .channels = by_rows ? across(kPartChannels, kBytes) : down(kPartChannels, kStrips),
          .inputs = by_rows ? down(inputs, kStrips) : across(inputs, kBytes)};
}

Need codes_of(const WeightView& weight, int inputs, int64_t matrix_step) {
  const WeightFormat format = weight.format;
  if (is_in_strips(format)) return strips_of_codes(weight, inputs);
  if (format == kRows || format == kPacked || format == kAqlm)
    return rows_of_codes(weight, inputs, matrix_step);
  const int bits = bits_of(weight.code);
  const int pitch = pitch_of(format, bits);
  if (format == kWna16) {
    const int64_t rows = place_of(format, bits, kPartChannels, 0).row;
    return {weight.codes, weight.channels / 16,      rows,
            pitch,        down(kPartChannels, rows), across(inputs, pitch)};
  }
  const auto rows_for = [&](int64_t count) {
    if (format == kGptq) return ceil_div(count * bits, 32);
    return place_of(format, bits, 0, format == kMarlinSparse ? count / 2 : count).row;
  };
  return {.source = weight.codes,
          .source_rows = rows_for(weight.depth),
          .rows = rows_for(inputs),
          .bytes = pitch,
          .channels = across(kPartChannels, pitch),
          .inputs = down(inputs, rows_for(inputs)),
          .is_swizzled = weight.code == WeightCode::kFloat};
}

/// The most groups of `size` that `length` consecutive items touch, from a multiple of `length`.
int64_t groups_touched(int64_t length, int64_t size) {
  return (size - std::gcd(length, size) + length - 1) / size + 1;
}

/// `copy` has the strides of a window.
StagedTable staged_table(GroupTable copy) {
  StagedTable table{.dtype = copy.dtype,
                    .bits = copy.bits,
                    .word_stride = static_cast<int>(copy.channel_stride),
                    .group_stride = static_cast<int>(copy.group_stride)};
  if (copy.bits != 0) copy.channel_stride = 32;
  for (int channel = 1; std::uint16_t& step : table.steps) {
    const Place place = copy.locate(channel);
    step = static_cast<std::uint16_t>(place.row + place.bit);
    channel *= 2;
  }
  return table;
}

/// Gives `table` a window, whose rows are either groups or channels. That fails if neither is dense
/// enough, or if parts differ in which of their channels share a value.
bool stage_table(StagedWeight& staged, Source source, GroupTable table, int64_t groups,
                 int64_t matrix_step = 0) {
  if (!table) return true;
  const int64_t channels = staged.view.channels;
  const int sharing = table.channels_each;
  if (sharing < channels && sharing % kPartChannels != 0 && kPartChannels % sharing != 0) {
    return false;
  }
  const int64_t size = size_of(table.dtype);
  const int64_t group_size = staged.group_size.value();
  const bool tiled = table.tile_stride != GroupTable::kTile * table.channel_stride;
  if (groups == 1) table.group_stride = 0;

  // A unit is a tile, a word of zeros or a value.
  const int64_t each = tiled ? GroupTable::kTile : table.channels_each;
  const bool packed = table.bits != 0;
  const int64_t all = packed ? ceil_div(channels * table.bits, 32) : ceil_div(channels, each);
  const int64_t units =
      packed ? kPartChannels * table.bits / 32 : groups_touched(kPartChannels, each);
  const int64_t period = packed ? kPartChannels : each;
  const int64_t step = packed ? units : 1;
  const int64_t value_stride = all == 1 ? 0 : table.channel_stride;
  const int64_t unit_stride = tiled ? table.tile_stride : value_stride;
  const int64_t unit_bytes = tiled ? each * size : size;
  const int64_t touched = groups == 1 ? 1 : groups_touched(staged.stage_inputs, group_size);

  const Need by_groups{{table.data, table.group_stride, (all - 1) * unit_stride + unit_bytes},
                       groups,
                       touched,
                       (units - 1) * unit_stride + unit_bytes,
                       across(period, step * unit_stride),
                       down(group_size, groups == 1 ? 0 : 1),
                       true};
  const Need by_units{{table.data, unit_stride, (groups - 1) * table.group_stride + unit_bytes},
                      all,
                      units,
                      (touched - 1) * table.group_stride + unit_bytes,
                      down(period, step),
                      across(group_size, table.group_stride),
                      true};
  const auto cost = [](const Need& need, int64_t inner_stride) {
    return inner_stride < 0 ? kLargestTableCopy + 1
                            : need.rows * round_up(need.bytes, kVectorBytes);
  };
  const int64_t group_cost = cost(by_groups, unit_stride);
  const int64_t unit_cost = cost(by_units, table.group_stride);
  if (std::min(group_cost, unit_cost) > kLargestTableCopy) return false;

  const bool rows_are_groups = group_cost < unit_cost;
  const Window& window = staged.windows[source] =
      window_for(rows_are_groups ? by_groups : by_units, staged.matrices, matrix_step);
  if (rows_are_groups && groups > 1) table.group_stride = window.pitch;
  const int64_t copied_stride = rows_are_groups ? unit_stride : window.pitch;
  if (!tiled) table.channel_stride = copied_stride;
  table.tile_stride = tiled ? copied_stride : GroupTable::kTile * copied_stride;
  staged.tables[source] = staged_table(table);
  return true;
}

bool stage_tables(StagedWeight& staged) {
  const WeightView& view = staged.view;
  // Only the input-by-input path clears the rest of a last word, which could be e4m3's NaN.
  const bool padded = view.format == kGptq && !view.is_integer() && view.depth % 4 != 0;
  if (view.groups || padded || (view.group_count > 1 && view.group_size % kHalfRun != 0)) {
    return false;
  }
  return stage_table(staged, kScales, view.scales, view.group_count, staged.steps.scales) &&
         stage_table(staged, kZeros, view.zeros, view.group_count, staged.steps.zeros) &&
         stage_table(staged, kOffsets, view.offsets, view.group_count, staged.steps.offsets);
}

/// A row of plain codes is one slab wide. Stages of the other formats have about as many bytes.
int stage_inputs_of(const WeightView& weight) {
  if (weight.code == WeightCode::kFloat) return kWarpInputs;
  const bool bytes = is_ggml(weight.code) ? weight.code == WeightCode::kQ8_0
                                          : bits_of(weight.code) == 8 && weight.format != kAqlm;
  return bytes ? kPieceInputs : 2 * kPieceInputs;
}

bool widens_codes(const WeightView& weight) {
  return weight.format == kQqq || (weight.format == kMarlinSparse && weight.zero > 127);
}

}  // namespace

StagedWeight::StagedWeight(const WeightView& weight, int parts, bool irregular,
                           const char* groups_rule, int64_t matrix_count,
                           const MatrixSteps& matrix_steps)
    : view(weight),
      matrices(matrix_count),
      steps(matrix_steps),
      group_size(weight.qqq_group_size > 0 ? weight.qqq_group_size : weight.group_size),
      stage_inputs(stage_inputs_of(weight)),
      code_bits(widens_codes(weight) ? 8 : code_bits_of(weight.code)),
      scaling_inputs(weight.group_count == 1 ? stage_inputs
                                             : std::gcd(stage_inputs, weight.group_size)),
      in_groups(groups_rule) {
  if (weight.group_count == 1 && !weight.offsets) std::swap(channel_scales, view.scales);
  if (weight.depth > 0) {
    windows[kCodes] =
        window_for(codes_of(weight, stage_inputs, steps.codes), matrices, steps.codes);
    is_irregular = irregular || !stage_tables(*this);
  }
  if (is_irregular) {
    std::fill_n(windows, kTable, Window{});
    std::fill_n(tables, kTable, StagedTable{});
  }
  if (weight.qqq_scales && weight.depth > 0) {
    stage_table(*this, kTable, weight.qqq_scales, weight.depth / weight.qqq_group_size);
  } else if (weight.format == kMarlinSparse) {
    const int64_t rows = stage_inputs / kRunInputs;
    windows[kTable] =
        window_for({weight.table, weight.depth / kRunInputs, rows, kPositionsPitch,
                    across(kPartChannels, kPositionsPitch), down(stage_inputs, rows)});
  } else if (weight.format == kAqlm) {
    lookup_bytes = weight.table.width == kAqlmBookBytes ? 2 * kAqlmBookBytes : 0;
  } else if (is_ggml(weight.code)) {
    visit_ggml(weight.code, [&]<WeightCode kCode>() { lookup_bytes = grid_bytes<kCode>(); });
  }

  int end = 0;
  for (const Source source : {kCodes, kScales, kZeros, kOffsets, kTable}) {
    windows[source].offset = end;
    end += parts * windows[source].bytes;
  }
  stage_bytes = static_cast<int>(round_up(std::max(end, 1), alignof(SwizzledTile<8, kSlabBytes>)));
}

}  // namespace tilewright::cuda
