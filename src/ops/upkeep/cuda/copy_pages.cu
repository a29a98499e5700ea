// One kernel copies the pages of many caches, in pinned host memory as well as on the GPU.
#include <vector>

#include "cuda/elementwise.cuh"
#include "ops/upkeep/cuda/page_batch.cuh"

namespace tilewright::cuda {
namespace {

constexpr int kWordsTogether = 4;

template <class Word>
struct CopyPage {
  int64_t words;
  int64_t threads;
  PageBatch batch;

  TILEWRIGHT_DEVICE void operator()(int64_t page, int64_t thread) const {
    const auto [target, source] = batch.pages(page);
    if (target == source) return;
    Word held[kWordsTogether] = {};
#pragma unroll
    for (int i = 0; i < kWordsTogether; ++i) {
      const int64_t word = thread + i * threads;
      if (word < words) held[i] = reinterpret_cast<const Word*>(source)[word];
    }
#pragma unroll
    for (int i = 0; i < kWordsTogether; ++i) {
      const int64_t word = thread + i * threads;
      if (word < words) reinterpret_cast<Word*>(target)[word] = held[i];
    }
  }
};

// Gives `arrays` the GPU's addresses of its caches, kept in `mapped`. False if any is not pinned.
bool map_to_device(PageArrays& arrays, std::vector<std::byte*>& mapped) {
  if (!arrays.on_host) return true;
  for (std::byte* const start : arrays.starts) {
    cudaPointerAttributes attributes{};
    check(cudaPointerGetAttributes(&attributes, start));
    if (attributes.devicePointer == nullptr || attributes.type == cudaMemoryTypeUnregistered)
      return false;
    mapped.push_back(static_cast<std::byte*>(attributes.devicePointer));
  }
  arrays.starts = mapped;
  return true;
}

// The driver stages memory that is not pinned. It gets each run of neighbouring pages at once.
void copy_through_driver(const CopyPagesParams& params, cudaStream_t stream) {
  const auto& [targets, sources, pairs, bytes] = params;
  const bool joins = targets.stride == bytes && sources.stride == bytes;
  for (int64_t first = 0, count = 0; first < pairs.targets.count(); first += count) {
    const int64_t target = pairs.targets[first];
    const int64_t source = pairs.sources[first];
    count = 1;
    while (joins && first + count < pairs.targets.count() &&
           pairs.targets[first + count] == target + count &&
           pairs.sources[first + count] == source + count) {
      ++count;
    }
    for (int64_t cache = 0; cache < std::ssize(targets.starts); ++cache) {
      check(cudaMemcpyAsync(targets.page(cache, target), sources.page(cache, source), count * bytes,
                            cudaMemcpyDefault, stream));
    }
  }
}

void launch(const CopyPagesParams& params, cudaStream_t stream) {
  PageArrays targets = params.targets;
  PageArrays sources = params.sources;
  std::vector<std::byte*> mapped;  // At most one side is on the host.
  if (!map_to_device(targets, mapped) || !map_to_device(sources, mapped)) {
    return copy_through_driver(params, stream);
  }
  const Guard in_cache("copy_pages: `pairs` must name pages of the caches");
  PageBatch::for_each(targets, sources, params.pairs, in_cache, [&](const PageBatch& batch) {
    batch.visit_word(params.page_bytes, [&]<class Word>() {
      const int64_t words = params.page_bytes / sizeof(Word);
      const int64_t threads = ceil_div(words, kWordsTogether);
      for_each_piece(batch.count(), threads, stream, CopyPage<Word>{words, threads, batch});
    });
  });
}

}  // namespace

TILEWRIGHT_CUDA_ENTRY(copy_pages, CopyPagesParams, launch)

}  // namespace tilewright::cuda
