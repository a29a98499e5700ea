#include "core/workspace.h"
#include "cpu/convert.h"
#include "cpu/dispatch.h"
#include "ops/quantize/cpu/quantize_row.h"
#include "ops/routing/params.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {
namespace {

constexpr int64_t kBytesPerWorker = 65536;

/// Null for padding.
const std::byte* row_at(const PermutedRows& source, int64_t position) {
  const int64_t route = source.order[position];
  return route < 0 ? nullptr : source.x.row(route / source.routes);
}

void smooth(float* values, const PermuteQuantizeParams& params, int64_t position) {
  const PermutedRows& source = params.source;
  const float* const factors =
      params.factors ? params.factors.row<float>(params.factor_row(source.order[position]))
                     : nullptr;
  const F32 factor = splat(params.factor != nullptr ? *params.factor : 1.0F);
  const F32 offset = splat(params.offset != nullptr ? *params.offset : 0.0F);
  visit_float(source.x.dtype(), [&]<class T>() {
    const auto* const x = reinterpret_cast<const T*>(row_at(source, position));
    vectorize<kLanes>(params.quantizer.out.width, [&](int64_t i, auto lanes) {
      const F32 own = factors != nullptr ? load(factors + i, lanes) : factor;
      store(values + i, fma(load(x + i, lanes), own, offset), lanes);
    });
  });
}

struct Term {
  const std::byte* row;
  float weight;
};

/// The rows are read side by side, which memory serves faster than one after another.
template <class Out, class T>
void add_up(Out* out, const Term* terms, int64_t count, int64_t width) {
  constexpr Order kOrder = kFastOrder<T>;
  vectorize<kPairLanes>(width, [&](int64_t column, auto lanes) {
    Pair sums{};
    for (int64_t i = 0; i < count; ++i) {
      const F32 weight = splat(terms[i].weight);
      const auto add = [&](F32 values, F32 sum) { return fma(values, weight, sum); };
      const auto* const row = reinterpret_cast<const T*>(terms[i].row);
      sums = each(add, load_pair<kOrder>(row + column, lanes), sums);
    }
    store_pair<kOrder>(out + column, sums, lanes);
  });
}

void combine(const CombineRoutesParams& params, int64_t token, Term* terms) {
  int64_t count = 0;
  for (int64_t slot = 0; slot < params.routes; ++slot) {
    const int64_t position = params.position(token, slot);
    if (position >= 0) terms[count++] = {params.rows.row(position), params.weight(token, slot)};
  }
  visit_float(params.out.dtype(), [&]<class Out>() {
    visit_float(params.rows.dtype(), [&]<class T>() {
      add_up<Out, T>(params.out.row<Out>(token), terms, count, params.width);
    });
  });
}

}  // namespace

template <>
void run(const PermuteRowsParams& params) {
  const int workers = workers_for(params.out.count() * params.row_bytes, kBytesPerWorker);
  parallel_ranges(params.out.count(), workers, [&](Range positions, int /*worker*/) {
    for (int64_t position = positions.begin; position < positions.end; ++position) {
      if (const std::byte* const row = row_at(params.source, position)) {
        std::memcpy(params.out.row(position), row, params.row_bytes);
      } else {
        std::memset(params.out.row(position), 0, params.row_bytes);
      }
    }
  });
}

template <>
void run(const PermuteQuantizeParams& params) {
  const Codes& out = params.quantizer.out;
  const Range groups{0, out.group_count};
  const int workers = workers_for(out.rows.count() * out.width, kValuesPerWorker);
  Workspace workspace;
  const auto scratch = workspace.take_each<float>(workers, out.width);
  parallel_ranges(out.rows.count(), workers, [&](Range positions, int worker) {
    for (int64_t position = positions.begin; position < positions.end; ++position) {
      const std::byte* const row = row_at(params.source, position);
      if (row != nullptr && !params.smooths()) {
        const std::byte* const next =
            row_at(params.source, std::min(position + 1, positions.end - 1));
        quantize_row(params.quantizer, position, groups, row, next != nullptr ? next : row,
                     params.source.x.dtype());
        continue;
      }
      float* const values = scratch[worker];
      row != nullptr ? smooth(values, params, position) : fill(values, out.width, 0);
      quantize_row(params.quantizer, position, groups, values, values, DType::kFloat32);
    }
  });
}

template <>
void run(const CombineRoutesParams& params) {
  const Range tokens = params.tokens;
  const int workers = workers_for(
      tokens.size() * params.routes * params.width * size_of(params.rows.dtype()), kBytesPerWorker);
  Workspace workspace;
  const auto terms = workspace.take_each<Term>(workers, params.routes);
  parallel_ranges(tokens.size(), workers, [&](Range own, int worker) {
    for (int64_t i = own.begin; i < own.end; ++i) combine(params, tokens.begin + i, terms[worker]);
  });
}

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
