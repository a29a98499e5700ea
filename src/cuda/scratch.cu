#include "cuda/scratch.cuh"

#include <algorithm>
#include <bit>
#include <map>
#include <memory>
#include <thread>
#include <tuple>
#include <vector>

namespace tilewright::cuda {
namespace {

constexpr std::size_t kCounterBytes = Scratch::kCounters * sizeof(unsigned);
constexpr std::size_t kSmallestBlock = 1 << 20;

struct Block {
  int device;
  std::size_t bytes;
  std::byte* memory;
};

/// The device, the stream, the capture that it is in, and for the per-thread stream its thread.
using LaneKey = std::tuple<int, cudaStream_t, std::uint64_t, std::thread::id>;

struct Lane {
  LaneKey key;
  std::mutex mutex;
  /// Largest last. Queued kernels may still use the others, which together are smaller than it.
  std::vector<Block> blocks;
};

struct Registry {
  std::mutex mutex;
  std::map<LaneKey, Lane> lanes;
  std::vector<Block> spare;
};

// Never destroyed: graphs may outlive static objects.
Registry& registry() {
  static auto* const instance = new Registry;
  return *instance;
}

// CUDA calls this once a graph and all its launches are gone. It may not call CUDA.
void retire(void* untyped) {
  const Lane& lane = *static_cast<Lane*>(untyped);
  Registry& all = registry();
  const std::scoped_lock lock(all.mutex);
  all.spare.insert(all.spare.end(), lane.blocks.begin(), lane.blocks.end());
  all.lanes.erase(LaneKey(lane.key));
}

Lane& lane_of(int device, cudaStream_t stream) {
  cudaStreamCaptureStatus status{};
  unsigned long long capture = 0;
  cudaGraph_t graph = nullptr;
  check(cudaStreamGetCaptureInfo(stream, &status, &capture, &graph));
  const bool captured = status == cudaStreamCaptureStatusActive;
  const LaneKey key{device, stream, captured ? capture + 1 : 0,
                    stream == cudaStreamPerThread ? std::this_thread::get_id() : std::thread::id()};

  std::unique_lock lock(registry().mutex);
  const auto [entry, is_new] = registry().lanes.try_emplace(key);
  Lane& lane = entry->second;
  if (is_new) lane.key = key;
  lock.unlock();
  if (is_new && captured) {
    cudaUserObject_t owner = nullptr;
    check(cudaUserObjectCreate(&owner, &lane, retire, 1, cudaUserObjectNoDestructorSync));
    check(cudaGraphRetainUserObject(graph, owner, 1, cudaGraphUserObjectMove));
  }
  return lane;
}

Block allocate(int device, std::size_t bytes) {
  {
    Registry& all = registry();
    const std::scoped_lock lock(all.mutex);
    const auto fits = std::ranges::find_if(
        all.spare, [&](const Block& each) { return each.device == device && each.bytes == bytes; });
    if (fits != all.spare.end()) {
      const Block block = *fits;
      all.spare.erase(fits);
      return block;
    }
  }
  const AllowAllocation allow;
  Block block{.device = device, .bytes = bytes};
  check(cudaMalloc(&block.memory, bytes));
  // On a stream of its own, which no graph is capturing.
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  check(cudaMemsetAsync(block.memory, 0, kCounterBytes, stream));
  check(cudaStreamSynchronize(stream));
  check(cudaStreamDestroy(stream));
  return block;
}

}  // namespace

Scratch::Scratch(cudaStream_t stream, int64_t bytes) {
  const int device = current_device();
  Lane& lane = lane_of(device, stream);
  lock_ = std::unique_lock(lane.mutex);
  const std::size_t size = std::bit_ceil(std::max(kCounterBytes + bytes, kSmallestBlock));
  if (lane.blocks.empty() || lane.blocks.back().bytes < size) {
    lane.blocks.push_back(allocate(device, size));
  }
  block_ = lane.blocks.back().memory;
}

}  // namespace tilewright::cuda
