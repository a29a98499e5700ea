// Repacking unpacks a whole panel, and builds the words of the new format for its 16 channels.
#include "core/workspace.h"
#include "cpu/dispatch.h"
#include "cpu/simd/quads.h"
#include "cpu/threads.h"
#include "ops/quantized_linear/cpu/weight_reader.h"
#include "ops/quantized_linear/params.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {
namespace {

constexpr int64_t kWeightsPerWorker = 16384;

/// One vector of a panel's channels.
class Repacker {
 public:
  Repacker(const RepackWeightParams& params, const std::byte* quads, int64_t first_channel)
      : params_(params),
        quads_(quads),
        first_(first_channel),
        lanes_(std::min<int64_t>(kLanes, params.weight.channels - first_channel)),
        bits_(bits_of(params.weight.code)) {}

  void write_streams() const {
    const bool panels = holds_panels(params_.out_format, params_.out);
    U32 words{};
    for (int64_t input = 0; input < params_.weight.depth; ++input) {
      const int64_t bit = input * bits_;
      const U32 codes = codes_of(input);
      words |= codes << (panels && bits_ == 4 ? input % 4 * 8 + input % 8 / 4 * 4 : bit % 32);
      if (bit % 32 + bits_ < 32) continue;
      put_stream_words(bit / 32, words, panels);
      words = codes >> (32 - bit % 32);
    }
    const int64_t end = params_.weight.depth * bits_;
    if (end % 32 != 0) put_stream_words(end / 32, words, panels);
  }

  void write_marlin() const {
    const auto place = [&](int64_t channel, int64_t input) {
      return place_of(WeightFormat::kMarlin, bits_, channel, input);
    };
    int64_t lane_bits[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) lane_bits[lane] = place(first_ + lane, 0).bit;
    // A word has two neighbouring inputs and the two that are 8 further on.
    for (int64_t input = 0; input < params_.weight.depth; input += input % 8 == 6 ? 10 : 2) {
      U32 words{};
      for (const int step : {0, 1, 8, 9}) words |= codes_of(input + step) << place(0, step).bit;
      const Place own = place(0, input);
      for (int lane = 0; lane < kLanes; ++lane) {
        const int64_t bit = own.bit + lane_bits[lane];
        auto& word = reinterpret_cast<std::uint32_t*>(params_.out.row(own.row))[bit / 32];
        // Of two channels that share a word, the first has its low bits.
        word = (bit % 32 == 0 ? 0 : word) | words[lane] << bit % 32;
      }
    }
  }

 private:
  [[nodiscard]] TILEWRIGHT_INLINE U32 codes_of(int64_t input) const {
    const int64_t source = params_.weight.order ? params_.weight.order[input] : input;
    return load_quads(quads_ + source / 4 * kCacheLine) >> source % 4 * 8 & 255;
  }

  void put_stream_words(int64_t index, U32 words, bool panels) const {
    const ByteRows& out = params_.out;
    const int64_t panel_start = round_down(first_, kPanelWidth);
    if (params_.out_format == WeightFormat::kGptq) {
      store_words(out.row(index) + 4 * first_, I32(words), Tail{static_cast<int>(lanes_)});
    } else if (panels && panel_start + kPanelWidth <= params_.weight.channels) {
      store_quads(out.row(panel_start) + index * kCacheLine + 4 * (first_ - panel_start), words);
    } else {
      for (int64_t lane = 0; lane < lanes_; ++lane) {
        const std::uint32_t word = words[lane];
        std::memcpy(out.row(first_ + lane) + 4 * index, &word,
                    std::min<int64_t>(4, out.width - 4 * index));
      }
    }
  }

  const RepackWeightParams& params_;
  const std::byte* quads_;
  int64_t first_;
  int64_t lanes_;
  int bits_;
};

}  // namespace

template <>
void run(const RepackWeightParams& params) {
  // As unsigned codes, they unpack to their own bits. Only panels want int8 as its quads.
  WeightView weight = params.weight;
  if (bits_of(weight.code) == 4) weight.code = WeightCode::kUInt4;
  if (weight.code == WeightCode::kInt8 && !holds_panels(params.out_format, params.out))
    weight.code = WeightCode::kUInt8;
  const WeightReader reader(weight);
  const int workers = workers_for(weight.channels * weight.depth, kWeightsPerWorker);
  const int64_t panels = ceil_div(weight.channels, kPanelWidth);
  Workspace workspace;
  const auto quads =
      workspace.take_each<std::byte>(workers, round_up(weight.depth, kUnitInputs) * kPanelWidth);
  // `quantized_linear` shares panels out the same way, so a page is first touched by its reader.
  parallel_for(panels, workers, Schedule::kAffine, [&](int64_t panel, int worker) {
    OpenPanel own;
    own.open(weight, panel, std::min(panel + 1, panels - 1), {panel, panel + 1});
    reader.unpack(own, {0, weight.depth}, 0, quads[worker], nullptr);
    const int64_t first = panel * kPanelWidth;
    for (int64_t lane = 0; lane < std::min(kPanelWidth, weight.channels - first); lane += kLanes) {
      const Repacker repacker(params, quads[worker] + 4 * lane, first + lane);
      params.out_format == WeightFormat::kMarlin ? repacker.write_marlin()
                                                 : repacker.write_streams();
    }
    const int64_t end =
        panel + 1 < panels ? first + kPanelWidth : round_up(weight.channels, GroupTable::kTile);
    for (int64_t channel = first; channel < end; ++channel) {
      params.copy_groups(static_cast<int>(channel), {0, weight.group_count});
    }
  });
}

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
