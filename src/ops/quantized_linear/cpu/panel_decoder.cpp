#include "ops/quantized_linear/cpu/panel_decoder.h"

#include "cpu/convert.h"
#include "ops/quantized_linear/cpu/row_reader.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {
namespace {

/// One group's constants, for one vector of channels.
struct Dequantizer {
  F32 scale;
  F32 zero;  // Plus `kIntegerAligner`.
  F32 offset;

  template <bool kE4M3, int kByte>
  [[nodiscard]] TILEWRIGHT_INLINE F32 weight(U32 quad) const {
    if constexpr (kE4M3) return e4m3_of_quads(quad, kByte) * kQuickLoadGain<Float8E4M3> * scale;
    return fma(aligned_byte<kByte>(quad) - zero, scale, offset);
  }
};

struct Decoding {
  std::byte* target;
  const std::byte* quads;
  Range inputs;
  const WeightReader& reader;
  const SpanWeights* table;
  int64_t first_group;

  [[nodiscard]] TILEWRIGHT_INLINE Dequantizer of_group(int64_t group, int part) const {
    const SpanWeights& own = table[group - first_group];
    const int lane = part * kLanes;
    const F32 zero = reader.view().zeros ? load(own.zero + lane)
                                         : splat(static_cast<float>(reader.shared_zero()));
    return {load(own.scale + lane), zero + kIntegerAligner,
            reader.has_offsets() ? load(own.offset + lane) : F32{}};
  }

  /// `of_byte(i)` is the `Dequantizer` of the quad's input i.
  template <class T, bool kE4M3, class OfByte>
  static TILEWRIGHT_INLINE void decode_quad(std::byte* lines, U32 codes, const OfByte& of_byte) {
    const F32 weights[] = {
        of_byte(0).template weight<kE4M3, 0>(codes), of_byte(1).template weight<kE4M3, 1>(codes),
        of_byte(2).template weight<kE4M3, 2>(codes), of_byte(3).template weight<kE4M3, 3>(codes)};
    TILEWRIGHT_UNROLL
    for (std::size_t i = 0; i < sizeof(T); ++i) {
      const I32 line = sizeof(T) == 4
                           ? I32(weights[i])
                           : to_bfloat16_pairs({weights[2 * i % 4], weights[2 * i % 4 + 1]});
      store_words(lines + i * kCacheLine, line, Full{});
    }
  }
};

/// For groups of whole quads.
template <class T, bool kE4M3>
[[gnu::flatten]] void decode_groups(const Decoding job) {
  const int64_t size = job.reader.group_size();
  const int64_t end = ceil_div(job.inputs.size(), 4);
  int64_t quad = 0;
  for (int64_t group = job.first_group; quad < end; ++group) {
    const int64_t stop = std::min(((group + 1) * size - job.inputs.begin) / 4, end);
    for (int part = 0; part < kPanelParts; ++part) {
      const Dequantizer own = job.of_group(group, part);
      for (int64_t offset = quad * kCacheLine; offset < stop * kCacheLine; offset += kCacheLine) {
        Decoding::decode_quad<T, kE4M3>(job.target + offset * sizeof(T) + part * sizeof(U32),
                                        load_quads(job.quads + offset + part * sizeof(U32)),
                                        [&](int) { return own; });
      }
    }
    quad = stop;
  }
}

template <class T, bool kE4M3>
[[gnu::flatten]] void decode_inputs(const Decoding job) {
  const Integers named = job.reader.view().groups;
  const auto size = static_cast<unsigned>(job.reader.group_size());
  for (int64_t quad = 0; 4 * quad < job.inputs.size(); ++quad) {
    int64_t groups[4];
    TILEWRIGHT_UNROLL
    for (int i = 0; i < 4; ++i) {
      const auto input =
          static_cast<unsigned>(std::min(job.inputs.begin + 4 * quad + i, job.inputs.end - 1));
      groups[i] = named ? named[input] : input / size;
    }
    for (int part = 0; part < kPanelParts; ++part) {
      Decoding::decode_quad<T, kE4M3>(
          job.target + quad * kCacheLine * sizeof(T) + part * sizeof(U32),
          load_quads(job.quads + quad * kCacheLine + part * sizeof(U32)),
          [&](int i) { return job.of_group(groups[i], part); });
    }
  }
}

/// `count` codes of a row, each the sum of a vector from every codebook.
template <class T, class Code>
[[gnu::flatten]] void sum_codebooks(T* target, const Code* codes, int64_t count,
                                    const ByteRows books) {
  constexpr int kBooks = 2 / sizeof(Code);
  constexpr int kCodes = kLanes / kAqlmInputs;
  const auto sum = [&](int64_t first, int64_t last) {
    const auto entries = [&](int book) {
      const auto at = [&](int64_t index) {
        return books.row(book) + codes[index * kBooks + book] * (2 * kAqlmInputs);
      };
      return from_float16(load_eight_halves_each(at(first), at(last)));
    };
    store(target + first * kAqlmInputs,
          kBooks == 1 ? entries(0) : entries(0) + entries(kBooks - 1));
  };
  int64_t index = 0;
  for (; index + kCodes <= count; index += kCodes) sum(index, index + kCodes - 1);
  if (index < count) sum(index, index);
}

}  // namespace

