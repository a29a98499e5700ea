// Cache writes and the slots that address them. On a GPU, packed pages are row-major.
#include "cuda/chunk.cuh"
#include "cuda/elementwise.cuh"
#include "cuda/guard.cuh"
#include "cuda/warp.cuh"
#include "ops/kv_cache/int8_rows.h"
#include "ops/kv_cache/params.h"

namespace tilewright::cuda {
namespace {

constexpr const char* kSlotRule = "write_kv_cache: `slots` must be below the cache's size";

/// One head of one token in both caches.
struct Place {
  int64_t page;
  int64_t head;
  int64_t offset;

  /// The page is negative if there is nothing to write.
  TILEWRIGHT_DEVICE static Place of(const WriteKvCacheParams& params, const Guard& in_cache,
                                    int64_t token, int64_t head) {
    const int64_t slot = params.slots[token];
    const int64_t page_size = params.key_cache.page_size;
    if (slot < 0 || !in_cache.holds(slot < params.key_cache.page_count * page_size, slot)) {
      return {.page = -1, .head = head, .offset = 0};
    }
    return {slot / page_size, head, slot % page_size};
  }

  /// Stores the channels from `channel` on, as far as the cache has them.
  template <bool kMayBeClassic, class T, int kCount>
  TILEWRIGHT_DEVICE void store(const PagedCache& cache, int64_t channel,
                               const Chunk<T, kCount>& chunk) const {
    const int64_t count = cache.width - channel;
    if (!kMayBeClassic || !cache.is_classic()) {
      return store_chunk(reinterpret_cast<T*>(cache.row(page, head, offset)) + channel, chunk,
                         count);
    }
    T* const first = reinterpret_cast<T*>(cache.element(page, head, offset, channel));
    if (cache.chunk >= kCount) return store_chunk(first, chunk, count);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int byte = i * sizeof(T);
      const int64_t inside = i & (cache.chunk - 1);
      auto* const target =
          reinterpret_cast<BitsOf<T>*>(first + (i - inside) * cache.page_size + inside);
      if (i < count) *target = chunk.words[byte / 4] >> byte % 4 * 8;
    }
  }
};

template <class T, int kCount>
TILEWRIGHT_DEVICE Chunk<T, kCount> read(const std::byte* row, const PagedCache& cache,
                                        int64_t channel) {
  return load_chunk<kCount>(reinterpret_cast<const T*>(row) + channel, cache.width - channel);
}

/// A thread stores the same channels of one head's key and value. In a classic page, neighbouring
/// tokens lie side by side, so neighbouring threads take them.
template <class T, bool kClassic>
struct WriteToken {
  static constexpr int kCount = kPerVector<T>;
  WriteKvCacheParams params;
  Divisor pieces_per_head;
  Guard in_cache{kSlotRule};

  TILEWRIGHT_DEVICE void operator()(int64_t row, int64_t column) const {
    const int64_t token = kClassic ? column : row;
    const int64_t piece = kClassic ? row : column;
    const int64_t head = piece / pieces_per_head;
    const int64_t channel = piece % pieces_per_head * kCount;
    const auto key = read<T, kCount>(params.key.at(token, head), params.key_cache, channel);
    const auto value = read<T, kCount>(params.value.at(token, head), params.value_cache, channel);
    const Place place = Place::of(params, in_cache, token, head);
    if (place.page < 0) return;
    const auto write = [&](const PagedCache& cache,
                           const Chunk<T, kCount>& chunk) TILEWRIGHT_INLINED {
      if (cache.dtype() == params.key.dtype) return place.store<kClassic>(cache, channel, chunk);
      const auto values = decode(chunk);
      const auto scaled = generate<kCount>([&](int i) { return values[i] / cache.scale; });
      visit_float_or_float8(cache.dtype(), [&]<class Stored>() {
        place.store<kClassic>(cache, channel, encode<Stored>(scaled));
      });
    };
    write(params.key_cache, key);
    write(params.value_cache, value);
  }
};

/// A warp stores one head's key or value. It reads the row twice, the second time from L1.
template <class T>
struct WriteInt8 {
  static constexpr int kCount = 4;
  WriteKvCacheParams params;
  Guard in_cache{kSlotRule};

