// A software tile unit, so that hosts without AMX can test everything that AMX runs but the
// instructions themselves. It touches the same memory as the hardware, and traps where the
// hardware would fault.
#pragma once

#include <cstring>

#include "cpu/multiply/tile_unit.h"
#include "cpu/simd/simd.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {

class TileEmulator {
 public:
  static void configure(const TileConfig& config) { state() = {.config = config}; }
  static void release() { state().config = {}; }

  template <int kTile>
  static void zero() {
    for (int row = 0; row < rows_of(kTile); ++row) state().tiles[kTile][row] = I32{};
  }
  template <int kTile>
  static void load(const void* source, int64_t stride) {
    for (int row = 0; row < rows_of(kTile); ++row) {
      state().tiles[kTile][row] =
          load_words(static_cast<const std::byte*>(source) + row * stride, Full{});
    }
  }
  template <int kTile>
  static void stream(const void* source, int64_t stride) {
    load<kTile>(source, stride);
  }
  template <int kTile>
  static void store(void* target, int64_t stride) {
    for (int row = 0; row < rows_of(kTile); ++row) {
      store_words(static_cast<std::byte*>(target) + row * stride, state().tiles[kTile][row],
                  Full{});
    }
  }
  template <bool kInteger, int kSums, int kLeft, int kRight>
  static void multiply_add() {
    static_assert(kSums != kLeft && kSums != kRight && kLeft != kRight);
    if (rows_of(kSums) != rows_of(kLeft) || rows_of(kRight) != kTileHeight) __builtin_trap();
    auto& tiles = state().tiles;
    for (int row = 0; row < rows_of(kSums); ++row) {
      // Summed apart first, so that tests notice if results depend on where a tile starts.
      I32 sum{};
      for (int word = 0; word < kTileHeight; ++word) {
        const I32 left = I32{} + tiles[kLeft][row][word];
        const I32 right = tiles[kRight][word];
        sum = kInteger ? dot_bytes<false>(U32(right), left, sum)
                       : I32(dot_pairs(left, right, F32(sum)));
      }
      I32& total = tiles[kSums][row];
      total = kInteger ? total + sum : I32(F32(total) + F32(sum));
    }
  }

 private:
  struct State {
    TileConfig config;
    I32 tiles[kTileRegisters][kTileHeight] = {};
  };

  static State& state() {
    thread_local State state;
    return state;
  }

  static int rows_of(int tile) {
    const TileConfig& config = state().config;
    const int rows = config.rows[tile];
    if (rows < 1 || rows > kTileHeight || config.row_bytes[tile] != kCacheLine) __builtin_trap();
    return rows;
  }
};

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