PanelDecoder::PanelDecoder(const WeightReader& reader, DType dtype, int64_t max_inputs, int workers,
                           int64_t slots, Scratch& scratch)
    : reader_(reader),
      dtype_(dtype),
      mx_widener_(reader.mx_widener(dtype)),
      table_size_(reader.view().groups ? reader.view().group_count
                                       : max_inputs / reader.group_size() + 2),
      scratch_(scratch.take_each<std::byte>(
          workers, kPanelWidth * spread_stride(max_inputs * sizeof(float)))),
      tables_(scratch.take_each<SpanWeights>(workers,
                                             table_size_ * (reader.view().groups ? slots : 1))) {}

Unpacked PanelDecoder::decode(std::byte* target, const OpenPanel& panel, Range inputs, int64_t rows,
                              int64_t slot, int worker) const {
  const WeightView& weight = reader_.view();
  if (weight.format == WeightFormat::kAqlm) {
    look_up_codebooks(target, panel, inputs, worker);
    return {target, target, 0};
  }
  SpanWeights* const table = tables_[worker] + (weight.groups ? slot * table_size_ : 0);
  const int64_t size = reader_.group_size();
  const Range groups = weight.groups ? Range{0, inputs.begin == 0 ? weight.group_count : 0}
                                     : Range{inputs.begin / size, ceil_div(inputs.end, size)};
  if (!is_ggml(weight.code)) panel.groups.load(table, groups);
  if (mx_widener_ != nullptr) {
    const Unpacked packed = reader_.packed_panel(panel, inputs, scratch_[worker]);
    if (mx_widener_(target, packed.panel, inputs.size(), table))
      return {target, packed.upcoming, packed.upcoming_bytes};
  }
  const Unpacked unpacked = reader_.unpack(panel, inputs, rows, scratch_[worker], table);
  if (reader_.scales_after_sum()) fill(table->scale, kPanelWidth, 1.0F);

  const Decoding job = {.target = target,
                        .quads = unpacked.panel,
                        .inputs = inputs,
                        .reader = reader_,
                        .table = table,
                        .first_group = groups.begin};
  const auto decode_to = [&]<class T>() {
    const bool e4m3 = reader_.quads() == Quads::kE4M3;
    if (weight.groups || size % 4 != 0)
      return e4m3 ? decode_inputs<T, true>(job) : decode_inputs<T, false>(job);
    e4m3 ? decode_groups<T, true>(job) : decode_groups<T, false>(job);
  };
  dtype_ == DType::kFloat32 ? decode_to.operator()<float>() : decode_to.operator()<BFloat16>();
  return {target, unpacked.upcoming, unpacked.upcoming_bytes};
}

void PanelDecoder::look_up_codebooks(std::byte* target, const OpenPanel& panel, Range inputs,
                                     int worker) const {
  const WeightView& weight = reader_.view();
  const int64_t count = inputs.size() / kAqlmInputs;
  const int64_t offset = inputs.begin / kAqlmInputs * 2;
  const bool one_book = weight.table.width > int64_t{256} * kAqlmInputs * 2;
  ChannelRows rows = rows_of_panel(weight, panel.index, offset);
  std::byte* row = scratch_[worker];
  Prefetcher ahead = reader_.ahead_of(panel, inputs);
  for (const std::byte*& codes : rows) {
    for (int64_t byte = 0; byte < 2 * count; byte += kCacheLine) ahead.advance(1);
    const auto sum = [&](auto* values) {
      one_book ? sum_codebooks(values, reinterpret_cast<const std::uint16_t*>(codes), count,
                               weight.table)
               : sum_codebooks(values, reinterpret_cast<const std::uint8_t*>(codes), count,
                               weight.table);
    };
    dtype_ == DType::kFloat32 ? sum(reinterpret_cast<float*>(row))
                              : sum(reinterpret_cast<BFloat16*>(row));
    codes = row;
    row += spread_stride(inputs.size() * size_of(dtype_));
  }
  pack_channels(dtype_, target, rows, inputs.size());
}

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