  TILEWRIGHT_DEVICE void operator()(int64_t token, int64_t thread) const {
    const bool is_value = thread / kWarp % 2 != 0;
    const Place place = Place::of(params, in_cache, token, thread / kWarp / 2);
    if (place.page < 0) return;
    const PagedCache& cache = is_value ? params.value_cache : params.key_cache;
    const std::byte* const source = (is_value ? params.value : params.key).at(token, place.head);
    const auto for_each_chunk = [&](const auto& use) {
#pragma unroll 1
      for (int64_t channel = lane_index() * kCount; channel < cache.width;
           channel += kWarp * kCount) {
        use(channel, decode(read<T, kCount>(source, cache, channel)));
      }
    };
    float amax = 0;
    for_each_chunk([&](int64_t /*channel*/, const Values<kCount>& values) {
      for (const float value : values.values) amax = greater(fabsf(value), amax);
    });
    const Int8Row row(max_over(amax));
    const ScaleTable& scales = is_value ? params.value_scales : params.key_scales;
    if (lane_index() == 0) scales.at(place.page, place.head, place.offset) = row.scale();
    for_each_chunk([&](int64_t channel, const Values<kCount>& values) {
      Chunk<std::int8_t, kCount> codes{};
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        codes.words[0] |= (__float_as_uint(row.code_of(values[i])) & 0xFFU) << 8 * i;
      }
      place.store<true>(cache, channel, codes);
    });
  }
};

/// A request's tokens are shared among `kThreads` threads.
struct MapRequest {
  static constexpr int kThreads = 256;
  MapSlotsParams params;
  Guard in_batch{"map_slots: `query_starts` must ascend within the tokens"};
  Guard in_table{"map_slots: `positions` must fall within the pages of a request"};
  Guard in_dtype{"map_slots: `page_table` must give slots that fit the dtype of `slots`"};

  TILEWRIGHT_DEVICE void operator()(int64_t request, int64_t thread) const {
    const Range tokens = {params.query_starts[request], params.query_starts[request + 1]};
    const int64_t count = min(params.slots.count(), params.positions.count());
    if (!in_batch.holds(tokens.begin >= 0, tokens.begin) ||
        !in_batch.holds(tokens.begin <= tokens.end && tokens.end <= count, tokens.end)) {
      return;
    }
    for (int64_t token = tokens.begin + thread; token < tokens.end; token += kThreads) {
      const int64_t position = params.positions[token];
      params.slots.set(token, has_slot(request, position) ? params.slot_of(request, position) : -1);
    }
  }

  TILEWRIGHT_DEVICE bool has_slot(int64_t request, int64_t position) const {
    const int64_t column = position / params.page_size;
    if (position < 0 || !in_table.holds(column < params.page_table.columns(), position)) {
      return false;
    }
    const int64_t page = params.page_table(request, column);
    return in_dtype.holds(page < params.page_limit, page);
  }
};

void write(const WriteKvCacheParams& params, cudaStream_t stream) {
  visit_float(params.key.dtype, [&]<class T>() {
    const int64_t tokens = params.slots.count();
    if (params.key_cache.dtype() == DType::kInt8) {
      return for_each_piece(tokens, 2 * params.key_cache.heads * kWarp, stream,
                            WriteInt8<T>{params});
    }
    const int64_t width = std::max(params.key_cache.width, params.value_cache.width);
    const Divisor per_head(ceil_div(width, kPerVector<T>));
    const int64_t pieces = params.key_cache.heads * per_head.value();
    if (params.key_cache.is_classic()) {
      return for_each_piece(pieces, tokens, stream, WriteToken<T, true>{params, per_head});
    }
    for_each_piece(tokens, pieces, stream, WriteToken<T, false>{params, per_head});
  });
}

void map(const MapSlotsParams& params, cudaStream_t stream) {
  for_each_piece(params.query_starts.count() - 1, MapRequest::kThreads, stream, MapRequest{params});
}

}  // namespace

TILEWRIGHT_CUDA_ENTRY(write_kv_cache, WriteKvCacheParams, write)
TILEWRIGHT_CUDA_ENTRY(map_slots, MapSlotsParams, map)

}  // namespace tilewright::cuda
