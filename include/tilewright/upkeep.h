// What an engine does between steps: it moves cache pages, and readies the next step's tokens.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "tilewright/export.h"
#include "tilewright/tensor.h"

namespace tilewright {

using TensorList = std::vector<Tensor>;

/// For each row (s, d) of `pairs`, copies page s to page d in each of `caches`, or from each of
/// `sources` to its cache. A cache is `[pages, ...]`, and each page is one run of bytes.
///
/// Caches and sources may be on a GPU or on the host, each list as a whole. `pairs` is on the host,
/// or on the GPU if both lists are. Of equal destinations the last wins, and within a cache no
/// destination may also be a source. Pairs on a GPU must keep to distinct destinations.
TILEWRIGHT_API void copy_pages(const TensorList& caches, const Tensor& pairs,
                               const std::optional<TensorList>& sources = {});

/// In place, reads each of the distinct `pages` of each cache as `[rows, columns, rest]`, and
/// rewrites it as `[columns, rows, rest]`. `pages` is with the caches, or on the host.
TILEWRIGHT_API void transpose_pages(const TensorList& caches, const Tensor& pages,
                                    std::int64_t rows, std::int64_t columns);

/// A batch's pages as one list, as `AttentionOptions::page_starts` takes them. All or none.
struct PageListOptions {
  Tensor pages;        ///< Entries after the last request's are left alone.
  Tensor page_starts;  ///< `[rows + 1]` or longer. Entries after the requests' get the total.
  Tensor page_counts;  ///< `[requests]`
  Tensor last_counts;  ///< `[requests]`: the keys in the last page.
};

/// Readies a decode step. Request r, with p = `key_counts[r]`, gets the token `sampled[r]`, the
/// position p, that position's slot in row r of `page_table`, and the key count p + 1. Later rows
/// of `tokens` and `positions` become 0, and those of `slots` -1.
TILEWRIGHT_API void advance_requests(const Tensor& tokens, const Tensor& positions,
                                     const Tensor& slots, const Tensor& key_counts,
                                     const Tensor& sampled, const Tensor& page_table,
                                     std::int64_t page_size, const PageListOptions& list = {});

/// One shard of an embedding table has the ids from `start` up to `end`, then `padding` unused
/// rows, and then the ids from `added_start` up to `added_end`.
struct VocabularyShard {
  std::int64_t start = 0;
  std::int64_t end = 0;
  std::int64_t padding = 0;
  std::int64_t added_start = 0;
  std::int64_t added_end = 0;
};

/// `out` gets the row of each of `ids` in the shard, or 0 if it has none, and the bool `outside`
/// whether that is so.
TILEWRIGHT_API void mask_vocabulary(const Tensor& out, const Tensor& outside, const Tensor& ids,
                                    const VocabularyShard& shard);

/// The value of a `cudaDeviceAttr`. A negative `device` is the current one.
TILEWRIGHT_API int cuda_attribute(std::int64_t attribute, std::int64_t device);

}  // namespace tilewright
