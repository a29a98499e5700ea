// Groups are taken a vector's worth at a time: one pass finds their extents and leaves their values
// in cache, each lane then works out one group's step, and a second pass writes the codes.
#include "core/workspace.h"
#include "cpu/dispatch.h"
#include "ops/quantize/cpu/quantize_row.h"
#include "ops/quantize/steps.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {
namespace {

template <class T>
TILEWRIGHT_INLINE Extent<F32> extent_of(const T* values, int64_t count) {
  constexpr float kIgnored = std::numeric_limits<float>::quiet_NaN();
  Extent<F32> extent;
  Extent<F32> other;
  vectorize<kPairLanes>(count, [&]<class Lanes>(int64_t i, Lanes lanes) {
    const Pair pair = load_pair<kIsFull<Lanes> ? kFastOrder<T> : Order::kHalves>(values + i, lanes);
    const F32 first = fill_rest(pair.first, first_half<kLanes>(lanes), kIgnored);
    const F32 second = fill_rest(pair.second, second_half<kLanes>(lanes), kIgnored);
    extent = {min(first, extent.low), max(first, extent.high)};
    other = {min(second, other.low), max(second, other.high)};
  });
  extent.include(other);
  return extent;
}

template <class T>
TILEWRIGHT_INLINE F32 amax_of(const T* values, int64_t count) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    // Magnitudes are ordered as their bits. This much more makes just those of NaN negative.
    constexpr std::int16_t kLift = 0x7F;
    using Bits = std::uint16_t __attribute__((vector_size(sizeof(I32))));
    using Signed = std::int16_t __attribute__((vector_size(sizeof(I32))));
    Signed most = Signed{} + kLift;
    vectorize<kPairLanes>(count, [&](int64_t i, auto lanes) {
      const auto lifted = Signed((Bits(load_half_pairs(values + i, lanes)) & 0x7FFF) + kLift);
      most = lifted > most ? lifted : most;
    });
    return max(even_bfloat16(I32(most - kLift)), odd_bfloat16(I32(most - kLift)));
  } else {
    return extent_of(values, count).amax();
  }
}

/// Lane i of the result is the greatest lane of `vectors[i]`, for i < `count`.
TILEWRIGHT_INLINE F32 max_of_each(F32 (&vectors)[kLanes], int count) {
  if (count == 1) return splat(max_of(vectors[0]));
  std::fill(vectors + count, vectors + kLanes, F32{});
  TILEWRIGHT_UNROLL
  for (int i = 0; i < kLanes - 1; ++i) {  // The array is a queue: take two, and put one back.
    const Pair both = deinterleave({vectors[2 * i % kLanes], vectors[(2 * i + 1) % kLanes]});
    vectors[i] = max(both.first, both.second);
  }
  return vectors[kLanes - 2];
}

/// Works out the steps of up to `kLanes` groups from `amax_at(group)` or `extent_at(group)`, and
/// stores their scales and zeros.
template <class AmaxAt, class ExtentAt>
Step<F32> choose_steps(const Quantizer& quantizer, int64_t row, Range groups, const AmaxAt& amax_at,
                       const ExtentAt& extent_at) {
  const Codes& out = quantizer.out;
  const auto count = static_cast<int>(groups.size());
  const auto stored = [&](F32 scales) {
    return visit_float(out.scales.dtype, [&]<class T>() {
      T narrow[kLanes];
      store(narrow, scales);
      for (int i = 0; i < count; ++i) out.scales.at<T>(row, groups.begin + i) = narrow[i];
      return load(narrow);
    });
  };
  F32 highs[kLanes];
  if (!out.zeros) {
    for (int i = 0; i < count; ++i) highs[i] = amax_at(groups.begin + i);
    return symmetric_step(quantizer, max_of_each(highs, count), stored);
  }
  F32 negated_lows[kLanes];
  for (int i = 0; i < count; ++i) {
    const Extent<F32> extent = extent_at(groups.begin + i);
    highs[i] = extent.high;
    negated_lows[i] = -extent.low;
  }
  const Extent<F32> extents{-max_of_each(negated_lows, count), max_of_each(highs, count)};
  const Step<F32> steps = asymmetric_step(quantizer, extents, stored);
  for (int i = 0; i < count; ++i) out.set_zero(row, groups.begin + i, steps.zero[i]);
  return steps;
}

