// Weighted radix selection across a cluster. Top-k is a selection by count and top-p one by
// probability, so neither sorts: each round cuts a range of logits into bins and keeps one.
//
// Weights are integers, so the order in which threads add them cannot change a sum.
#pragma once

#include "cuda/cluster.cuh"

namespace tilewright::cuda {

using Mass = unsigned long long;

/// Where, from the largest logit down, the weights first add up to what was needed.
struct Cut {
  float logit;
  /// If some of the entries equal to `logit` were not needed: how many, and of how many.
  unsigned spare_ties;
  unsigned ties;
};

/// The shared memory of selections. Blocks have a thread for each bin.
class Selector {
 public:
  static constexpr int kBinBits = 10;
  static constexpr int kBins = 1 << kBinBits;

  /// Call this, and then synchronise the block, before the first selection.
  TILEWRIGHT_DEVICE void clear() { bins_[0][threadIdx.x] = {}; }

  /// All threads of the cluster call this. `for_each(floor, add)` calls `add(logit, weight)` for
  /// this thread's entries from `floor` up; they are finite and never -0. If those from `lowest` to
  /// `highest` weigh less than `need`, the cut is `lowest`. `round` counts on from call to call.
  template <class ForEach>
  TILEWRIGHT_DEVICE Cut select(float lowest, float highest, Mass need, unsigned& round,
                               const ForEach& for_each) {
    unsigned low = key_of(lowest + 0.0F);
    unsigned span = key_of(highest) - low;
    while (true) {
      const int shift = max(32 - __clz(static_cast<int>(span)) - kBinBits, 0);
      Bin* const bins = bins_[round % 2];
      for_each(logit_of(low), [&](float logit, Mass weight) {
        if (const unsigned offset = key_of(logit) - low; offset <= span) {
          bins[kBins - 1 - (offset >> shift)].add(weight);
        }
      });
      const Choice choice = choose(round++ % 2, need);
      if (choice.count == 0) return {logit_of(low), 0};
      const unsigned start = (kBins - 1 - choice.bin) << shift;
      low += start;
      span = min(span - start, (1U << shift) - 1);
      need -= choice.mass_before;
      if (choice.count == 1 || need == choice.mass) return {logit_of(low), 0};
      if (span == 0) {
        const Mass each = choice.mass / choice.count;
        return {logit_of(low), static_cast<unsigned>((choice.mass - need) / each), choice.count};
      }
    }
  }

 private:
  struct alignas(16) Bin {
    unsigned low_mass;
    unsigned high_mass;
    unsigned count;

    [[nodiscard]] TILEWRIGHT_DEVICE Mass mass() const { return Mass{high_mass} << 32 | low_mass; }

    // In two halves, because shared memory has no native 64-bit atomic.
    TILEWRIGHT_DEVICE void add(Mass weight) {
      const auto low = static_cast<unsigned>(weight);
      const bool carries = atomicAdd(&low_mass, low) + low < low;
      const auto high = static_cast<unsigned>(weight >> 32) + (carries ? 1 : 0);
      if (high != 0) atomicAdd(&high_mass, high);
      atomicAdd(&count, 1);
    }
  };

  struct Choice {
    Mass mass_before;
    Mass mass;
    unsigned bin;
    unsigned count;
  };

  /// Orders floats as unsigned integers.
  TILEWRIGHT_DEVICE static unsigned key_of(float logit) {
    const int bits = __float_as_int(logit);
    return bits ^ (bits >> 31 | 0x80000000U);
  }
  TILEWRIGHT_DEVICE static float logit_of(unsigned key) {
    return __uint_as_float(key >= 0x80000000U ? key ^ 0x80000000U : ~key);
  }

  // The bin in which `need` is met: first the group of 32 bins, and then the bin in that group.
  TILEWRIGHT_DEVICE Choice choose(unsigned side, Mass need) {
    __syncthreads();
    const Mass group_mass = sum_over(bins_[side][threadIdx.x].mass());
    if (lane_index() == 0) group_masses_[side][threadIdx.x / kWarp] = group_mass;
    sync_cluster();
    bins_[1 - side][threadIdx.x] = {};  // Every block has read those by now.
    if (threadIdx.x < kWarp) {
      Mass mass = 0;
      for_each_copy(group_masses_[side][threadIdx.x], [&](int, Mass part) { mass += part; });
      const Mass through = running_sum(mass);
      const int group = first_lane_where(through >= need);
      Choice own{.bin = max(group, 0) * kWarp + threadIdx.x};
      for_each_copy(bins_[side][own.bin], [&](int, const Bin& part) {
        own.mass += part.mass();
        own.count += part.count;
      });
      own.mass_before = from_lane(through - mass, group) + running_sum(own.mass) - own.mass;
      const int lane = first_lane_where(own.mass_before + own.mass >= need);
      if (lane_index() == max(lane, 0)) choice_ = group < 0 ? Choice{} : own;
    }
    __syncthreads();
    return choice_;
  }

  Bin bins_[2][kBins];  // From the largest logits down.
  Mass group_masses_[2][kWarp];
  Choice choice_;
};

}  // namespace tilewright::cuda
