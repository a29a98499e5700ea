#include "ops/upkeep/cache_lists.h"

#include <algorithm>

#include "core/overlap.h"

namespace tilewright {
namespace {

// Bytes from the first element to the end of the last, over the dimensions from `first` on.
int64_t reach(const Tensor& tensor, int first) {
  int64_t elements = 1;
  for (int dim = first; dim < tensor.rank; ++dim) {
    elements += (tensor.shape[dim] - 1) * tensor.strides[dim];
  }
  return elements * size_of(tensor.dtype);
}

/// Where an argument lies in memory. One without a list is the page numbers.
struct Extent {
  Range bytes;
  const Tensor* tensor;
  const CacheList* list;
  std::size_t index;
};

}  // namespace

CacheList::CacheList(const char* op, const char* name, const TensorList& caches, bool written)
    : name_(name), caches_(caches), page_count_(std::numeric_limits<int64_t>::max()) {
  using enum DType;
  for (std::size_t i = 0; i < caches.size(); ++i) {
    const Tensor& cache = caches[i];
    const std::string own_name = name_of(i);
    Checks checks(op);
    (written ? checks.output(own_name.c_str(), cache) : checks.input(own_name.c_str(), cache))
        .dtype({kBFloat16, kFloat16, kFloat32, kFloat8E4M3, kFloat8E5M2, kInt64, kInt32, kInt16,
                kInt8, kUInt8, kBool})
        .min_rank(1);
    static_cast<void>(checks.finish());
    if (!same_device(cache, caches.front())) {
      checks.fail(own_name, text("be on the device of `", name_of(0), "`"), "another");
    }
    if (cache.numel() > 0 && reach(cache, 1) != page_bytes(cache)) {
      checks.fail(own_name, "have pages without gaps",
                  text(page_bytes(cache), " bytes spread over ", reach(cache, 1)));
    }
    page_count_ = std::min(page_count_, cache.size(0));
  }
}

std::string CacheList::name_of(std::size_t index) const {
  return caches_.size() == 1 ? name_ : name_ + ("[" + std::to_string(index) + "]");
}

int64_t page_bytes(const Tensor& cache) {
  int64_t bytes = size_of(cache.dtype);
  for (int dim = 1; dim < cache.rank; ++dim) bytes *= cache.shape[dim];
  return bytes;
}

int64_t page_stride(const Tensor& cache) { return cache.strides[0] * size_of(cache.dtype); }

bool has_plain_pages(const Tensor& cache) {
  int64_t stride = 1;
  for (int dim = cache.rank - 1; dim > 0; --dim) {
    if (cache.shape[dim] > 1 && cache.strides[dim] != stride) return cache.numel() == 0;
    stride *= cache.shape[dim];
  }
  return true;
}

bool same_device(const Tensor& a, const Tensor& b) {
  return a.device.kind == b.device.kind && a.device.index == b.device.index;
}

void check_apart(const Checks& checks, const CacheList& caches, const CacheList& sources,
                 const char* numbers_name, const Tensor& numbers) {
  std::vector<Extent> extents;
  const auto add = [&](const Tensor& tensor, const CacheList* list, std::size_t index) {
    const auto start = reinterpret_cast<std::intptr_t>(tensor.data);
    extents.push_back({{start, start + reach(tensor, 0)}, &tensor, list, index});
  };
  add(numbers, nullptr, 0);
  for (std::size_t i = 0; i < caches.tensors().size(); ++i) {
    add(caches.tensors()[i], &caches, i);
    if (!same_view(caches.tensors()[i], sources.tensors()[i]))
      add(sources.tensors()[i], &sources, i);
  }
  const auto check = [&](const Extent& written, const Extent& other) {
    if (written.list != &caches || !may_overlap(*written.tensor, *other.tensor)) return;
    const std::string name =
        other.list == nullptr ? numbers_name : other.list->name_of(other.index);
    checks.fail(caches.name_of(written.index), text("not overlap `", name, "`"),
                "views of the same memory");
  };
  std::ranges::sort(extents, {}, [](const Extent& extent) {
    return std::pair(extent.bytes.begin, extent.index);
  });
  for (auto first = extents.begin(); first != extents.end(); ++first) {
    for (auto next = first + 1; next != extents.end() && next->bytes.begin < first->bytes.end;
         ++next) {
      first->list == &caches ? check(*first, *next) : check(*next, *first);
    }
  }
}

}  // namespace tilewright
