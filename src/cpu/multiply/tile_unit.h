// AMX's instructions. They are written as assembly because g++ 12's intrinsics under-declare the
// memory that they read, which lets the optimiser drop the stores that fill it.
#pragma once

#include "core/common.h"

namespace tilewright::cpu {

inline constexpr int kTileRegisters = 8;
inline constexpr int64_t kTileHeight = 16;

/// The operand of `ldtilecfg`.
struct alignas(kCacheLine) TileConfig {
  std::uint8_t palette = 1;
  std::uint8_t reserved[15] = {};
  std::uint16_t row_bytes[16] = {};
  std::uint8_t rows[16] = {};
};
static_assert(sizeof(TileConfig) == kCacheLine);

struct TileUnit {
  static TILEWRIGHT_INLINE void configure(const TileConfig& config) {
    asm volatile("ldtilecfg %0" : : "m"(config));
  }
  static TILEWRIGHT_INLINE void release() { asm volatile("tilerelease"); }

  template <int kTile>
  static TILEWRIGHT_INLINE void zero() {
    asm volatile("tilezero %%tmm%c0" : : "i"(kTile));
  }
  template <int kTile>
  static TILEWRIGHT_INLINE void load(const void* source, int64_t stride) {
    asm volatile("tileloadd (%0,%1), %%tmm%c2" : : "r"(source), "r"(stride), "i"(kTile) : "memory");
  }
  /// A load of data that is used once, and so should not push other data out of L1.
  template <int kTile>
  static TILEWRIGHT_INLINE void stream(const void* source, int64_t stride) {
    asm volatile("tileloaddt1 (%0,%1), %%tmm%c2"
                 :
                 : "r"(source), "r"(stride), "i"(kTile)
                 : "memory");
  }
  template <int kTile>
  static TILEWRIGHT_INLINE void store(void* target, int64_t stride) {
    asm volatile("tilestored %%tmm%c2, (%0,%1)"
                 :
                 : "r"(target), "r"(stride), "i"(kTile)
                 : "memory");
  }
  /// sums += left × right, on bf16 pairs, or on signed by unsigned bytes into i32.
  template <bool kInteger, int kSums, int kLeft, int kRight>
  static TILEWRIGHT_INLINE void multiply_add() {
    if constexpr (kInteger) {  // NOLINT(bugprone-branch-clone): it does not read assembly.
      asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kLeft), "i"(kRight));
    } else {
      asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0"
                   :
                   : "i"(kSums), "i"(kLeft), "i"(kRight));
    }
  }
};

}  // namespace tilewright::cpu
