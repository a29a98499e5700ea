// The driver takes microseconds for each copy of memory that is not pinned. So small pages pass
// through two pinned buffers instead: the host fills or empties one while the GPU has the other.
#include <array>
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

  void copy_on_host() const { copy_with_side(true, params_->copy_on_host); }

  void copy_on_device(cudaStream_t stream) const {
    copy_with_side(false, [&](const CopyPagesParams& part) { copy_mapped(part, stream); });
    check(cudaEventRecord(buffer_->used, stream));
  }

  void await_device() const { check(cudaEventSynchronize(buffer_->used)); }

 private:
  // Calls `copy` for the move between the buffer and the side that is `on_host`, or is not.
  template <class Copy>
  void copy_with_side(bool on_host, const Copy& copy) const {
    CopyPagesParams part = *params_;
    const bool fills = part.sources.on_host == on_host;
    std::vector<std::byte*> starts(caches_.size());
    for (int64_t i = 0; i < caches_.size(); ++i)
      starts[i] = buffer_->data + i * pairs_.size() * part.page_bytes;
    std::vector<PagePair> own(pairs_.size());
    for (int64_t i = 0; i < pairs_.size(); ++i) {
      own[i] = fills ? PagePair{part.pairs.sources[pairs_.begin + i], i}
                     : PagePair{i, part.pairs.targets[pairs_.begin + i]};
    }
    PageArrays& cached = fills ? part.sources : part.targets;
    cached.starts = cached.starts.subspan(caches_.begin, caches_.size());
    (fills ? part.targets : part.sources) =
        PageArrays{starts, part.page_bytes, pairs_.size(), true};
    part.pairs = PagePairs::of(own);
    copy(part);
  }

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
  const auto& [targets, sources, pairs, bytes, copy_on_host] = params;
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
