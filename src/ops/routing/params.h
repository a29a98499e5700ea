#pragma once

#include <algorithm>

#include "ops/quantize/params.h"
#include "tilewright/routing.h"

namespace tilewright {

struct RouteTokensParams {
  static constexpr const char* kName = "route_tokens";
  Rows weights;  ///< Of one float each.
  IntegerGrid ids;
  Rows logits;
  Rows scores;
  Rows bias;  ///< One row.
  int experts;
  int routes;
  int groups;
  int kept_groups;
  int group_top;
  Scoring scoring;
  bool renormalize;
  float eps;
  float scale;

  /// Scores rise with logits, but rounding can make two of them equal. So logits rank the experts
  /// unless something is added to the scores.
  [[nodiscard]] TILEWRIGHT_INLINE bool ranks_logits() const { return !bias && group_top == 1; }

  /// The weight of a chosen expert, given the sum of the scores of all those chosen.
  [[nodiscard]] TILEWRIGHT_INLINE float weight_of(float score, float sum) const {
    return (renormalize && sum + eps > 0 ? score / (sum + eps) : score) * scale;
  }
};

/// Some routes, and the experts that they are sorted among. Both are numbered from 0.
struct RouteIds {
  IntegerGrid ids;
  Range routes;   ///< Of `ids`. Fewer than 2^31.
  Range experts;  ///< Their ids.

  /// The expert of a route, or -1 if it is not one of these.
  [[nodiscard]] TILEWRIGHT_INLINE int expert_with(int64_t id) const {
    return experts.contains(id) ? static_cast<int>(id - experts.begin) : -1;
  }
  [[nodiscard]] TILEWRIGHT_INLINE int64_t id_of(int64_t route) const {
    return ids[routes.begin + route];
  }
};

/// Any output but `order` may be absent.
struct SortRoutesParams {
  static constexpr const char* kName = "sort_routes";
  RouteIds given;
  /// The rule that a GPU reports as broken by an id past the experts. Null lets such ids pass.
  const char* id_rule = nullptr;
  Integers order;
  IntegerGrid positions;
  Integers ends;
  Integers counts;
  Integers active_ids;
  Integers active_counts;
  Integers block_experts;
  Integers total;
  int capacity = 0;
  int block_size = 1;
  int padding = -1;

  /// How many of an expert's `count` routes get a position.
  [[nodiscard]] TILEWRIGHT_INLINE int kept(int count) const {
    return capacity > 0 && capacity < count ? capacity : count;
  }

  /// The positions of an expert with `count` routes.
  [[nodiscard]] TILEWRIGHT_INLINE int span(int count) const {
    const int needed = capacity > 0 ? capacity : count;
    return block_size == 1 || needed == 0 ? needed : ((needed - 1) / block_size + 1) * block_size;
  }
};

/// A sort without padding, into a kernel's own arrays. `positions` may be null.
inline SortRoutesParams plain_sort(const RouteIds& given, int* order, int* positions, int* ends,
                                   const char* id_rule = nullptr) {
  const auto array = [](int* data, int64_t count) {
    return data == nullptr ? Tensor{} : Tensor::contiguous(data, DType::kInt32, {count});
  };
  return {.given = given,
          .id_rule = id_rule,
          .order = Integers(array(order, given.routes.size())),
          .positions = IntegerGrid(array(positions, given.routes.size())),
          .ends = Integers(array(ends, given.experts.size()))};
}

struct UnsortRoutesParams {
  static constexpr const char* kName = "unsort_routes";
  IntegerGrid ids;
  Integers order;
  Integers block_experts;
  Integers total;
  int64_t block_size;

  /// The most that `total` may be.
  [[nodiscard]] TILEWRIGHT_INLINE int64_t room() const {
    return std::min(order.count(), block_experts.count() * block_size);
  }

  TILEWRIGHT_INLINE void unsort(int64_t position) const {
    const int64_t route = order[position];
    if (Range{0, ids.count()}.contains(route)) ids.set(route, block_experts[position / block_size]);
  }
};

/// The rows of x, in sorted order.
struct PermutedRows {
  Rows x;
  Integers order;
  int64_t routes;

  [[nodiscard]] TILEWRIGHT_INLINE int64_t route_count() const { return x.count() * routes; }
};

struct PermuteRowsParams {
  static constexpr const char* kName = "permute_rows";
  Rows out;
  PermutedRows source;
  int64_t row_bytes;
};

struct PermuteQuantizeParams {
  static constexpr const char* kName = "permute_quantize";
  Quantizer quantizer;
  PermutedRows source;
  Rows factors;         ///< With a factor for each column,
  const float* factor;  ///< or one for all.
  const float* offset;
  IntegerGrid ids;
  int64_t first_expert;

  [[nodiscard]] TILEWRIGHT_INLINE bool smooths() const {
    return factors || factor != nullptr || offset != nullptr;
  }
  [[nodiscard]] TILEWRIGHT_INLINE int64_t factor_row(int64_t route) const {
    return ids ? ids[route] - first_expert : 0;
  }
};

struct CombineRoutesParams {
  static constexpr const char* kName = "combine_routes";
  Rows out;
  Rows rows;
  IntegerGrid positions;  ///< Its first route is that of `tokens.begin`.
  Rows weights;           ///< Of one float each.
  Range tokens;           ///< Of `out` and `weights`.
  int64_t routes;
  int64_t width;

  [[nodiscard]] TILEWRIGHT_INLINE int64_t position(int64_t token, int64_t slot) const {
    return positions[(token - tokens.begin) * routes + slot];
  }
  [[nodiscard]] TILEWRIGHT_INLINE float weight(int64_t token, int64_t slot) const {
    if (!weights) return 1.0F;
    const std::byte* const address = weights.row(token * routes + slot);
    return visit_float(weights.dtype(), [&]<class T>() {
      return static_cast<float>(*reinterpret_cast<const T*>(address));
    });
  }
};

}  // namespace tilewright
