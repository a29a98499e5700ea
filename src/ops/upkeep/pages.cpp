// Copying and transposing pages. Caches whose pages are alike go to a back end together.
#include <algorithm>
#include <map>

#include "core/overlap.h"
#include "ops/launch.h"
#include "ops/upkeep/cache_lists.h"
#include "ops/upkeep/params.h"

namespace tilewright {
namespace {

// Ordered by target. Equal targets keep their order.
std::vector<PagePair> sorted_pairs(const PagePairs& given) {
  std::vector<std::pair<int64_t, int64_t>> order(given.targets.count());
  for (int64_t i = 0; i < std::ssize(order); ++i) order[i] = {given.targets[i], i};
  std::ranges::sort(order);
  std::vector<PagePair> pairs;
  pairs.reserve(order.size());
  for (const auto& [target, index] : order) pairs.push_back({given.sources[index], target});
  return pairs;
}

Integers column_of(const Tensor& matrix, int64_t column) {
  const int64_t offset = column * matrix.strides[1] * size_of(matrix.dtype);
  return Integers(List::elements_of(matrix).part({0, matrix.size(0)}, offset));
}

// Copies run in any order, so those that a later one would overwrite are left out.
std::vector<PagePair> independent_pairs(const Checks& checks, const PagePairs& given,
                                        bool in_place) {
  std::vector<PagePair> pairs = sorted_pairs(given);
  for (const PagePair& pair : in_place ? std::span(pairs) : std::span<PagePair>()) {
    const auto writers = std::ranges::equal_range(pairs, pair.source, {}, &PagePair::target);
    checks.require(writers.empty() || (writers.size() == 1 && writers[0].source == pair.source),
                   "pairs", "have no page as both source and destination", pair.source);
  }
  const auto kept = std::ranges::unique(pairs.rbegin(), pairs.rend(), {}, &PagePair::target);
  pairs.erase(pairs.begin(), kept.begin().base());
  return pairs;
}

void check_sources(const Checks& checks, const CacheList& caches, const CacheList& sources) {
  for (std::size_t i = 0; i < caches.tensors().size(); ++i) {
    const Tensor& cache = caches.tensors()[i];
    const Tensor& source = sources.tensors()[i];
    const auto same_inside = [&](const auto& a, const auto& b) {
      return std::ranges::equal(std::span(a).first(cache.rank).subspan(1),
                                std::span(b).first(source.rank).subspan(1));
    };
    const bool same_order =
        (has_plain_pages(cache) && has_plain_pages(source)) ||
        (same_inside(cache.shape, source.shape) && same_inside(cache.strides, source.strides));
    const auto fail = [&](const std::string& expected, const std::string& got) {
      checks.fail(sources.name_of(i), text(expected, " like `", caches.name_of(i), "`"), got);
    };
    if (page_bytes(source) != page_bytes(cache)) {
      fail(text("have pages of ", page_bytes(cache), " bytes"), text(page_bytes(source)));
    }
    if (!same_order) fail("order a page's elements", "other strides");
    if (!caches.on_host() && !sources.on_host() && !same_device(cache, source)) {
      fail("be on the host or on a GPU", "another GPU");
    }
  }
}

// Returns whether they are on the host.
bool check_numbers(const Checks& checks, const char* name, const Tensor& numbers,
                   const CacheList& caches, const CacheList& sources) {
  check_apart(checks, caches, sources, name, numbers);
  if (numbers.device.kind == DeviceKind::kCpu) return true;
  const bool with_caches = same_device(numbers, caches.tensors().front()) &&
                           same_device(numbers, sources.tensors().front());
  checks.require(with_caches, name, "be on the host, or on the device of every cache",
                 text("cuda:", numbers.device.index));
  return false;
}

/// Calls `run(device, targets, sources, page_bytes)` for each set of caches with pages alike.
template <class Run>
void for_each_kind(const CacheList& caches, const CacheList& sources, const Run& run) {
  struct Starts {
    std::vector<std::byte*> targets;
    std::vector<std::byte*> sources;
  };
  std::map<std::array<int64_t, 3>, Starts> kinds;
  for (std::size_t i = 0; i < caches.tensors().size(); ++i) {
    const Tensor& cache = caches.tensors()[i];
    const Tensor& source = sources.tensors()[i];
    if (page_bytes(cache) == 0) continue;
    Starts& starts = kinds[{page_bytes(cache), page_stride(cache), page_stride(source)}];
    starts.targets.push_back(static_cast<std::byte*>(cache.data));
    starts.sources.push_back(static_cast<std::byte*>(source.data));
  }
  const Device& device = (caches.on_host() ? sources : caches).tensors().front().device;
  for (const auto& [kind, starts] : kinds) {
    run(device, PageArrays{starts.targets, kind[1], caches.page_count(), caches.on_host()},
        PageArrays{starts.sources, kind[2], sources.page_count(), sources.on_host()}, kind[0]);
  }
}

}  // namespace

void copy_pages(const TensorList& caches, const Tensor& pairs,
                const std::optional<TensorList>& sources) {
  constexpr const char* kName = CopyPagesParams::kName;
  Checks checks(kName);
  const CacheList to(kName, "caches", caches, true);
  checks.input("pairs", pairs).integer().shape({kAnySize, 2});
  const CacheList from = sources ? CacheList(kName, "sources", *sources, false) : to;
  checks.require(from.tensors().size() == caches.size(), "sources", "have one for each cache",
                 from.tensors().size());
  if (caches.empty()) return;
  if (sources) check_sources(checks, to, from);
  PagePairs numbers = {column_of(pairs, 0), column_of(pairs, 1),
                       check_numbers(checks, "pairs", pairs, to, from)};
  std::vector<PagePair> kept;
  if (numbers.on_host) {
    checks.within("pairs", numbers.sources, from.page_count());
    checks.within("pairs", numbers.targets, to.page_count());
    const bool in_place = !std::ranges::equal(caches, from.tensors(), std::not_fn(same_view));
    kept = independent_pairs(checks, numbers, in_place);
    numbers = PagePairs::of(kept);
  }
  if (!numbers.targets) return;
  for_each_kind(to, from,
                [&](const Device& device, const PageArrays& targets, const PageArrays& origins,
                    int64_t bytes) {
                  launch(device, CopyPagesParams{targets, origins, numbers, bytes,
                                                 cpu::dispatch<CopyPagesParams>});
                });
}

void transpose_pages(const TensorList& caches, const Tensor& pages, int64_t rows, int64_t columns) {
  constexpr int64_t kMostCells = 1 << 17;  // A GPU's block must hold a byte of each.
  Checks checks(TransposePagesParams::kName);
  const CacheList list(TransposePagesParams::kName, "caches", caches, true);
  checks.input("pages", pages).integer().shape({kAnySize});
  checks.require(rows > 0, "rows", "be positive", rows);
  checks.require(columns > 0, "columns", "be positive", columns);
  for (std::size_t i = 0; i < caches.size(); ++i) {
    const int64_t elements = page_bytes(caches[i]) / size_of(caches[i].dtype);
    if (!has_plain_pages(caches[i]))
      checks.fail(list.name_of(i), "have contiguous pages", "other strides");
    if (elements % rows != 0 || elements / rows % columns != 0) {
      checks.fail(list.name_of(i), text("have pages that divide into ", rows, " × ", columns),
                  text(elements, " elements"));
    }
  }
  if (caches.empty()) return;
  const bool moves = rows > 1 && columns > 1;
  checks.require(list.on_host() || !moves || rows <= kMostCells / columns, "rows",
                 "be at most 2^17 / `columns` on a GPU", rows);
  PagePairs numbers = {Integers(pages), Integers(pages),
                       check_numbers(checks, "pages", pages, list, list)};
  std::vector<PagePair> sorted;
  if (numbers.on_host) {
    checks.within("pages", numbers.targets, list.page_count());
    sorted = sorted_pairs(numbers);
    const auto repeat = std::ranges::adjacent_find(sorted, {}, &PagePair::target);
    if (repeat != sorted.end()) checks.fail("pages", "be distinct", text(repeat->target, " twice"));
    numbers = PagePairs::of(sorted);
  }
  if (!numbers.targets || !moves) return;
  for_each_kind(list, list,
                [&](const Device& device, const PageArrays& arrays, const PageArrays& /*same*/,
                    int64_t bytes) {
                  launch(device, TransposePagesParams{
                                     arrays, numbers, {rows, columns, bytes / rows / columns}});
                });
}

}  // namespace tilewright