Step<F32> read_steps(const Quantizer& quantizer, int64_t row, Range groups) {
  F32 scales{};
  F32 zeros{};
  for (int i = 0; i < groups.size(); ++i) {
    scales[i] = quantizer.out.scale(row, groups.begin + i);
    zeros[i] = quantizer.out.zero(row, groups.begin + i);
  }
  return step_from(quantizer, scales, zeros);
}

/// `Code` is uint8 for two 4-bit codes. As many values are fetched from `next`.
template <class Code, bool kDivides, class T>
[[gnu::flatten]] void write_codes(const Quantizer& quantizer, int64_t row, Range groups,
                                  const T* values, const T* next, const Step<F32>& steps) {
  Code* const codes = quantizer.out.rows.row<Code>(row);
  const int64_t size = quantizer.out.group_size;
  const Range columns = quantizer.out.columns(groups);
  for (int64_t first = columns.begin, lane = 0; first < columns.end; first += size, ++lane) {
    const F32 factor = splat(steps.factor[lane]);
    const F32 zero = splat(steps.zero[lane]);
    const auto scaled = [&](F32 x) { return kDivides ? x / factor : x * factor; };
    vectorize<kPairLanes>(
        std::min(size, columns.end - first), [&]<class Lanes>(int64_t i, Lanes lanes) {
          const int64_t column = first + i;
          __builtin_prefetch(next + column);
          if constexpr (Float8<Code>) {
            const Pair pair = load_pair<Order::kHalves>(values + column, lanes);
            store_pair<Order::kHalves>(codes + column, each(scaled, pair), lanes);
          } else if constexpr (std::is_same_v<Code, std::int8_t>) {
            const auto code_of = [&](F32 x) {
              return min(splat(127), with_zero(scaled(x), zero, kDivides));
            };
            const Pair pair = each(code_of, load_pair<kFastOrder<T>>(values + column, lanes));
            store_int8<kFastOrder<T> == Order::kEvenOdd>(codes + column, pair, lanes);
          } else {
            const auto code_of = [&](F32 x) {
              return I32(integer_code(with_zero(scaled(x), zero, kDivides), 0, 15)) & 15;
            };
            const Pair pair = load_pair<Order::kEvenOdd>(values + column, lanes);
            const I32 low = code_of(pair.first);
            const I32 high = code_of(pair.second) << 4;
            if constexpr (kIsFull<Lanes>) {
              store_bytes(codes + column / 2, low | high, lanes);
            } else {
              store_bytes(codes + column / 2, low | (high & (lane_numbers() < lanes.count / 2)),
                          Tail{(lanes.count + 1) / 2});
            }
          }
        });
  }
}

template <class T, bool kDivides>
auto writer_for(DType codes) {
  if (codes == DType::kInt8) return &write_codes<std::int8_t, kDivides, T>;
  if (codes == DType::kUInt8) return &write_codes<std::uint8_t, kDivides, T>;
  return codes == DType::kFloat8E4M3 ? &write_codes<Float8E4M3, kDivides, T>
                                     : &write_codes<Float8E5M2, kDivides, T>;
}

template <class T>
[[gnu::flatten]] Step<F32> measure_groups(const Quantizer& quantizer, int64_t row, Range groups,
                                          const T* values) {
  const auto start = [&](int64_t group) { return values + quantizer.out.columns(group).begin; };
  const auto size = [&](int64_t group) { return quantizer.out.columns(group).size(); };
  return choose_steps(
      quantizer, row, groups, [&](int64_t group) { return amax_of(start(group), size(group)); },
      [&](int64_t group) { return extent_of(start(group), size(group)); });
}

