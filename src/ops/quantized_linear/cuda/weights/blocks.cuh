// The `Reader`s through which the shared decoders see a block in shared memory.
#pragma once

#include <numeric>

#include "formats/weights/codes.h"
#include "ops/quantized_linear/cuda/weights/stage.cuh"

namespace tilewright::cuda {

/// As `visit_code`, by halving: it is in the main loop, where each branch counts.
template <int kFirst = static_cast<int>(WeightCode::kQ4_0),
          int kLast = static_cast<int>(WeightCode::kIq4_Xs), class Function>
constexpr void visit_ggml(WeightCode code, const Function& function) {
  constexpr int kMiddle = (kFirst + kLast) / 2;
  if constexpr (kFirst == kLast) {
    function.template operator()<static_cast<WeightCode>(kFirst)>();
  } else if (static_cast<int>(code) <= kMiddle) {
    visit_ggml<kFirst, kMiddle>(code, function);
  } else {
    visit_ggml<kMiddle + 1, kLast>(code, function);
  }
}

template <WeightCode kCode>
inline constexpr int kBlockAlignment = std::gcd(Block<kCode>::kBytes, kVectorBytes);

/// Calls `function` with the grid that `kCode` looks its weights up in, if it has one.
TILEWRIGHT_ANY_CALLEE
template <WeightCode kCode, class Function>
TILEWRIGHT_INLINE void with_grid(const Function& function) {
  using enum WeightCode;
  if constexpr (kCode == kIq1_S || kCode == kIq1_M) function(kIq1Grid);
  if constexpr (kCode == kIq2_Xxs) function(kIq2XxsGrid);
  if constexpr (kCode == kIq2_Xs) function(kIq2XsGrid);
  if constexpr (kCode == kIq2_S) function(kIq2SGrid);
  if constexpr (kCode == kIq3_Xxs) function(kIq3XxsGrid);
  if constexpr (kCode == kIq3_S) function(kIq3SGrid);
}

template <WeightCode kCode>
int grid_bytes() {
  int bytes = 0;
  with_grid<kCode>([&](const auto& grid) { bytes = sizeof(grid); });
  return bytes;
}

/// Copies the weight's grid or codebooks to the start of shared memory, where scattered reads cost
/// least.
TILEWRIGHT_DEVICE void load_lookup(const StagedWeight& weight, int thread, int threads) {
  const WeightView& view = weight.view;
  const std::byte* grid = nullptr;
  visit_ggml(view.code, [&]<WeightCode kCode>() {
    with_grid<kCode>([&](const auto& own) { grid = reinterpret_cast<const std::byte*>(own); });
  });
  for (int byte = thread * kVectorBytes; byte < weight.lookup_bytes;
       byte += threads * kVectorBytes) {
    copy_vector(dynamic_shared<uint4>(byte),
                view.format == WeightFormat::kAqlm
                    ? view.table.row(byte / kAqlmBookBytes) + byte % kAqlmBookBytes
                    : grid + byte);
  }
  finish_copies();
}

/// Unlike `__byte_perm`, it spreads a byte's sign for selectors from 8 on.
TILEWRIGHT_DEVICE unsigned permute_bytes(unsigned a, unsigned b, unsigned selectors) {
  unsigned result = 0;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(selectors));
  return result;
}

struct ThreadWords {
  using Word = unsigned;
  using Float = float;

  TILEWRIGHT_DEVICE static float to_float(unsigned word) {
    return static_cast<float>(static_cast<int>(word));
  }
  TILEWRIGHT_DEVICE static float from_half(unsigned word) { return decode_pair<Float16>(word).x; }

  template <unsigned kOrder>
  TILEWRIGHT_DEVICE static unsigned pick_bytes(unsigned a, unsigned b) {
    return __byte_perm(a, b, kOrder);
  }

  template <ByteTable kEntries>
  TILEWRIGHT_DEVICE static unsigned look_up(unsigned word) {
    constexpr ByteTable kOwn = kEntries;
    const unsigned nibbles = __byte_perm(word | word >> 4, 0, 0x20);
    const unsigned low = permute_bytes(kOwn.words[0], kOwn.words[1], nibbles);
    const unsigned high = permute_bytes(kOwn.words[2], kOwn.words[3], nibbles ^ 0x8888);
    return permute_bytes(low, high, (nibbles >> 1 & 0x4444) | 0x3210);
  }
};

/// Plain codes that have been loaded.
struct LoadedWords : ThreadWords {
  unsigned words[kRunQuads];

  [[nodiscard]] TILEWRIGHT_DEVICE unsigned word(int offset) const { return words[offset / 4]; }
};

/// A block of ggml's, `start` bytes into shared memory.
template <WeightCode kCode>
struct StagedBlock : ThreadWords {
  static constexpr int kAlignment = kBlockAlignment<kCode>;
  int start;

  [[nodiscard]] TILEWRIGHT_DEVICE unsigned word(int offset) const {
    if constexpr (kAlignment >= 4) {
      if (offset % 4 == 0) return aligned<unsigned>(offset);
    }
    // Neighbouring words share these loads.
    const int first = start + (offset & 3);
    const unsigned* const words = &shared_at<unsigned>(first & ~3) + (offset >> 2);
    return __funnelshift_r(words[0], words[1], first * 8);
  }
  [[nodiscard]] TILEWRIGHT_DEVICE unsigned half(int offset) const {
    return aligned<std::uint16_t>(offset);
  }
  [[nodiscard]] TILEWRIGHT_DEVICE unsigned byte(int offset) const {
    return aligned<std::uint8_t>(offset);
  }

  TILEWRIGHT_DEVICE static unsigned gather(const unsigned* table, unsigned index) {
    with_grid<kCode>([&](const auto& grid) { index += table - grid; });
    return (&dynamic_shared<unsigned>())[index];
  }

 private:
  template <class T>
  [[nodiscard]] TILEWRIGHT_DEVICE T aligned(int offset) const {
    return shared_at<T>((start & -kAlignment) + offset);
  }
};

}  // namespace tilewright::cuda
