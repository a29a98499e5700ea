// The small integer ops around a step.
#include <string>

#include "cuda/elementwise.cuh"
#include "cuda/guard.cuh"
#include "cuda/warp.cuh"
#include "ops/upkeep/params.h"

namespace tilewright::cuda {
namespace {

/// A request with a wrong value becomes padding, without pages.
struct Advance {
  AdvanceRequestsParams params;
  Guard in_table{"advance_requests: `key_counts` must be 0 or more, and leave room in the pages"};
  Guard in_slots{"advance_requests: `page_table` must give slots that fit the dtype of `slots`"};
  Guard in_tokens{"advance_requests: `sampled` must fit the dtype of `tokens`"};

  TILEWRIGHT_DEVICE void operator()(int64_t /*only_row*/, int64_t row) const {
    const bool is_request = row < params.sampled.count();
    if (is_request && is_valid(row)) return params.advance(row);
    params.pad(row);
    if (is_request && params.page_starts) {
      params.page_counts.set(row, 0);
      params.last_counts.set(row, 0);
    }
  }

  TILEWRIGHT_DEVICE bool is_valid(int64_t request) const {
    const int64_t position = params.key_counts[request];
    if (!in_table.holds(Range{0, params.position_limit}.contains(position), position)) return false;
    const int64_t page = params.page_at(request, position);
    const int64_t token = params.sampled[request];
    return in_slots.holds(page < params.page_limit, page) &&
           in_tokens.holds(params.holds_token(token), token);
  }
};

/// A row's warps each add up the counts before it, and then share out its pages.
struct ListPages {
  static constexpr int kThreads = kElementwiseThreads;
  AdvanceRequestsParams params;
  Guard in_list{"advance_requests: `pages` must have room for every request's"};

  TILEWRIGHT_DEVICE void operator()(int64_t row, int64_t thread) const {
    const int64_t requests = params.sampled.count();
    int64_t earlier = 0;
    for (int64_t i = lane_index(); i < min(row, requests); i += kWarp)
      earlier += params.page_counts[i];
    const int64_t start = sum_over(earlier);
    if (thread == 0) params.page_starts.set(row, min(start, params.list_limit));
    const int64_t count = row < requests ? params.page_counts[row] : 0;
    if (!in_list.holds(start + count <= params.list_limit, start + count)) return;
    for (int64_t i = thread; i < count; i += kThreads) {
      params.pages.set(start + i, params.page_table(row, i));
    }
  }
};

template <class T>
struct Mask {
  MaskVocabularyParams params;

  TILEWRIGHT_DEVICE void operator()(int64_t index, int64_t /*only_piece*/) const {
    params.mask<T>(index);
  }
};

void advance(const AdvanceRequestsParams& params, cudaStream_t stream) {
  for_each_piece(1, params.tokens.count(), stream, Advance{params});
  for_each_piece(params.page_starts.count(), ListPages::kThreads, stream, ListPages{params});
}

void mask(const MaskVocabularyParams& params, cudaStream_t stream) {
  params.visit_ids(
      [&]<class T>() { for_each_piece(params.ids.count(), 1, stream, Mask<T>{params}); });
}

}  // namespace

TILEWRIGHT_CUDA_ENTRY(advance_requests, AdvanceRequestsParams, advance)
TILEWRIGHT_CUDA_ENTRY(mask_vocabulary, MaskVocabularyParams, mask)

/// Unlike an op, it creates no context on the GPU.
extern "C" TILEWRIGHT_API void tilewright_cuda_cuda_attribute(const void* untyped,
                                                              const Device& device) {
  const auto& [attribute, value] = *static_cast<const CudaAttributeParams*>(untyped);
  const int index = device.index < 0 ? current_device() : device.index;
  const cudaError_t status =
      cudaDeviceGetAttribute(value, static_cast<cudaDeviceAttr>(attribute), index);
  if (status != cudaSuccess) cudaGetLastError();  // Or another library would find it, as its own.
  if (status == cudaErrorInvalidValue) {
    throw ValueError("cuda_attribute: `attribute` must be a cudaDeviceAttr, got " +
                     std::to_string(attribute));
  }
  if (status == cudaErrorInvalidDevice) {
    throw ValueError("cuda_attribute: `device` must be a GPU's index, got " +
                     std::to_string(index));
  }
  check(status);
}

}  // namespace tilewright::cuda
