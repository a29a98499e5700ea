// Checks on lists of caches, which are too long for `Checks` to compare each with every other.
#pragma once

#include <string>
#include <vector>

#include "core/checks.h"
#include "tilewright/upkeep.h"

namespace tilewright {

/// A list of caches on one device, each `[pages, ...]` with pages that are runs of bytes.
class CacheList {
 public:
  CacheList(const char* op, const char* name, const TensorList& caches, bool written);

  [[nodiscard]] const TensorList& tensors() const { return caches_; }
  [[nodiscard]] bool on_host() const { return caches_.front().device.kind == DeviceKind::kCpu; }

  /// The pages that all of them have.
  [[nodiscard]] int64_t page_count() const { return page_count_; }

  /// "caches[3]", or "caches" for the only one.
  [[nodiscard]] std::string name_of(std::size_t index) const;

 private:
  const char* name_;
  const TensorList& caches_;
  int64_t page_count_;
};

/// The bytes of one page, and from each to the next.
int64_t page_bytes(const Tensor& cache);
int64_t page_stride(const Tensor& cache);

/// Whether a page's elements are in row-major order.
bool has_plain_pages(const Tensor& cache);

bool same_device(const Tensor& a, const Tensor& b);

/// Refuses any of `caches` that overlaps another, a source or the page `numbers`. A cache may be
/// its own source.
void check_apart(const Checks& checks, const CacheList& caches, const CacheList& sources,
                 const char* numbers_name, const Tensor& numbers);

}  // namespace tilewright
