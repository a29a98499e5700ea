// An exact, sorted top-k: a selection finds the cut, and a radix sort orders what is within it.
#pragma once

#include <array>
#include <numeric>
#include <utility>

#include "core/workspace.h"
#include "ops/sampling/cpu/select.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {

/// One worker's buffers.
class Ranker {
 public:
  Ranker(Scratch& scratch, int64_t max_count, int64_t max_wanted)
      : values_(scratch.take<float>(max_count + kLanes)),
        spare_(scratch.take<float>(max_count + kLanes)),
        entries_(scratch.take<Entry>(max_wanted)),
        sorted_(scratch.take<Entry>(max_wanted)) {}

  /// Writes the positions of the `wanted` least of `count` costs, which hold no NaN or -0.
  void rank(std::int32_t* positions, const float* costs, int64_t count, int64_t wanted) {
    std::copy_n(costs, count, values_);
    const Selection cut =
        select({values_, count}, spare_, static_cast<double>(wanted - 1),
               std::numeric_limits<float>::quiet_NaN(), [](F32 /*costs*/) { return splat(1.0F); });
    collect(costs, count, cut);
    for (int shift = 0; shift < 32; shift += kDigitBits) sort_by_digit(wanted, shift);
    for (int64_t i = 0; i < wanted; ++i) positions[i] = entries_[i].position;
  }

 private:
  static constexpr int kDigitBits = 8;

  struct Entry {
    std::uint32_t order;
    std::int32_t position;
  };

  // In order of position, which the stable sort then keeps among ties.
  void collect(const float* costs, int64_t count, const Selection& cut) {
    int64_t ties = cut.ties_within_budget + 1;
    Entry* next = entries_;
    vectorize<kLanes>(count, [&](int64_t first, auto lanes) {
      const F32 values =
          fill_rest(load(costs + first, lanes), lanes, std::numeric_limits<float>::quiet_NaN());
      unsigned chosen = lanes_above(splat(cut.value), values);
      for (unsigned tied = lanes_equal(splat(cut.value), values); tied != 0 && ties > 0; --ties) {
        chosen |= tied & -tied;
        tied &= tied - 1;
      }
      for (; chosen != 0; chosen &= chosen - 1) {
        const auto position = static_cast<std::int32_t>(first + std::countr_zero(chosen));
        const auto bits = std::bit_cast<std::int32_t>(costs[position]);
        *next++ = {bits ^ (bits >> 31 | 0x80000000U), position};
      }
    });
  }

  void sort_by_digit(int64_t count, int shift) {
    std::array<std::uint32_t, 1 << kDigitBits> starts{};
    const auto start_of = [&](const Entry& entry) -> std::uint32_t& {
      return starts[(entry.order >> shift) % starts.size()];
    };
    for (int64_t i = 0; i < count; ++i) ++start_of(entries_[i]);
    if (std::cmp_equal(start_of(entries_[0]), count)) return;
    std::exclusive_scan(starts.begin(), starts.end(), starts.begin(), 0U);
    for (int64_t i = 0; i < count; ++i) sorted_[start_of(entries_[i])++] = entries_[i];
    std::swap(entries_, sorted_);
  }

  float* values_;
  float* spare_;
  Entry* entries_;
  Entry* sorted_;
};

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
