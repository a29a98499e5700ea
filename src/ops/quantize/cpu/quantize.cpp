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
    extent.include({first, first});
    other.include({second, second});
  });
  extent.include(other);
  return extent;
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

/// Works out the steps of up to `kLanes` groups from `extent_at(group)`, and stores their scales
/// and zeros.
template <class ExtentAt>
Step<F32> choose_steps(const Quantizer& quantizer, int64_t row, Range groups,
                       const ExtentAt& extent_at) {
  const Codes& out = quantizer.out;
  const auto count = static_cast<int>(groups.size());
  const auto stored = [&](F32 scales) {
    return visit_float(out.scales.dtype, [&]<class T>() {
      T rounded[kLanes];
      store(rounded, scales);
      for (int i = 0; i < count; ++i) out.scales.at<T>(row, groups.begin + i) = rounded[i];
      return load(rounded);
    });
  };
  F32 highs[kLanes];
  if (!out.zeros) {
    for (int i = 0; i < count; ++i) highs[i] = extent_at(groups.begin + i).amax();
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

/// `Code` is uint8 for two 4-bit codes. The quantiser is a copy, which no store can alias.
template <class Code, bool kDivides, class T>
[[gnu::flatten]] void write_codes(const Quantizer quantizer, int64_t row, Range groups,
                                  const T* values, const Step<F32>& steps) {
  Code* const codes = quantizer.out.rows.row<Code>(row);
  for (int lane = 0; lane < groups.size(); ++lane) {
    const Range columns = quantizer.out.columns(groups.begin + lane);
    const F32 factor = splat(steps.factor[lane]);
    const auto scaled = [&](F32 x) { return kDivides ? x / factor : x * factor; };
    const IntegerRounding<F32> rounded(quantizer, steps.zero[lane], kDivides);
    const auto bits_of = [&](F32 x) { return I32(rounded(scaled(x))) & 0xFF; };
    vectorize<kPairLanes>(columns.size(), [&]<class Lanes>(int64_t i, Lanes lanes) {
      const int64_t column = columns.begin + i;
      if constexpr (std::is_same_v<Code, std::uint8_t>) {
        const Pair pair = load_pair<Order::kEvenOdd>(values + column, lanes);
        I32 high = bits_of(pair.second) << 4;
        if constexpr (!kIsFull<Lanes>) {
          high &= lane_numbers() < lanes.count / 2;
          lanes.count = (lanes.count + 1) / 2;
        }
        store_bytes(codes + column / 2, bits_of(pair.first) | high, lanes);
      } else if constexpr (Float8<Code>) {
        const Pair pair = load_pair<Order::kHalves>(values + column, lanes);
        store_pair<Order::kHalves>(codes + column, each(scaled, pair), lanes);
      } else {
        const Pair pair = load_pair<Order::kHalves>(values + column, lanes);
        store_bytes(codes + column, bits_of(pair.first), first_half<kLanes>(lanes));
        store_bytes(codes + column + kLanes, bits_of(pair.second), second_half<kLanes>(lanes));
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
  return choose_steps(quantizer, row, groups, [&](int64_t group) {
    const Range columns = quantizer.out.columns(group);
    return extent_of(values + columns.begin, columns.size());
  });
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
  choose_steps(params.quantizer, 0, {0, 1}, [&](int64_t /*group*/) { return *extents[0]; });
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
                  DType dtype) {
  visit_float(dtype, [&]<class T>() {
    const auto* const typed = static_cast<const T*>(values);
    const DType codes = quantizer.out.rows.dtype();
    const auto write = quantizer.formula == Formula::kDivide ? writer_for<T, true>(codes)
                                                             : writer_for<T, false>(codes);
    for (int64_t first = groups.begin; first < groups.end; first += kLanes) {
      const Range some = groups.within({first, first + kLanes});
      write(quantizer, row, some, typed,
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
    quantize_row(quantizer, row, groups, params.x.row(row), params.x.dtype());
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
