#include <cstring>

#include "core/workspace.h"
#include "cpu/dispatch.h"
#include "cpu/threads.h"
#include "ops/upkeep/params.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {
namespace {

constexpr int64_t kBytesPerWorker = 64 << 10;
constexpr int64_t kIdsPerWorker = 32 << 10;

void transpose_page(std::byte* page, const CellMatrix& matrix, std::byte* scratch) {
  const auto [rows, columns, bytes] = matrix;
  std::memcpy(scratch, page, matrix.cells() * bytes);
  for (int64_t column = 0; column < columns; ++column) {
    for (int64_t row = 0; row < rows; ++row) {
      std::memcpy(page + (column * rows + row) * bytes, scratch + (row * columns + column) * bytes,
                  bytes);
    }
  }
}

// The compiler turns this loop into vectors.
template <class T>
void mask_run(T* out, bool* __restrict outside, const T* ids, int64_t count,
              const VocabularyShard shard) {
  for (int64_t i = 0; i < count; ++i) {
    const T row = MaskVocabularyParams::row_of(shard, ids[i]);
    out[i] = std::max<T>(row, 0);
    outside[i] = row < 0;
  }
}

}  // namespace

template <>
void run(const CopyPagesParams& params) {
  const int64_t pairs = params.pairs.targets.count();
  const int64_t pages = std::ssize(params.targets.starts) * pairs;
  const int workers = workers_for(pages * params.page_bytes, kBytesPerWorker);
  const int64_t parts = ceil_div(workers, pages);
  parallel_ranges(pages * parts, workers, [&](Range tasks, int /*worker*/) {
    for (int64_t task = tasks.begin; task < tasks.end; ++task) {
      const int64_t cache = task / parts / pairs;
      const int64_t pair = task / parts % pairs;
      const Range bytes = share_of(params.page_bytes, parts, task % parts);
      std::byte* const target = params.targets.page(cache, params.pairs.targets[pair]);
      const std::byte* const source = params.sources.page(cache, params.pairs.sources[pair]);
      if (target != source) std::memcpy(target + bytes.begin, source + bytes.begin, bytes.size());
    }
  });
}

template <>
void run(const TransposePagesParams& params) {
  const Integers& pages = params.pages.targets;
  const int64_t count = std::ssize(params.caches.starts) * pages.count();
  const int64_t page_bytes = params.matrix.cells() * params.matrix.cell_bytes;
  const int workers = workers_for(count * page_bytes, std::max(page_bytes, kBytesPerWorker));
  Workspace workspace;
  const auto scratch = workspace.take_each<std::byte>(workers, page_bytes);
  parallel_ranges(count, workers, [&](Range tasks, int worker) {
    for (int64_t task = tasks.begin; task < tasks.end; ++task) {
      transpose_page(params.caches.page(task / pages.count(), pages[task % pages.count()]),
                     params.matrix, scratch[worker]);
    }
  });
}

template <>
void run(const AdvanceRequestsParams& params) {
  const int64_t requests = params.sampled.count();
  for (int64_t request = 0; request < requests; ++request) params.advance(request);
  for (int64_t row = requests; row < params.tokens.count(); ++row) params.pad(row);
  int64_t start = 0;
  for (int64_t row = 0; row < params.page_starts.count(); ++row) {
    params.page_starts.set(row, start);
    const int64_t count = row < requests ? params.page_counts[row] : 0;
    for (int64_t i = 0; i < count; ++i) params.pages.set(start + i, params.page_table(row, i));
    start += count;
  }
}

template <>
void run(const MaskVocabularyParams& params) {
  const auto is_dense = [](const Rows& rows) {
    return rows.even_stride() == size_of(rows.dtype());
  };
  const bool dense = is_dense(params.out) && is_dense(params.outside) && is_dense(params.ids);
  const int64_t count = params.ids.count();
  params.visit_ids([&]<class T>() {
    parallel_ranges(count, workers_for(count, kIdsPerWorker), [&](Range own, int /*worker*/) {
      if (dense) {
        return mask_run(params.out.row<T>(own.begin), params.outside.row<bool>(own.begin),
                        params.ids.row<T>(own.begin), own.size(), params.shard);
      }
      for (int64_t i = own.begin; i < own.end; ++i) params.mask<T>(i);
    });
  });
}

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
