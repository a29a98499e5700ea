#include "ops/quantized_linear/cpu/weight_reader.h"

#include "formats/weights/codes.h"
#include "ops/linear/cpu/blocking.h"
#include "ops/quantized_linear/cpu/row_reader.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {
namespace {

using enum WeightCode;
using enum WeightFormat;

bool in_rows(WeightFormat format) {
  return format == kRows || format == kPacked || format == kAqlm;
}

Quads quads_of(const WeightView& weight) {
  if (weight.code == kE4M3) return Quads::kE4M3;
  for (const WeightCode wide : {kInt8, kUInt8, kQ8_0, kIq4_Nl, kIq4_Xs}) {
    if (weight.code == wide) return Quads::kBytes;
  }
  return weight.format == kQqq || weight.zero >= 128 ? Quads::kBytes : Quads::kBytesBelow128;
}

/// `lines` may be the second half of `quads`.
template <bool kE2M1>
void expand_nibbles(std::byte* quads, const std::byte* lines, int64_t count, int64_t ahead) {
  for (; count > 0; --count, lines += kCacheLine, quads += 2 * kCacheLine) {
    prefetch(lines + ahead);
    for (int byte = 0; byte < kCacheLine; byte += sizeof(U32)) {
      const U32 words = load_quads(lines + byte);
      store_quads(quads + byte, quad_of_nibbles<kE2M1>(words, 0));
      store_quads(quads + byte + kCacheLine, quad_of_nibbles<kE2M1>(words, 1));
    }
  }
}

}  // namespace

WeightReader::WeightReader(const WeightView& weight)
    : weight_(weight),
      quads_(quads_of(weight)),
      group_size_(weight.group_count > 1 ? weight.group_size
                                         : round_up(weight.depth + 1, kUnitInputs)),
      shared_zero_(weight.zeros ? 0 : weight.zero),
      has_offsets_(weight.offsets) {
  if (is_ggml(weight.code)) {
    unpack_ = ggml_unpacker(weight.code);
    visit_code(weight.code, [&]<WeightCode kCode>() {
      group_size_ = Block<kCode>::kGroup;
      shared_zero_ = Block<kCode>::kZero;
      has_offsets_ = shared_zero_ == 0;
    });
  } else if (!holds_panels(weight.format, weight.codes)) {
    const bool streams = in_rows(weight.format) || weight.format == kGptq;
    unpack_ = streams ? stream_unpacker(weight) : tile_unpacker(weight);
  }
}

Quads WeightReader::packed_quads() const {
  if (weight_.code == kE2M1) return Quads::kE2M1Nibbles;
  return weight_.code == kUInt4 ? Quads::kNibbles : quads_;
}

int64_t WeightReader::panels_together() const {
  return in_rows(weight_.format) || weight_.format == kWna16 ? 0 : Blocking::kMaxPanels;
}

const std::byte* WeightReader::packed_panel(int64_t panel, Range inputs, std::byte* scratch) const {
  if ((panel + 1) * kPanelWidth <= weight_.channels) return packed_address(panel, inputs.begin);
  const int bits = bits_of(weight_.code);
  pack_channels(DType::kFloat32, scratch, rows_of_panel(weight_, panel, inputs.begin * bits / 8),
                ceil_div(inputs.size() * bits, 32));
  return scratch;
}

const std::byte* WeightReader::unpack(const Unpacking& job) const {
  const int64_t inputs = job.inputs.size();
  if (!is_packed()) {
    unpack_(job);
    // What pads the last quad could be NaN.
    if (quads_ == Quads::kE4M3 && inputs % 4 != 0) {
      for (int byte = 0; byte < kCacheLine; byte += sizeof(U32)) {
        std::byte* const last = job.quads + inputs / 4 * kCacheLine + byte;
        store_quads(last, load_quads(last) & ((1U << inputs % 4 * 8) - 1));
      }
    }
    return job.quads;
  }
  if (bits_of(weight_.code) == 8) return packed_panel(job.panel, job.inputs, job.quads);
  const int64_t count = ceil_div(inputs, 8);
  const std::byte* const lines =
      packed_panel(job.panel, job.inputs, job.quads + count * kCacheLine);
  const int64_t ahead = upcoming(job.panel, job.next_panel, job.inputs) - lines;
  (weight_.code == kE2M1 ? expand_nibbles<true> : expand_nibbles<false>)(job.quads, lines, count,
                                                                         ahead);
  return job.quads;
}

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
