// One warp's consecutive share of a row of logits. If it fits in registers it stays there, as usual
// vocabularies do in a full cluster. Otherwise each pass reads it again, from cache.
#pragma once

#include <cfloat>

#include "cuda/chunk.cuh"
#include "cuda/warp.cuh"

namespace tilewright::cuda {

inline constexpr int kLogitsThatFit = 20 * kWarp;

template <class T, bool kFits>
class LogitShare {
 public:
  static constexpr int kCount = 4;

  /// `warps` is a power of two.
  TILEWRIGHT_DEVICE LogitShare(const T* logits, int vocabulary, int warps, int warp)
      : logits_(logits) {
    const auto steps = static_cast<unsigned>(vocabulary + kStep - 1) / kStep;
    const int bits = 31 - __clz(warps);
    begin_ = static_cast<int>(steps * warp >> bits) * kStep;
    end_ = min(static_cast<int>(steps * (warp + 1) >> bits) * kStep, vocabulary);
    if constexpr (kFits) load(kept_, begin_);
    float peak = -kInfinity;
    for_each_chunk([&](int, const Values<kCount>& raw) { peak = fmaxf(peak, largest(raw)); });
    peak_ = cleaned(peak);
  }

  /// NaN becomes -inf, +inf the largest finite value, and -0 becomes 0.
  TILEWRIGHT_DEVICE static float cleaned(float raw) {
    return fminf(fmaxf(raw, -kInfinity), FLT_MAX) + 0.0F;
  }

  /// This lane's largest logit.
  [[nodiscard]] TILEWRIGHT_DEVICE float peak() const { return peak_; }

  /// How many of the share's logits there are from `token` on.
  [[nodiscard]] TILEWRIGHT_DEVICE int count_from(int token) const { return end_ - token; }

  /// Calls `visit(token, raw)` in every lane, for the lane's chunk of each step in turn. Logits
  /// past the share's end are -inf.
  template <class Visit>
  TILEWRIGHT_DEVICE void for_each_chunk(const Visit& visit) const {
    for_each_batch([&](const Batch& batch, int token) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) visit(token + i * kStep, batch[i]);
    });
  }

  /// The same, but only for steps in which some lane has a logit from the finite `floor` up.
  template <class Visit>
  TILEWRIGHT_DEVICE void for_each_step_from(float floor, const Visit& visit) const {
    for_each_batch([&](const Batch& batch, int first) {
      for (unsigned hits = __reduce_or_sync(kAllLanes, reaching(batch, floor)); hits != 0;) {
        const int step = (__ffs(static_cast<int>(hits)) - 1) / kCount;
        hits &= ~0U << (step + 1) * kCount;
        const int token = first + step * kStep;
        visit(token, padded(load_chunk<kCount>(logits_ + token, count_from(token)), token));
      }
    });
  }

  /// Calls `visit(token, logit)` for this lane's logits from the finite `floor` up. They are few,
  /// and reading them again keeps this to one copy of `visit`.
  template <class Visit>
  TILEWRIGHT_DEVICE void for_each_from(float floor, const Visit& visit) const {
    if (peak_ < floor) return;
    for_each_batch([&](const Batch& batch, int first) {
      for (unsigned hits = reaching(batch, floor); hits != 0; hits &= hits - 1) {
        const int index = __ffs(static_cast<int>(hits)) - 1;
        const int token = first + index / kCount * kStep + index % kCount;
        visit(token, cleaned(static_cast<float>(logits_[token])));
      }
    });
  }

 private:
  static constexpr int kStep = kCount * kWarp;
  static constexpr int kBatch = kLogitsThatFit / kStep;
  using Batch = Values<kCount>[kBatch];

  TILEWRIGHT_DEVICE static float largest(const Values<kCount>& raw) {
    return fmaxf(fmaxf(raw[0], raw[1]), fmaxf(raw[2], raw[3]));
  }

  TILEWRIGHT_DEVICE void load(Batch& batch, int first) const {
    const int token = first + lane_index() * kCount;
    Chunk<T, kCount> chunks[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      chunks[i] = load_chunk<kCount>(logits_ + token + i * kStep, count_from(token + i * kStep));
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) batch[i] = padded(chunks[i], token + i * kStep);
  }

  [[nodiscard]] TILEWRIGHT_DEVICE Values<kCount> padded(Chunk<T, kCount> chunk, int token) const {
    const Values<kCount> raw = decode(chunk);
    return generate<kCount>([&](int i) { return i < count_from(token) ? raw[i] : -kInfinity; });
  }

  // A bit for each logit of the batch.
  TILEWRIGHT_DEVICE static unsigned reaching(const Batch& batch, float floor) {
    unsigned hits = 0;
#pragma unroll
    for (int i = 0; i < kBatch * kCount; ++i)
      hits |= batch[i / kCount][i % kCount] >= floor ? 1U << i : 0;
    return hits;
  }

  // Calls `visit(batch, the token of this lane's first logit)`.
  template <class Visit>
  TILEWRIGHT_DEVICE void for_each_batch(const Visit& visit) const {
    if constexpr (kFits) {
      visit(kept_, begin_ + lane_index() * kCount);
    } else {
#pragma unroll 1
      for (int first = begin_; first < end_; first += kBatch * kStep) {
        Batch batch;
        load(batch, first);
        visit(batch, first + lane_index() * kCount);
      }
    }
  }

  const T* logits_;
  int begin_;
  int end_;
  float peak_;
  Batch kept_;
};

}  // namespace tilewright::cuda
