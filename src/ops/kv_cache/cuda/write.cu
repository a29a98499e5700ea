// Cache writes and the slots that address them. On a GPU, packed pages are row-major.
#include "cuda/chunk.cuh"
#include "cuda/elementwise.cuh"
#include "cuda/guard.cuh"
#include "ops/kv_cache/params.h"

namespace tilewright::cuda {
namespace {

/// A thread stores the same channels of one head's key and value.
template <class T>
struct WriteToken {
  static constexpr int kCount = kPerVector<T>;
  WriteKvCacheParams params;
  Divisor pieces_per_head;
  Guard in_cache{"write_kv_cache: `slots` must be below the cache's size"};

  TILEWRIGHT_DEVICE void operator()(int64_t token, int64_t piece) const {
    const int64_t head = piece / pieces_per_head;
    const int64_t channel = piece % pieces_per_head * kCount;
    const auto read = [&](const HeadRows& source, const PagedCache& cache) {
      return load_chunk<kCount>(reinterpret_cast<const T*>(source.at(token, head)) + channel,
                                cache.width - channel);
    };
    const auto key = read(params.key, params.key_cache);
    const auto value = read(params.value, params.value_cache);

    const int64_t slot = params.slots[token];
    const int64_t page_size = params.key_cache.page_size;
    if (slot < 0 || !in_cache.holds(slot < params.key_cache.page_count * page_size, slot)) return;
    const auto write = [&](const PagedCache& cache, const Chunk<T, kCount>& chunk) {
      std::byte* const target =
          cache.row(slot / page_size, head, slot % page_size) + channel * size_of(cache.dtype());
      const int64_t count = cache.width - channel;
      if (cache.dtype() == params.key.dtype) {
        return store_chunk(reinterpret_cast<T*>(target), chunk, count);
      }
      const auto values = decode(chunk);
      store_values(target, cache.dtype(),
                   generate<kCount>([&](int i) { return values[i] / cache.scale; }), count);
    };
    write(params.key_cache, key);
    write(params.value_cache, value);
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
    const int64_t width = std::max(params.key_cache.width, params.value_cache.width);
    const Divisor per_head(ceil_div(width, kPerVector<T>));
    const int64_t pieces = params.key_cache.heads * per_head.value();
    for_each_piece(params.slots.count(), pieces, stream, WriteToken<T>{params, per_head});
  });
}

void map(const MapSlotsParams& params, cudaStream_t stream) {
  for_each_piece(params.query_starts.count() - 1, MapRequest::kThreads, stream, MapRequest{params});
}

}  // namespace

TILEWRIGHT_CUDA_ENTRY(write_kv_cache, WriteKvCacheParams, write)
TILEWRIGHT_CUDA_ENTRY(map_slots, MapSlotsParams, map)

}  // namespace tilewright::cuda
