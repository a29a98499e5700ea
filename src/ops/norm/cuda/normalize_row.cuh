// A team of threads takes one row: it sums the squares, keeping what it read in registers, then
// scales.
#pragma once

#include "cuda/chunk.cuh"
#include "cuda/team.cuh"
#include "ops/norm/params.h"

namespace tilewright::cuda {

enum class Form : std::uint8_t {
  kPlain,     ///< Whole, aligned chunks, with a weight and no bias.
  kResidual,  ///< The same, with a residual.
  kAny,
};

/// One row's operands.
template <class In, class Out, Form kForm>
class Row {
 public:
  static constexpr int kCount = kPerVector<In>;
  using Stored = Chunk<In, kCount>;

  struct Terms {
    Stored x;
    Stored residual;
  };

  TILEWRIGHT_DEVICE Row(const RmsNormParams& params, int64_t row, Out* out)
      : params_(params),
        adds_(kForm == Form::kAny ? static_cast<bool>(params.residual) : kForm == Form::kResidual),
        x_(params.x.row<In>(row)),
        out_(out),
        residual_(adds_ ? params.residual.row<In>(row) : nullptr),
        sum_(adds_ && params.residual_out ? params.residual_out.row<In>(row) : nullptr) {}

  TILEWRIGHT_DEVICE Terms read(int64_t column) const {
    return {load(x_, column), adds_ ? load(residual_, column) : Stored{}};
  }

  TILEWRIGHT_DEVICE Stored add(const Terms& terms) const {
    if (!adds_) return terms.x;
    const auto x = decode(terms.x);
    const auto residual = decode(terms.residual);
    return encode<In>(
        generate<kCount>([&](int i) { return fmaf(residual[i], params_.residual_scale, x[i]); }));
  }

  TILEWRIGHT_DEVICE Stored weight(int64_t column) const {
    return weighted() ? load(params_.weight, column) : Stored{};
  }

  TILEWRIGHT_DEVICE void write_sum(int64_t column, const Stored& sum) const {
    if (sum_ != nullptr) store_chunk(sum_ + column, sum, count_from(column));
  }

  TILEWRIGHT_DEVICE void write(int64_t column, const Stored& sum, const Stored& weight,
                               float rstd) const {
    const bool biased = kForm == Form::kAny && params_.bias != nullptr;
    const auto gain = decode(weight);
    const auto bias = decode(biased ? load(params_.bias, column) : Stored{});
    const float offset = params_.weight_offset + (weighted() ? 0.0F : 1.0F);
    const auto z = decode(sum);
    const auto results =
        generate<kCount>([&](int i) { return fmaf(z[i] * rstd, gain[i] + offset, bias[i]); });
    store_chunk(out_ + column, encode<Out>(results), count_from(column));
  }

 private:
  TILEWRIGHT_DEVICE bool weighted() const {
    return kForm != Form::kAny || params_.weight != nullptr;
  }

  TILEWRIGHT_DEVICE auto count_from(int64_t column) const {
    return whole_if<kForm != Form::kAny>(params_.width - column);
  }

  TILEWRIGHT_DEVICE Stored load(const void* source, int64_t column) const {
    return load_chunk<kCount>(static_cast<const In*>(source) + column, count_from(column));
  }

  const RmsNormParams& params_;
  bool adds_;
  const In* x_;
  Out* out_;
  const In* residual_;
  In* sum_;
};

template <class Stored>
TILEWRIGHT_DEVICE float add_squares(float sum, const Stored& chunk) {
  const auto values = decode(chunk);
  for (const float value : values.values) sum = fmaf(value, value, sum);
  return sum;
}

/// Awaits the inputs, and writes row `index` to `out`. Each thread keeps `kKept` chunks. The rest
/// of a longer row is read again, from L2.
template <class In, Form kForm, int kKept, class Out>
TILEWRIGHT_DEVICE void normalize_row(const RmsNormParams& params, int64_t index, Out* out) {
  using Operands = Row<In, Out, kForm>;
  // Threads past the last row still take part in the sums, with no columns.
  const int64_t width = index < params.x.count() ? params.width : 0;
  const Operands row(params, index, out);
  const unsigned first = threadIdx.x * Operands::kCount;
  const unsigned step = blockDim.x * Operands::kCount;
  const auto for_each_kept = [&](const auto& visit) {
#pragma unroll
    for (int i = 0; i < kKept; ++i) {
      if (first + i * step < width) visit(i, first + i * step);
    }
  };
  const auto for_each_other = [&](const auto& visit) {
#pragma unroll 1
    for (int64_t column = first + kKept * step; column < width; column += step) {
      visit(column, row.add(row.read(column)));
    }
  };
  await_inputs();

  float squares = 0;
  for_each_other([&](int64_t, const auto& z) { squares = add_squares(squares, z); });
  typename Operands::Terms terms[kKept] = {};
  typename Operands::Stored kept[kKept];
  for_each_kept([&](int i, unsigned column) { terms[i] = row.read(column); });
#pragma unroll
  for (int i = 0; i < kKept; ++i) {
    kept[i] = row.add(terms[i]);
    squares = add_squares(squares, kept[i]);
    pin(kept[i].words);  // Or the compiler keeps the widened values, and fewer blocks fit.
  }

  // These overlap the wait for the other threads' sums.
  typename Operands::Stored weights[kKept];
  for_each_kept([&](int i, unsigned column) {
    weights[i] = row.weight(column);
    row.write_sum(column, kept[i]);
  });

  const float total = combine_team(squares, blockDim.x, [](float a, float b) { return a + b; });
  const float rstd = rsqrtf(total / static_cast<float>(params.width) + params.eps);
  for_each_kept([&](int i, unsigned column) { row.write(column, kept[i], weights[i], rstd); });
  for_each_other([&](int64_t column, const auto& z) {
    row.write_sum(column, z);
    row.write(column, z, row.weight(column), rstd);
  });
  if (params.rstd && threadIdx.x == 0 && width > 0) *params.rstd.row<float>(index) = rstd;
}

/// Calls `launch.template operator()<kForm, kKept>(grid)` with what suits `params`, and an output
/// that may or may not take whole chunks.
template <class In, class Launch>
void choose_form(const RmsNormParams& params, bool whole_out, const Launch& launch) {
  const auto launch_as = [&]<Form kForm, int kKept>() {
    const unsigned team = team_size_for(ceil_div(params.width, kKept * kPerVector<In>));
    launch.template operator()<kForm, kKept>(grid_of_teams(params.x.count(), team));
  };
  const bool whole = params.width % kPerVector<In> == 0 && params.x.aligned_to(kVectorBytes) &&
                     whole_out && params.residual.aligned_to(kVectorBytes) &&
                     params.residual_out.aligned_to(kVectorBytes) &&
                     reinterpret_cast<std::uintptr_t>(params.weight) % kVectorBytes == 0;
  const auto launch_in = [&]<Form kForm>() {
    // A residual already puts two loads in flight, and a short row then fits one warp. Every form
    // does the same, so that all add in one order.
    if constexpr (kForm != Form::kPlain) {
      if (params.residual && params.width <= kWarp * kPerVector<In>) {
        return launch_as.template operator()<kForm, 1>();
      }
    }
    launch_as.template operator()<kForm, 2>();
  };
  if (!whole || params.weight == nullptr || params.bias != nullptr) {
    launch_in.template operator()<Form::kAny>();
  } else if (params.residual) {
    launch_in.template operator()<Form::kResidual>();
  } else {
    launch_in.template operator()<Form::kPlain>();
  }
}

}  // namespace tilewright::cuda
