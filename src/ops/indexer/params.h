#pragma once

#include <algorithm>

#include "formats/floats.h"

namespace tilewright {

/// A bf16, f16 or f32 matrix.
class FloatTable {
 public:
  FloatTable() = default;
  explicit FloatTable(const Tensor& tensor)
      : first_row_(List(static_cast<std::byte*>(tensor.data), tensor.dtype, tensor.shape[1],
                        tensor.strides[1] * size_of(tensor.dtype))),
        row_stride_(tensor.strides[0] * size_of(tensor.dtype)) {}

  TILEWRIGHT_INLINE float operator()(int64_t row, int64_t column) const {
    return first_row_.moved(row * row_stride_)[column];
  }

 private:
  Floats first_row_;
  int64_t row_stride_ = 0;  // In bytes.
};

struct IndexedRequest {
  int64_t index = 0;
  Range queries;
  int64_t next_token = 0;  ///< After its queries and their padding.
  Range keys;              ///< In its page, or from 0 with a page table.
};

/// Which queries and keys belong together. Lengths are clamped, since a GPU's may be wrong.
struct IndexedBatch {
  int64_t requests;
  int64_t tokens;
  int64_t max_keys;  ///< Of one request.
  IntegerTable page_table;
  Integers key_counts;
  Integers key_ends;
  Integers query_ends;
  Integers query_counts;
  bool causal;

  /// A token that no request owns gets one with no queries.
  [[nodiscard]] TILEWRIGHT_INLINE IndexedRequest request_of(int64_t token) const {
    if (!query_ends) {
      const int64_t share = tokens / requests;
      const int64_t index = token / share;
      const int64_t count = query_counts ? clamped(query_counts[index], share) : share;
      return {index, {index * share, index * share + count}, (index + 1) * share, keys_of(index)};
    }
    Range found = {0, requests};
    while (!found.empty()) {
      const int64_t middle = found.begin + found.size() / 2;
      found =
          query_ends[middle] > token ? Range{found.begin, middle} : Range{middle + 1, found.end};
    }
    if (found.begin == requests) return {.next_token = tokens};
    const Range queries = between(query_ends, found.begin, tokens);
    return {found.begin, queries, queries.end, keys_of(found.begin)};
  }

  /// How many of its request's keys a token sees.
  [[nodiscard]] TILEWRIGHT_INLINE int64_t visible(const IndexedRequest& request,
                                                  int64_t token) const {
    if (!request.queries.contains(token)) return 0;
    return clamped(request.keys.size() - (causal ? request.queries.end - 1 - token : 0), max_keys);
  }

  /// The page that is number `ordinal` of a request's.
  [[nodiscard]] TILEWRIGHT_INLINE int64_t page_of(int64_t request, int64_t ordinal) const {
    if (page_table.columns() > 0) return page_table(request, ordinal);
    return key_ends ? 0 : request;
  }

  [[nodiscard]] TILEWRIGHT_INLINE Range keys_of(int64_t request) const {
    if (key_ends) return between(key_ends, request, max_keys);
    return {0, key_counts ? clamped(key_counts[request], max_keys) : max_keys};
  }

 private:
  TILEWRIGHT_INLINE static int64_t clamped(int64_t value, int64_t most) {
    return std::clamp<int64_t>(value, 0, most);
  }
  TILEWRIGHT_INLINE static Range between(const Integers& ends, int64_t index, int64_t most) {
    return {index == 0 ? 0 : clamped(ends[index - 1], most), clamped(ends[index], most)};
  }
};

struct SelectKeysParams {
  static constexpr const char* kName = "select_keys";
  /// Brings sums of int8 products into the range of f16.
  static constexpr float kInt8Factor = 1.0F / 1024;

  List positions;  ///< The first of each row.
  int64_t count;
  IndexedBatch batch;
  Rows query;  ///< A row for each token and head.
  int64_t heads;
  int64_t size;
  FloatTable weights;
  FloatTable query_scales;
  List pages;
  int64_t page_size;
  int64_t key_stride;  ///< In bytes.
  FloatTable key_scales;

  [[nodiscard]] TILEWRIGHT_INLINE float weight_of(int64_t token, int64_t head) const {
    if (query.dtype() != DType::kInt8) return weights(token, head);
    return static_cast<float>(
        static_cast<Float16>(weights(token, head) * query_scales(token, head)));
  }
};

}  // namespace tilewright
