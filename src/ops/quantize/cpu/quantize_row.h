// What the plain and the fused ops share.
#pragma once

#include "cpu/simd/simd.h"
#include "cpu/threads.h"
#include "ops/quantize/params.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {

inline constexpr int64_t kValuesPerWorker = 16384;
inline constexpr int64_t kRunLength = 8192;

/// Calls `body(row, groups, worker)` for runs of groups that together cover `codes`.
template <class Body>
void for_each_run(const Codes& codes, int workers, const Body& body) {
  const int64_t groups = codes.group_size * kLanes > kRunLength ? 1 : kLanes;
  const int64_t runs = ceil_div(codes.group_count, groups);
  parallel_ranges(codes.rows.count() * runs, workers, [&](Range own, int worker) {
    for (int64_t row = own.begin / runs; row * runs < own.end; ++row) {
      const Range all{(own.begin - row * runs) * groups, (own.end - row * runs) * groups};
      body(row, all.within({0, codes.group_count}), worker);
    }
  });
}

/// Quantises `groups` of one row, whose bf16, f16 or f32 values start at `values`. Meanwhile the
/// same columns of `next` are brought into cache.
void quantize_row(const Quantizer& quantizer, int64_t row, Range groups, const void* values,
                  const void* next, DType dtype);

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
