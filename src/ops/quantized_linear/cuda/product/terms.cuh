// What a tile's epilogue needs from global memory. A producer warp fetches it during the main loop.
#pragma once

#include "ops/quantized_linear/cuda/product/call.cuh"
#include "ops/quantized_linear/cuda/weights/scaling.cuh"

namespace tilewright::cuda {

template <int kTokens>
TILEWRIGHT_DEVICE TileTerms<kTokens>& terms_of(const ProductCall& call, Cursor cursor) {
  static_assert(sizeof(TileTerms<kTokens>) == terms_bytes(kTokens));
  return (&dynamic_shared<TileTerms<kTokens>>(call.memory.terms))[cursor.slot];
}

/// A lane's four loads of each kind are in flight together.
template <int kTokens>
TILEWRIGHT_DEVICE void load_channel_terms(const ProductCall& call, const Tile& tile,
                                          TileTerms<kTokens>& terms) {
  constexpr int kEach = kTileChannels / kWarp;
  const WeightView& view = call.weight.view;
  const MatrixSteps& steps = call.weight.steps;
  const int column = lane_index() * kEach;
  const int first = tile.first_channel(column / kPartChannels) + column % kPartChannels;
  const auto channel = [&](int i) { return min(first + i, static_cast<int>(view.channels) - 1); };
  const auto load = [&](DType dtype, int64_t step, const auto& address_of) {
    const std::byte* addresses[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) addresses[i] = address_of(channel(i)) + tile.matrix * step;
    return scale_values<kEach>(
        dtype, [&]<class Bits>(int i) { return *reinterpret_cast<const Bits*>(addresses[i]); });
  };
  const auto store = [&](auto* target, const auto& value_at) {
    store_chunk(reinterpret_cast<float*>(target + column),
                encode<float>(generate<kEach>(value_at)));
  };
  const GroupTable& table = call.weight.channel_scales;
  auto scales = generate<kEach>([](int /*i*/) { return 1.0F; });
  if (table) {
    scales =
        load(table.dtype, steps.scales, [&](int each) { return table.at(table.locate(each), 0); });
  }
  const float factor = call.product_scale * call.unit *
                       view.global_scale.moved(tile.matrix * steps.global_scale).value_or(0, 1.0F);
  store(terms.scales, [&](int i) { return scales[i] * factor; });

  const Rows& bias = call.epilogue.bias;
  Values<kEach> biases{};
  if (bias) biases = load(bias.dtype(), steps.bias, [&](int each) { return bias.at(0, each); });
  store(terms.biases, [&](int i) { return biases[i]; });
  if (call.weight_sums.count() == 0) return;
  const List sums = call.weight_sums.moved(tile.matrix * steps.weight_sums);
  store(terms.losses, [&](int i) { return *sums.row<float>(channel(i)); });
}

template <int kTokens>
TILEWRIGHT_DEVICE void load_token_terms(const ProductCall& call, const Tile& tile,
                                        TileTerms<kTokens>& terms) {
  const RowMap& rows = call.rows;
#pragma unroll 1
  for (int token = lane_index(); token < tile.tokens; token += kWarp) {
    const int source = tile.first_token + token;
    const int route = rows.route_of(tile.first_row + token);
    const float scale = call.x_scales.group_size == 0 ? call.x_scales.at(source) : 1.0F;
    const float weight =
        rows.weights ? Floats(List(rows.weights.row(route), rows.weights.dtype(), 1, 0))[0] : 1.0F;
    terms.token_zeros[token] = call.x_zeros ? call.x_zeros.narrowed(source) : 1;
    terms.token_scales[token] = rows.weighs_sums ? scale * weight : scale;
    terms.token_weights[token] = rows.weighs_sums ? 1.0F : weight;
    const int row = terms.token_rows[token] = rows.scatters ? route : tile.first_row + token;
    if (call.plain_residual != nullptr && tile.outputs == kTileChannels) {
      const int size = static_cast<int>(size_of(call.epilogue.out.dtype()));
      const std::byte* const first = call.plain_residual + int64_t{row} * call.residual_stride +
                                     int64_t{tile.first_output} * size;
#pragma unroll 1
      for (int byte = 0; byte < kTileChannels * size; byte += kSlabBytes)
        prefetch_line(first + byte);
    }
  }
}

}  // namespace tilewright::cuda
