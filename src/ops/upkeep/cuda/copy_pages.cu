// One kernel copies the pages of many caches, in pinned host memory as well as on the GPU.
#include "ops/upkeep/cuda/copy_pages.cuh"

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

void launch(CopyPagesParams params, cudaStream_t stream) {
  std::vector<std::byte*> mapped;
  if (!map_to_device(params.targets.on_host ? params.targets : params.sources, mapped)) {
    return copy_pageable(params, stream);
  }
  copy_mapped(params, stream);
}

}  // namespace

void copy_mapped(const CopyPagesParams& params, cudaStream_t stream) {
  const Guard in_cache("copy_pages: `pairs` must name pages of the caches");
  PageBatch::for_each(
      params.targets, params.sources, params.pairs, in_cache, [&](const PageBatch& batch) {
        batch.visit_word(params.page_bytes, [&]<class Word>() {
          const int64_t words = params.page_bytes / sizeof(Word);
          const int64_t threads = ceil_div(words, kWordsTogether);
          for_each_piece(batch.count(), threads, stream, CopyPage<Word>{words, threads, batch});
        });
      });
}

TILEWRIGHT_CUDA_ENTRY(copy_pages, CopyPagesParams, launch)

}  // namespace tilewright::cuda
