#include "ops/quantized_linear/cpu/weight_reader.h"

#include "formats/weights/codes.h"
#include "ops/linear/cpu/blocking.h"
#include "ops/quantized_linear/cpu/row_reader.h"
#include "ops/quantized_linear/strips.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {
namespace {

using enum WeightCode;
using enum WeightFormat;

/// Reading this much of each row makes up for the page-table walk that comes with it.
constexpr int64_t kBytesPerRow = 1024;
/// Unpacking takes about as long as multiplying this many rows.
constexpr int64_t kRowsLikeUnpacking = 4;

Quads quads_of(const WeightView& weight) {
  if (weight.code == kE4M3) return Quads::kE4M3;
  for (const WeightCode wide : {kInt8, kUInt8, kQ8_0, kIq4_Nl, kIq4_Xs}) {
    if (weight.code == wide) return Quads::kBytes;
  }
  // A sparse matrix fills its gaps with the zero, whatever that is.
  if (weight.format == kQqq || (weight.format == kMarlinSparse && weight.zero >= 32))
    return Quads::kBytes;
  const bool larger = weight.code == kQ6_K || weight.code >= kIq2_Xxs;
  return larger ? Quads::kBytesBelow128 : Quads::kBytesBelow32;
}

/// `lines` may be the second half of `quads`.
template <bool kE2M1>
void expand_nibbles(std::byte* quads, const std::byte* lines, int64_t count) {
  for (; count > 0; --count, lines += kCacheLine, quads += 2 * kCacheLine) {
    for (int byte = 0; byte < kCacheLine; byte += sizeof(U32)) {
      const U32 words = load_quads(lines + byte);
      store_quads(quads + byte, quad_of_nibbles<kE2M1>(words, 0));
      store_quads(quads + byte + kCacheLine, quad_of_nibbles<kE2M1>(words, 1));
    }
  }
}

/// What completes the last quad could be NaN.
void clear_padding(std::byte* quads, int64_t inputs) {
  for (int byte = 0; byte < kCacheLine && inputs % 4 != 0; byte += sizeof(U32)) {
    std::byte* const last = quads + inputs / 4 * kCacheLine + byte;
    store_quads(last, load_quads(last) & ((1U << inputs % 4 * 8) - 1));
  }
}

}  // namespace

WeightReader::WeightReader(const WeightView& weight)
    : weight_(weight),
      quads_(quads_of(weight)),
      group_size_(weight.group_count > 1 ? weight.group_size
                                         : round_up(weight.depth + 1, kUnitInputs)),
      unit_bytes_(kUnitInputs / 8 * (weight.format == kAqlm ? 2 : bits_of(weight.code)) /
                  (weight.format == kMarlinSparse ? 2 : 1)),
      shared_zero_(weight.zeros ? 0 : weight.zero),
      has_offsets_(weight.offsets) {
  if (is_ggml(weight.code)) {
    unpack_ = ggml_unpacker(weight.code);
    visit_code(weight.code, [&]<WeightCode kCode>() {
      group_size_ = Block<kCode>::kGroup;
      unit_bytes_ = kUnitInputs / Block<kCode>::kInputs * Block<kCode>::kBytes;
      shared_zero_ = Block<kCode>::kZero;
      has_offsets_ = shared_zero_ == 0;
    });
  } else if (weight.float_dtype == DType::kFloat32) {
    unpack_ = &unpack_bytes_in_floats;
    unit_bytes_ *= sizeof(float);
  } else if (weight.format == kRowStrips) {
    unpack_ = &unpack_strips;
  } else if (!holds_panels(weight.format, weight.codes)) {
    const bool streams = is_in_rows() || weight.format == kGptq;
    unpack_ = streams ? stream_unpacker(weight) : tile_unpacker(weight);
  }
}

Quads WeightReader::packed_quads() const {
  if (weight_.code == kE2M1) return Quads::kE2M1Nibbles;
  return weight_.code == kUInt4 ? Quads::kNibbles : quads_;
}

MxWidener WeightReader::mx_widener(DType left) const {
  const bool is_mx = is_packed() && weight_.code == kE2M1 &&
                     weight_.scales.dtype == DType::kUInt8 && group_size_ == kMxGroupSize &&
                     !weight_.groups;
  return is_mx ? select_mx_widener(left) : nullptr;
}

