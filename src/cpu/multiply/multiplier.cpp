#include "cpu/multiply/multiplier.h"

#include <algorithm>

#include "cpu/multiply/catalog.h"
#include "formats/fp8.h"
#include "tilewright/runtime.h"

namespace tilewright::cpu {
namespace {

// The bf16 instructions serve only operands that bf16 holds exactly.
bool takes_as_pairs(DType dtype) {
  const Isa isa = active_isa();
  return isa != Isa::kAvx2 && isa != Isa::kAvx512 &&
         (dtype == DType::kBFloat16 || is_float8(dtype));
}

}  // namespace

const Multiplier& select_multiplier(DType left, DType right) {
  const Isa isa = active_isa();
  if (isa == Isa::kAvx2) return avx2::fma_multiplier(right);
  if (!takes_as_pairs(left) || !takes_as_pairs(right)) return avx512::fma_multiplier(right);
#ifdef TILEWRIGHT_AMX_EMULATOR
  if (isa == Isa::kAmxEmulated) return amx_emulated::tile_multiplier(right);
#endif
  return isa == Isa::kAmx ? amx::tile_multiplier(right) : avx512_bf16::dot_multiplier(right);
}

const Multiplier& select_multiplier(DType left, Quads right, int64_t rows, int64_t span) {
  const Isa isa = active_isa();
  if (isa == Isa::kAvx2) return avx2::quad_multiplier(right);
  if (right == Quads::kE4M3) {
    return takes_as_pairs(left) ? *avx512_bf16::quad_dot_multiplier(right)
                                : avx512::quad_multiplier(right);
  }
  // Tiles pay once there are more rows than registers hold, over spans of whole tiles.
  const Multiplier& in_registers = avx512::quad_multiplier(right);
  if (rows <= in_registers.tile_rows || span % kCacheLine != 0 || line_depth(right) != 4) {
    return in_registers;
  }
#ifdef TILEWRIGHT_AMX_EMULATOR
  if (isa == Isa::kAmxEmulated) return amx_emulated::quad_tile_multiplier();
#endif
  return isa == Isa::kAmx ? amx::quad_tile_multiplier() : in_registers;
}

QuadWidener select_widener(DType left, Quads right) {
  return takes_as_pairs(left) ? avx512_bf16::quad_widener(right) : nullptr;
}

MxWidener select_mx_widener(DType left) {
  return takes_as_pairs(left) ? &avx512_bf16::widen_mx : nullptr;
}

const Multiplier* select_widening_multiplier(DType left, Quads right) {
  const bool has_dots = active_isa() == Isa::kAvx512Bf16 && takes_as_pairs(left);
  return has_dots ? avx512_bf16::quad_dot_multiplier(right) : nullptr;
}

void multiply_streams(const Multiplier& multiplier, const Product& product, int64_t steps) {
  // Memory must stay busy while the scales are loaded, which takes longer for short spans.
  const int64_t lookahead_lines = product.spans != nullptr && product.spans->depth <= 32 ? 32 : 16;
  constexpr int64_t kMaxStreams = 16;
  // The product is cut between spans, and between the steps of any multiplier.
  const int64_t unit = std::max(kCacheLine, product.spans == nullptr ? 0 : product.spans->depth);
  const int64_t head =
      round_down(std::max<int64_t>(product.depth - lookahead_lines * steps, 0), unit);
  if (head == 0 || product.panel_count > kMaxStreams) return multiplier.multiply(product);
  const std::byte* moved[kMaxStreams];
  const auto move_panels = [&](int64_t depth) {
    const int64_t bytes = depth / steps * kCacheLine;
    for (int64_t i = 0; i < product.panel_count; ++i) moved[i] = product.panels[i] + bytes;
    return moved;
  };
  Product part = product;
  part.is_upcoming_near = true;
  part.depth = head;
  part.upcoming = move_panels(product.depth - head);
  multiplier.multiply(part);

  Spans spans;
  if (product.spans != nullptr) {
    spans = *product.spans;
    spans.weights += head / spans.depth;
    spans.rows += head / spans.depth * spans.rows_stride;
    part.spans = &spans;
  }
  part.left += head * size_of(multiplier.left);
  part.panels = move_panels(head);
  part.upcoming = product.upcoming;
  part.depth = product.depth - head;
  part.accumulate = true;
  multiplier.multiply(part);
}

}  // namespace tilewright::cpu
