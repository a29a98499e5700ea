#include "ops/quantized_linear/cpu/row_reader.h"
#include "ops/quantized_linear/strips.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {
namespace {

/// GPTQ's words already have a channel in each column.
template <class Lanes>
struct GptqRun : QuadLanes {
  const std::byte* first;
  int64_t stride;
  int64_t last_row;
  Lanes lanes;

  [[nodiscard]] TILEWRIGHT_INLINE U32 word(int offset) const {
    const int64_t row = kIsFull<Lanes> ? offset / 4 : std::min<int64_t>(offset / 4, last_row);
    return U32(load_words(first + row * stride, lanes));
  }
};

template <WeightCode kCode>
[[gnu::flatten]] void unpack_gptq(const Unpacking& job) {
  constexpr int kBits = bits_of(kCode);
  const WeightView& weight = job.weight;
  const int64_t stride = weight.codes.stride;
  Prefetcher ahead = job.ahead;
  const int64_t rows = ceil_div(job.inputs.size() * kBits, 32);
  const int64_t channels = weight.channels - job.panel * kPanelWidth;
  const std::byte* first = weight.codes.row(job.inputs.begin / 32 * kBits) + job.panel * kCacheLine;
  std::byte* quads = job.quads;
  for (int64_t row = 0; row < rows;
       row += kBits, first += kBits * stride, quads += kRunQuads * kCacheLine) {
    ahead.advance(kBits);
    for (int part = 0; part < kPanelParts; ++part) {
      const auto unpack = [&]<class Lanes>(Lanes lanes) {
        const GptqRun<Lanes> run{{}, first + part * sizeof(U32), stride, rows - row - 1, lanes};
        store_run<Block<kCode>>(Block<kCode>::decode(run, 0), 0, part, quads, nullptr);
      };
      const int present =
          static_cast<int>(std::clamp<int64_t>(channels - part * kLanes, 0, kLanes));
      present == kLanes&& row + kBits <= rows ? unpack(Full{}) : unpack(Tail{present});
    }
  }
}

}  // namespace

void unpack_bytes_in_floats(const Unpacking& job) {
  constexpr int64_t kBytes = kUnitInputs / 2;
  alignas(kCacheLine) std::byte bytes[kPanelWidth][kBytes] = {};
  const WeightView unit{.channels = kPanelWidth, .codes = {bytes[0], kBytes, kBytes}};
  const ChannelRows rows = rows_of_panel(job.weight, job.panel, 0);
  Prefetcher ahead = job.ahead;
  std::byte* quads = job.quads;
  for (int64_t first = job.inputs.begin; first < job.inputs.end; first += kUnitInputs) {
    const int64_t inputs = std::min(kUnitInputs, job.inputs.end - first);
    for (int channel = 0; channel < kPanelWidth; ++channel) {
      const float* const values = reinterpret_cast<const float*>(rows[channel]) + first / 2;
      vectorize<kLanes>(ceil_div(inputs, 2), [&](int64_t i, auto lanes) {
        store_bytes(bytes[channel] + i, round_to_integers(load(values + i, lanes)) & 0xFF, Full{});
      });
      ahead.advance(kBytes * sizeof(float) / kCacheLine);
    }
    unpack_rows<Block<WeightCode::kUInt4>>({unit, 0, {0, inputs}, quads, nullptr, {bytes[0]}});
    quads += panel_bytes(DType::kUInt8, kUnitInputs);
  }
}

[[gnu::flatten]] void unpack_strips(const Unpacking& job) {
  constexpr int64_t kBytes = kPanelWidth * kStripBytes;
  const ByteRows codes = job.weight.codes;
  const std::byte* source = codes.row(job.inputs.begin / kStripBytes) + job.panel * kBytes;
  const int64_t ahead = job.ahead.address - source;
  std::byte* quads = job.quads;
  for (int64_t left = job.inputs.size(); left > 0; left -= kStripBytes) {
    alignas(kCacheLine) std::byte block[kBytes];
    TILEWRIGHT_UNROLL
    for (int64_t byte = 0; byte < kBytes; byte += sizeof(U32)) {
      if (byte % kCacheLine == 0) prefetch(source + ahead + byte);
      store_quads(block + byte, load_quads(source + byte) ^ 0x80808080U);
    }
    transpose_block<std::uint32_t, kStripBytes>(quads, block);
    source += codes.stride;
    quads += kBytes;
  }
}

Unpacker stream_unpacker(const WeightView& weight) {
  using enum WeightCode;
  const bool gptq = weight.format == WeightFormat::kGptq;
  switch (weight.code) {
    case kInt8:
      return &unpack_rows<Block<kInt8>>;
    case kInt4:
      return &unpack_rows<Block<kInt4>>;
    case kE2M1:
      return &unpack_rows<Block<kE2M1>>;
    case kUInt2:
      return &unpack_gptq<kUInt2>;
    case kUInt3:
      return &unpack_gptq<kUInt3>;
    case kUInt4:
      return gptq ? &unpack_gptq<kUInt4> : &unpack_rows<Block<kUInt4>>;
    default:
      return gptq ? &unpack_gptq<kUInt8> : &unpack_rows<Block<kUInt8>>;
  }
}

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
