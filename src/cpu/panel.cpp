// Moving bytes needs no arithmetic, so this file serves every level with 16-byte vectors.
#include "cpu/panel.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace tilewright::cpu {
namespace {

constexpr int kVectorBytes = 16;

template <class Unit>
struct Vector {
  static constexpr int kCount = kVectorBytes / sizeof(Unit);
  using Type __attribute__((vector_size(kVectorBytes))) = Unit;

  static Type load(const std::byte* source) {
    Type vector;
    std::memcpy(&vector, source, kVectorBytes);
    return vector;
  }
  static void store(std::byte* target, Type vector) { std::memcpy(target, &vector, kVectorBytes); }

  // a0 b0 a1 b1 …, from the first (0) or second (1) halves.
  template <int kHalf>
  static Type zip(Type a, Type b) {
    return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
      return __builtin_shufflevector(a, b,
                                     (kHalf * kCount / 2 + kLane / 2 + kLane % 2 * kCount)...);
    }(std::make_integer_sequence<int, kCount>{});
  }

  // log₂n rounds of zipping row i with row i + n/2 transpose an n × n block.
  static void transpose(Type (&rows)[kCount]) {
    TILEWRIGHT_UNROLL
    for (int round = 1; round < kCount; round *= 2) {
      Type zipped[kCount];
      TILEWRIGHT_UNROLL
      for (int i = 0; i < kCount / 2; ++i) {
        zipped[2 * i] = zip<0>(rows[i], rows[i + kCount / 2]);
        zipped[2 * i + 1] = zip<1>(rows[i], rows[i + kCount / 2]);
      }
      TILEWRIGHT_UNROLL
      for (int i = 0; i < kCount; ++i) rows[i] = zipped[i];
    }
  }
};

// Calls `function` with an integer type as wide as the group that a channel keeps together.
template <class Function>
void visit_group(DType dtype, const Function& function) {
  const int64_t bytes = group_depth(dtype) * size_of(dtype);
  if (bytes == 4) return function.template operator()<std::uint32_t>();
  if (bytes == 2) return function.template operator()<std::uint16_t>();
  function.template operator()<std::uint8_t>();
}

// Transposes 16 bytes of each row, from `offset` on, into 256 bytes of panel.
template <class Group>
TILEWRIGHT_INLINE void transpose_slice(std::byte* target, const ChannelRows& rows, int64_t offset) {
  using V = Vector<Group>;
  TILEWRIGHT_UNROLL
  for (int channel = 0; channel < kPanelWidth; channel += V::kCount) {
    typename V::Type block[V::kCount];
    TILEWRIGHT_UNROLL
    for (int i = 0; i < V::kCount; ++i) block[i] = V::load(rows[channel + i] + offset);
    V::transpose(block);
    TILEWRIGHT_UNROLL
    for (int i = 0; i < V::kCount; ++i) {
      V::store(target + (i * kPanelWidth + channel) * sizeof(Group), block[i]);
    }
  }
}

// Calls `write(target, source)` for each panel, where `source(row)` is the row's 16 elements for
// that panel, or a zero-padded copy if there are fewer.
template <int kElementBytes, class Write>
void for_each_panel(PanelRun panels, int64_t offset, const Write& write) {
  constexpr int64_t kBytes = kPanelWidth * kElementBytes;
  using Piece = std::array<std::byte, kBytes>;
  const int64_t whole = panels.channels / kPanelWidth;
  const auto visit = [&](int64_t panel, auto bytes) {
    write(panels.first + panel * panels.stride + offset, [&](const std::byte* row) {
      Piece piece{};
      if (row != nullptr) std::memcpy(piece.data(), row + panel * kBytes, bytes);
      return piece;
    });
  };
  for (int64_t panel = 0; panel < whole; ++panel) {
    visit(panel, std::integral_constant<int64_t, kBytes>{});
  }
  if (const int64_t rest = panels.channels % kPanelWidth) visit(whole, rest * kElementBytes);
}

using Halves = Vector<std::uint16_t>;

// Calls `write(target, pairs)` for each quarter of the line that pairs up two pieces of bf16.
template <class Piece, class Write>
TILEWRIGHT_INLINE void zip_line(std::byte* line, const Piece& even, const Piece& odd,
                                const Write& write) {
  TILEWRIGHT_UNROLL
  for (int64_t offset = 0; offset < 2 * kVectorBytes; offset += kVectorBytes) {
    const Halves::Type a = Halves::load(even.data() + offset);
    const Halves::Type b = Halves::load(odd.data() + offset);
    write(line + 2 * offset, Halves::zip<0>(a, b));
    write(line + 2 * offset + kVectorBytes, Halves::zip<1>(a, b));
  }
}

