// The driver takes microseconds for each copy of memory that is not pinned. So small pages pass
// through two pinned buffers instead: the host fills or empties one while the GPU has the other.
#include <array>
#include <cstring>
#include <map>
#include <mutex>
#include <vector>

#include "ops/upkeep/cuda/copy_pages.cuh"

namespace tilewright::cuda {
namespace {

constexpr int64_t kBufferBytes = 1 << 20;

/// It lasts as long as the process.
struct Buffer {
  Buffer() {
    check(cudaMallocHost(&data, kBufferBytes));
    check(cudaEventCreateWithFlags(&used, cudaEventDisableTiming));
  }

  std::byte* data = nullptr;
  cudaEvent_t used = nullptr;
};

/// Some pages of some caches, side by side in a buffer.
class Load {
 public:
  Load(const CopyPagesParams& params, const Buffer& buffer, Range caches, Range pairs)
      : params_(&params), buffer_(&buffer), caches_(caches), pairs_(pairs) {}

  /// Between the buffer and the host's caches.
  void copy_on_host() const {
    const auto& [targets, sources, numbers, bytes] = *params_;
    std::byte* place = buffer_->data;
    for (int64_t cache = caches_.begin; cache < caches_.end; ++cache) {
      for (int64_t pair = pairs_.begin; pair < pairs_.end; ++pair, place += bytes) {
        if (targets.on_host) {
          std::memcpy(targets.page(cache, numbers.targets[pair]), place, bytes);
        } else {
          std::memcpy(place, sources.page(cache, numbers.sources[pair]), bytes);
        }
      }
    }
  }

  /// Between the buffer and the GPU's caches.
  void copy_on_device(cudaStream_t stream) const {
    const auto& [targets, sources, numbers, bytes] = *params_;
    std::vector<std::byte*> starts;
    for (int64_t i = 0; i < caches_.size(); ++i)
      starts.push_back(buffer_->data + i * pairs_.size() * bytes);
    const PageArrays buffered{starts, bytes, pairs_.size(), true};
    PageArrays cached = targets.on_host ? sources : targets;
    cached.starts = cached.starts.subspan(caches_.begin, caches_.size());
    std::vector<PagePair> own;
    for (int64_t i = 0; i < pairs_.size(); ++i) {
      own.push_back(targets.on_host ? PagePair{numbers.sources[pairs_.begin + i], i}
                                    : PagePair{i, numbers.targets[pairs_.begin + i]});
    }
    copy_mapped({.targets = targets.on_host ? buffered : cached,
                 .sources = targets.on_host ? cached : buffered,
                 .pairs = PagePairs::of(own),
                 .page_bytes = bytes},
                stream);
    check(cudaEventRecord(buffer_->used, stream));
  }

  void await_device() const { check(cudaEventSynchronize(buffer_->used)); }

 private:
  const CopyPagesParams* params_;
  const Buffer* buffer_;
  Range caches_;
  Range pairs_;
};

std::vector<Load> loads_of(const CopyPagesParams& params, const std::array<Buffer, 2>& buffers) {
  const Range caches = {0, std::ssize(params.targets.starts)};
  const Range pairs = {0, params.pairs.targets.count()};
  const int64_t room = kBufferBytes / params.page_bytes;
  const int64_t pair_step = std::min(room, pairs.end);
  const int64_t cache_step = room / pair_step;
  std::vector<Load> loads;
  for (int64_t cache = 0; cache < caches.end; cache += cache_step) {
    for (int64_t pair = 0; pair < pairs.end; pair += pair_step) {
      loads.emplace_back(params, buffers[loads.size() % 2],
                         caches.within({cache, cache + cache_step}),
                         pairs.within({pair, pair + pair_step}));
    }
  }
  return loads;
}

void copy_through_driver(const CopyPagesParams& params, cudaStream_t stream) {
  const auto& [targets, sources, pairs, bytes] = params;
  for (int64_t cache = 0; cache < std::ssize(targets.starts); ++cache) {
    for (int64_t pair = 0; pair < pairs.targets.count(); ++pair) {
      check(cudaMemcpyAsync(targets.page(cache, pairs.targets[pair]),
                            sources.page(cache, pairs.sources[pair]), bytes, cudaMemcpyDefault,
                            stream));
    }
  }
}

}  // namespace

void copy_pageable(const CopyPagesParams& params, cudaStream_t stream) {
  cudaStreamCaptureStatus status{};
  check(cudaStreamIsCapturing(stream, &status));
  if (status != cudaStreamCaptureStatusNone) {
    throw ValueError("caches on the host must be pinned while a graph is captured");
  }
  if (params.page_bytes > kBufferBytes) return copy_through_driver(params, stream);

  static std::mutex mutex;
  static std::map<int, std::array<Buffer, 2>> buffers;
  const std::scoped_lock lock(mutex);
  const std::vector<Load> loads = loads_of(params, buffers[current_device()]);
  const auto start = [&](const Load& load) {
    load.await_device();
    if (params.sources.on_host) load.copy_on_host();
    load.copy_on_device(stream);
  };
  start(loads.front());
  for (std::size_t i = 0; i < loads.size(); ++i) {
    if (i + 1 < loads.size()) start(loads[i + 1]);
    if (params.sources.on_host) continue;
    loads[i].await_device();
    loads[i].copy_on_host();
  }
}

}  // namespace tilewright::cuda