/// Stores the scale and the zero of the whole of x.
void measure_tensor(const QuantizeParams& params, int workers) {
  Workspace workspace;
  const auto extents = workspace.take_each<Extent<F32>>(workers, 1);
  for (int worker = 0; worker < workers; ++worker) *extents[worker] = {};
  const Codes codes = params.quantizer.out.cut(kRunLength);
  for_each_run(codes, workers, [&](int64_t row, Range groups, int worker) {
    const Range columns = codes.columns(groups);
    visit_float(params.x.dtype(), [&]<class T>() {
      extents[worker]->include(extent_of(params.x.row<T>(row) + columns.begin, columns.size()));
    });
  });
  for (int worker = 1; worker < workers; ++worker) extents[0]->include(*extents[worker]);
  choose_steps(
      params.quantizer, 0, {0, 1}, [&](int64_t /*group*/) { return extents[0]->amax(); },
      [&](int64_t /*group*/) { return *extents[0]; });
}

template <class Code, class T>
void dequantize_group(T* out, const Codes& codes, int64_t row, int64_t group) {
  const Range columns = codes.columns(group);
  const Code* const source = codes.rows.row<Code>(row) + columns.begin;
  const float scale = codes.scale(row, group);
  const float zero = codes.zero(row, group);
  vectorize<kLanes>(columns.size(), [&](int64_t i, auto lanes) {
    store(out + columns.begin + i, (load(source + i, lanes) - zero) * scale, lanes);
  });
}

}  // namespace

void quantize_row(const Quantizer& quantizer, int64_t row, Range groups, const void* values,
                  const void* next, DType dtype) {
  visit_float(dtype, [&]<class T>() {
    const auto* const typed = static_cast<const T*>(values);
    const DType codes = quantizer.out.rows.dtype();
    const auto write = quantizer.formula == Formula::kDivide ? writer_for<T, true>(codes)
                                                             : writer_for<T, false>(codes);
    for (int64_t first = groups.begin; first < groups.end; first += kLanes) {
      const Range some = groups.within({first, first + kLanes});
      write(quantizer, row, some, typed, static_cast<const T*>(next),
            quantizer.scaling == Scaling::kStatic ? read_steps(quantizer, row, some)
                                                  : measure_groups(quantizer, row, some, typed));
    }
  });
}

template <>
void run(const QuantizeParams& params) {
  const int workers = workers_for(params.x.count() * params.quantizer.out.width, kValuesPerWorker);
  if (params.quantizer.scaling == Scaling::kPerTensor) measure_tensor(params, workers);
  const Quantizer quantizer = params.quantizer.in_runs(kRunLength);
  for_each_run(quantizer.out, workers, [&](int64_t row, Range groups, int /*worker*/) {
    const std::byte* const next = params.x.row(std::min(row + 1, params.x.count() - 1));
    quantize_row(quantizer, row, groups, params.x.row(row), next, params.x.dtype());
  });
}

template <>
void run(const DequantizeParams& params) {
  const Codes codes = params.codes.cut(kRunLength);
  const int workers = workers_for(params.out.count() * codes.width, kValuesPerWorker);
  visit_float(params.out.dtype(), [&]<class T>() {
    auto* convert = &dequantize_group<std::int8_t, T>;
    if (codes.rows.dtype() == DType::kFloat8E4M3) convert = &dequantize_group<Float8E4M3, T>;
    if (codes.rows.dtype() == DType::kFloat8E5M2) convert = &dequantize_group<Float8E5M2, T>;
    for_each_run(codes, workers, [&](int64_t row, Range groups, int /*worker*/) {
      for (int64_t group = groups.begin; group < groups.end; ++group) {
        convert(params.out.row<T>(row), codes, row, group);
      }
    });
  });
}

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