void put_pair(const PanelRun& panels, int64_t step, const std::byte* even, const std::byte* odd) {
  for_each_panel<2>(panels, panel_bytes(DType::kBFloat16, step),
                    [=](std::byte* line, const auto& source) {
                      zip_line(line, source(even), source(odd), Halves::store);
                    });
}

// Leaves the other step of the pair as it is.
void put_half_pair(const PanelRun& panels, int64_t step, const std::byte* row) {
  const Halves::Type even_lanes = {0xFFFF, 0, 0xFFFF, 0, 0xFFFF, 0, 0xFFFF, 0};
  const Halves::Type own = step % 2 == 0 ? even_lanes : ~even_lanes;
  const auto merge = [=](std::byte* target, Halves::Type doubled) {
    Halves::store(target, (doubled & own) | (Halves::load(target) & ~own));
  };
  for_each_panel<2>(panels, panel_bytes(DType::kBFloat16, round_down(step, 2)),
                    [=](std::byte* line, const auto& source) {
                      zip_line(line, source(row), source(row), merge);
                    });
}

}  // namespace

void pack_channels(DType dtype, std::byte* panel, const ChannelRows& rows, int64_t depth) {
  const int64_t bytes = depth * size_of(dtype);
  const int64_t whole = round_down(bytes, kVectorBytes);
  visit_group(dtype, [&]<class Group>() {
    const ChannelRows sources = rows;  // A local copy cannot alias the stores.
    for (int64_t offset = 0; offset < whole; offset += kVectorBytes) {
      transpose_slice<Group>(panel + offset * kPanelWidth, sources, offset);
    }
    if (whole == bytes) return;
    std::byte padded[kPanelWidth][kVectorBytes] = {};
    std::byte slice[kPanelWidth * kVectorBytes];
    ChannelRows padded_rows;
    for (int channel = 0; channel < kPanelWidth; ++channel) {
      std::memcpy(padded[channel], rows[channel] + whole, bytes - whole);
      padded_rows[channel] = padded[channel];
    }
    transpose_slice<Group>(slice, padded_rows, 0);
    std::memcpy(panel + whole * kPanelWidth, slice,
                round_up((bytes - whole) * kPanelWidth, kCacheLine));
  });
}

void put_channel(DType dtype, std::byte* panel, int64_t channel, const std::byte* row,
                 int64_t depth) {
  visit_group(dtype, [=]<class Group>() {
    for (int64_t offset = 0; offset < depth * size_of(dtype); offset += sizeof(Group)) {
      std::memcpy(panel + offset * kPanelWidth + channel * sizeof(Group), row + offset,
                  sizeof(Group));
    }
  });
}

void get_channel(DType dtype, std::byte* row, const std::byte* panel, int64_t channel,
                 int64_t depth) {
  visit_group(dtype, [=]<class Group>() {
    for (int64_t offset = 0; offset < depth * size_of(dtype); offset += sizeof(Group)) {
      std::memcpy(row + offset, panel + offset * kPanelWidth + channel * sizeof(Group),
                  sizeof(Group));
    }
  });
}

void put_steps(DType dtype, const PanelRun& panels, int64_t first_step,
               std::span<const std::byte* const> rows) {
  const int64_t count = std::ssize(rows);
  if (dtype != DType::kBFloat16) {
    return visit_group(dtype, [&]<class Element>() {
      for (int64_t i = 0; i < count; ++i) {
        for_each_panel<sizeof(Element)>(panels, panel_bytes(dtype, first_step + i),
                                        [row = rows[i]](std::byte* target, const auto& source) {
                                          const auto piece = source(row);
                                          std::memcpy(target, piece.data(), piece.size());
                                        });
      }
    });
  }
  int64_t i = 0;
  if (first_step % 2 != 0 && count > 0) put_half_pair(panels, first_step, rows[i++]);
  for (; i + 1 < count; i += 2) put_pair(panels, first_step + i, rows[i], rows[i + 1]);
  if (i < count) put_half_pair(panels, first_step + i, rows[i]);
}

}  // namespace tilewright::cpu
