// Cache writes and the slots that address them.
#include <numeric>

#include "core/workspace.h"
#include "cpu/dispatch.h"
#include "cpu/panel_copy.h"
#include "cpu/simd/simd.h"
#include "cpu/threads.h"
#include "ops/kv_cache/cpu/classic_pages.h"
#include "ops/kv_cache/cpu/page_layout.h"
#include "ops/kv_cache/int8_rows.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {
namespace {

constexpr int64_t kValuesPerWorker = 8192;

template <class Target>
void convert_as(std::byte* target, const std::byte* source, DType dtype, int64_t count,
                float scale) {
  visit_float(dtype, [&]<class T>() {
    vectorize<kLanes>(count, [&](int64_t i, auto lanes) {
      const F32 values = load(reinterpret_cast<const T*>(source) + i, lanes);
      store(reinterpret_cast<Target*>(target) + i, values / scale, lanes);
    });
  });
}

// Returns the scale.
float quantize_to_int8(std::byte* target, const std::byte* source, DType dtype, int64_t count) {
  return visit_float(dtype, [&]<class T>() {
    const T* const values = reinterpret_cast<const T*>(source);
    F32 amax{};
    vectorize<kLanes>(
        count, [&](int64_t i, auto lanes) { amax = greater(abs(load(values + i, lanes)), amax); });
    const Int8Row row(max_of(amax));
    vectorize<kLanes>(count, [&](int64_t i, auto lanes) {
      store_bytes(target + i, I32(row.code_of(load(values + i, lanes))) & 0xFF, lanes);
    });
    return row.scale();
  });
}

/// Up to a panel's worth of tokens that go to consecutive slots of one page.
struct TokenRun {
  int64_t first_token;
  int64_t count;
  int64_t page;
  int64_t offset;
  int64_t head;
};

// The run's rows in the cache's dtype: the source's own, or conversions in `scratch`. The scales
// of int8 rows go straight to their place.
ChannelRows stored_rows(const PagedCache& cache, const ScaleTable& scales, const HeadRows& source,
                        const TokenRun& run, std::byte* scratch) {
  ChannelRows rows{};
  for (int64_t i = 0; i < run.count; ++i) {
    rows[i] = source.at(run.first_token + i, run.head);
    if (source.dtype == cache.dtype()) continue;
    std::byte* target = scratch + i * cache.row_bytes;
    if (cache.dtype() == DType::kInt8) {
      scales.at(run.page, run.head, run.offset + i) =
          quantize_to_int8(target, rows[i], source.dtype, cache.width);
    } else {
      visit_float_or_float8(cache.dtype(), [&]<class Target>() {
        convert_as<Target>(target, rows[i], source.dtype, cache.width, cache.scale);
      });
    }
    rows[i] = target;
  }
  return rows;
}

void write_rows(const PagedCache& cache, const TokenRun& run, const ChannelRows& rows) {
  for (int64_t i = 0; i < run.count; ++i) {
    std::copy_n(rows[i], cache.row_bytes, cache.row(run.page, run.head, run.offset + i));
  }
}

void write_classic(const PagedCache& cache, const TokenRun& run, const ChannelRows& rows) {
  std::byte* const first = cache.element(run.page, run.head, run.offset, 0);
  const auto own = std::span(rows).first(run.count);
  if (cache.chunk > 1) return put_classic_keys(cache, first, own);
  if (size_of(cache.dtype()) == 1) return put_classic_values<std::uint8_t>(cache, first, own);
  if (size_of(cache.dtype()) == 2) return put_classic_values<std::uint16_t>(cache, first, own);
  put_classic_values<std::uint32_t>(cache, first, own);
}

void write_keys(const PagedCache& cache, const TokenRun& run, const ChannelRows& rows) {
  if (cache.is_classic()) return write_classic(cache, run, rows);
  if (!has_key_panels(cache)) return write_rows(cache, run, rows);
  std::byte* panel = key_panel(cache, run.page, run.head, run.offset);
  if (run.count == kPanelWidth) return pack_channels(cache.dtype(), panel, rows, cache.width);
  for (int64_t i = 0; i < run.count; ++i) {
    put_channel(cache.dtype(), panel, (run.offset + i) % kPanelWidth, rows[i], cache.width);
  }
}

void write_values(const PagedCache& cache, const TokenRun& run, const ChannelRows& rows) {
  if (cache.is_classic()) return write_classic(cache, run, rows);
  if (!has_value_panels(cache)) return write_rows(cache, run, rows);
  put_steps(cache.dtype(), value_panels(cache, cache.row(run.page, run.head, 0)), run.offset,
            std::span(rows).first(run.count));
}

// Tokens of one panel share cache lines, so work is shared out by slot, not by token. That also
// keeps writes to one slot in order.
void write_share(const WriteKvCacheParams& params, int64_t head, int64_t share, int64_t shares,
                 std::byte* scratch) {
  const int64_t page_size = params.key_cache.page_size;
  const int64_t tokens = params.slots.count();
  for (int64_t token = 0; token < tokens; ++token) {
    const int64_t slot = params.slots[token];
    if (slot < 0 || (shares > 1 && slot / kPanelWidth % shares != share)) continue;
    TokenRun run{.first_token = token,
                 .count = 1,
                 .page = slot / page_size,
                 .offset = slot % page_size,
                 .head = head};
    const int64_t room =
        std::min({kPanelWidth - slot % kPanelWidth, page_size - run.offset, tokens - token});
    while (run.count < room && params.slots[token + run.count] == slot + run.count) ++run.count;
    write_keys(params.key_cache, run,
               stored_rows(params.key_cache, params.key_scales, params.key, run, scratch));
    write_values(params.value_cache, run,
                 stored_rows(params.value_cache, params.value_scales, params.value, run, scratch));
    token += run.count - 1;
  }
}

}  // namespace

template <>
void run(const WriteKvCacheParams& params) {
  const int64_t heads = params.key_cache.heads;
  const int64_t width = std::max(params.key_cache.width, params.value_cache.width);
  const int workers = workers_for(params.slots.count() * heads * width, kValuesPerWorker);
  const int64_t shares = workers / std::gcd<int64_t>(workers, heads);
  Workspace workspace;
  const auto scratch = workspace.take_each<std::byte>(workers, panel_bytes(DType::kFloat32, width));
  parallel_for(heads * shares, workers, Schedule::kAffine, [&](int64_t task, int worker) {
    write_share(params, task / shares, task % shares, shares, scratch[worker]);
  });
}

template <>
void run(const MapSlotsParams& params) {
  for (int64_t request = 0; request + 1 < params.query_starts.count(); ++request) {
    const int64_t end = params.query_starts[request + 1];
    for (int64_t token = params.query_starts[request]; token < end; ++token) {
      params.slots.set(token, params.slot_of(request, params.positions[token]));
    }
  }
}

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
