#include "core/overlap.h"

#include "core/common.h"

namespace tilewright {
namespace {

int64_t address_of(const Tensor& tensor) { return reinterpret_cast<std::intptr_t>(tensor.data); }

// Bytes from the first element to the end of the last, ignoring steps of whole `period`s.
int64_t span_of(const Tensor& tensor, int64_t period = 0) {
  const int64_t element = size_of(tensor.dtype);
  int64_t span = element;
  for (int dim = 0; dim < tensor.rank; ++dim) {
    const int64_t stride = tensor.strides[dim] * element;
    if (period == 0 || stride % period != 0) span += (tensor.shape[dim] - 1) * stride;
  }
  return span;
}

// Whether, modulo one of a's strides, the two views occupy separate intervals.
bool interleaves(const Tensor& a, const Tensor& b) {
  for (int dim = 0; dim < a.rank; ++dim) {
    const int64_t period = a.strides[dim] * size_of(a.dtype);
    if (period == 0) continue;
    const int64_t gap = ((address_of(b) - address_of(a)) % period + period) % period;
    if (span_of(a, period) <= gap && gap + span_of(b, period) <= period) return true;
  }
  return false;
}

}  // namespace

bool same_view(const Tensor& a, const Tensor& b) {
  bool same = a.data == b.data && a.dtype == b.dtype && a.rank == b.rank;
  for (int dim = 0; same && dim < a.rank; ++dim) {
    same = a.shape[dim] == b.shape[dim] && (a.shape[dim] == 1 || a.strides[dim] == b.strides[dim]);
  }
  return same;
}

bool may_overlap(const Tensor& a, const Tensor& b) {
  const int64_t gap = address_of(b) - address_of(a);
  if (gap >= 0 ? gap >= span_of(a) : -gap >= span_of(b)) return false;
  return a.numel() > 0 && b.numel() > 0 && !interleaves(a, b) && !interleaves(b, a);
}

bool may_overlap_itself(const Tensor& tensor) {
  for (int dim = 0; dim < tensor.rank; ++dim) {
    if (tensor.shape[dim] <= 1) continue;
    // Each step must clear everything that the finer dimensions reach.
    int64_t reach = 0;
    for (int other = 0; other < tensor.rank; ++other) {
      if (other != dim && tensor.strides[other] <= tensor.strides[dim]) {
        reach += (tensor.shape[other] - 1) * tensor.strides[other];
      }
    }
    if (tensor.strides[dim] <= reach) return tensor.numel() > 0;
  }
  return false;
}

}  // namespace tilewright