bool WeightReader::is_in_rows() const {
  if (weight_.format == kPacked) return !holds_panels(kPacked, weight_.codes);
  return weight_.format == kRows || weight_.format == kAqlm;
}

int64_t WeightReader::panels_together() const {
  if (is_in_rows() || is_packed() || weight_.format == kWna16) return 0;
  const int64_t each = std::max<int64_t>(weight_.codes.width * kPanelWidth / weight_.channels, 1);
  return std::clamp<int64_t>(std::bit_floor<std::uint64_t>(kBytesPerRow / each), 16,
                             Blocking::kMaxPanels);
}

Prefetcher WeightReader::ahead_of(const OpenPanel& panel, Range inputs) const {
  const ByteRows& codes = weight_.codes;
  const auto in_rectangle = [&](const std::byte* corner, int64_t width, int64_t offset) {
    return Prefetcher{.address = corner + offset / width * codes.stride + offset % width,
                      .left = width - offset % width,
                      .width = width,
                      .stride = codes.stride,
                      .step = kCacheLine};
  };
  if (is_in_rows())
    return in_rectangle(codes.row(panel.next * kPanelWidth) + panel.next_offset, codes.width,
                        bytes_of(inputs.begin));

  const bool goes_on = inputs.end < weight_.depth;
  const int64_t index = goes_on ? panel.index : panel.next;
  const int64_t input = goes_on ? inputs.end : 0;
  const int64_t offset = goes_on ? 0 : panel.next_offset;
  if (is_packed() || weight_.format == kWna16) {
    return {
        .address = codes.row(is_packed() ? index * kPanelWidth : index) + bytes_of(input) + offset,
        .step = kCacheLine};
  }
  if (weight_.format == kRowStrips) {
    return {.address = codes.row(input / kStripBytes) + index * kPanelWidth * kStripBytes + offset,
            .step = kCacheLine};
  }
  // Each of the neighbours takes its share of the rows that they will read next.
  const int64_t own = panel.index - panel.neighbours.begin;
  const Place corner = place_of(weight_.format, bits_of(weight_.code),
                                std::max<int64_t>(index - own, 0) * kPanelWidth,
                                weight_.format == kMarlinSparse ? input / 2 : input);
  return in_rectangle(
      codes.row(corner.row) + corner.bit / 8 + offset,
      ceil_div(codes.width * kPanelWidth * panel.neighbours.size(), weight_.channels),
      own * bytes_of(inputs.size()));
}

Unpacked WeightReader::packed_panel(const OpenPanel& panel, Range inputs,
                                    std::byte* scratch) const {
  Unpacked result = {weight_.codes.row(panel.index * kPanelWidth) + bytes_of(inputs.begin),
                     ahead_of(panel, inputs).address, bytes_of(inputs.size())};
  if ((panel.index + 1) * kPanelWidth <= weight_.channels) return result;
  const int bits = bits_of(weight_.code);
  pack_channels(DType::kFloat32, scratch,
                rows_of_panel(weight_, panel.index, inputs.begin * bits / 8),
                ceil_div(inputs.size() * bits, 32));
  result.panel = scratch;
  return result;
}

Unpacked WeightReader::unpack(const OpenPanel& panel, Range inputs, int64_t rows,
                              std::byte* scratch, SpanWeights* spans) const {
  if (is_packed()) {
    if (bits_of(weight_.code) == 8) return packed_panel(panel, inputs, scratch);
    const int64_t count = ceil_div(inputs.size(), 8);
    Unpacked result = packed_panel(panel, inputs, scratch + count * kCacheLine);
    (weight_.code == kE2M1 ? expand_nibbles<true> : expand_nibbles<false>)(scratch, result.panel,
                                                                           count);
    result.panel = scratch;
    return result;
  }
  // Memory should never be idle, so the unpacker and the product each prefetch for their share of
  // the time. A product can only follow a straight line.
  Prefetcher ahead = ahead_of(panel, inputs);
  if (panels_together() == 0)
    ahead.step = kCacheLine * kRowsLikeUnpacking / (kRowsLikeUnpacking + rows);
  unpack_({weight_, panel.index, inputs, scratch, spans, ahead});
  if (quads_ == Quads::kE4M3) clear_padding(scratch, inputs.size());
  const int64_t bytes = bytes_of(inputs.size());
  const int64_t done = bytes * ahead.step / kCacheLine;
  return {scratch, done < bytes ? ahead.address + done : scratch, bytes - done};
}

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
