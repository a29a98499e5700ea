// Choosing experts for tokens, and moving rows between the order of tokens and that of experts.
//
// A route is one choice of one token: route t · routes + j is `ids[t, j]`. A position is its place
// once the routes are sorted by expert. Indices are int32 or int64. docs/experts.md has examples.
#pragma once

#include <cstdint>

#include "tilewright/export.h"
#include "tilewright/quantize.h"
#include "tilewright/tensor.h"

namespace tilewright {

/// How a token's logits become the scores of the experts.
enum class Scoring : std::uint8_t { kSoftmax, kSigmoid };

struct RouteOptions {
  Scoring scoring = Scoring::kSoftmax;
  Tensor bias;  ///< `[experts]`: added to the scores for the choice, but not for the weights.
  std::int64_t groups = 1;       ///< Equal runs of experts, of which only the best
  std::int64_t kept_groups = 1;  ///< few can be chosen from.
  std::int64_t group_top = 1;    ///< A group is as good as the sum of its best 1 or 2 experts.
  bool renormalize = false;      ///< Whether a token's weights are divided by their sum + `eps`.
  float eps = 0.0F;
  float scale = 1.0F;  ///< Multiplies the weights last.
  Tensor scores;       ///< An f32 output, shaped like `logits`.
};

/// `ids` `[…, routes]` = the best experts for `logits` `[…, experts]`, best first and the lower id
/// first in a tie, and `weights` = their scores. NaN counts as the lowest logit.
TILEWRIGHT_API void route_tokens(const Tensor& weights, const Tensor& ids, const Tensor& logits,
                                 const RouteOptions& options = {});

struct SortOptions {
  /// For a shard: its experts have ids from this one on, and routes to others get no position. -1
  /// says that all experts are here, so that a larger id is an error.
  std::int64_t first_expert = -1;
  /// If not 0, each expert has this many positions, and its later routes get none.
  std::int64_t capacity = 0;
  std::int64_t block_size = 1;  ///< Each expert's positions are padded to a multiple of this.
  std::int64_t padding = -1;    ///< What `order` holds at a position without a route.

  // Outputs.
  Tensor positions;  ///< Shaped like `ids`: each route's position, or -1.
  Tensor ends;       ///< `[experts]`: where each expert's positions end, padding included.
  Tensor counts;     ///< `[experts]`: each expert's routes, those over `capacity` included.
  Tensor active;     ///< `[experts or more, 2]`: (id, count) of each expert with a route, then 0.
  Tensor block_experts;  ///< The id that owns each block of positions.
  Tensor total;          ///< One element: the number of positions.
};

/// order[position] = route, sorted by expert and then by route. A negative id gets no position.
/// `order` and `block_experts` must have room for any `ids`, and are left as they are past the
/// total.
TILEWRIGHT_API void sort_routes(const Tensor& order, const Tensor& ids, std::int64_t experts,
                                const SortOptions& options = {});

/// ids[order[position]] = block_experts[position / block_size], for the first `total` positions.
/// An entry of `order` that is no route of `ids` is padding. The other ids are left as they are.
TILEWRIGHT_API void unsort_routes(const Tensor& ids, const Tensor& order,
                                  const Tensor& block_experts, const Tensor& total,
                                  std::int64_t block_size);

/// out[position] = x[order[position] / routes], or zeros where `order` is negative. out is
/// `[positions, k]` and x `[tokens, k]`, of any one dtype.
TILEWRIGHT_API void permute_rows(const Tensor& out, const Tensor& x, const Tensor& order,
                                 std::int64_t routes = 1);

/// What happens to a row before it is quantised: x · factors + offset, in f32.
struct SmoothingOptions {
  Tensor factors;  ///< f32: one element, `[1, k]`, or `[experts, k]` with `ids`.
  Tensor offset;   ///< One f32.
  Tensor ids;      ///< `[tokens, routes]`: a route takes row `id - first_expert` of `factors`.
  std::int64_t first_expert = 0;
};

/// `permute_rows`, smoothing and `quantize`, in one pass over memory. So one scale for several rows
/// must be static. Rows of zeros are not smoothed.
TILEWRIGHT_API void permute_quantize(const Tensor& out, const Tensor& x, const Tensor& order,
                                     std::int64_t routes, const Tensor& scales,
                                     const QuantizeOptions& options,
                                     const SmoothingOptions& smoothing = {});

/// out[t] = Σ_j weights[t, j] · rows[positions[t, j]], in f32 and in the order of j. A negative
/// position adds nothing. Absent `weights` are 1.
TILEWRIGHT_API void combine_routes(const Tensor& out, const Tensor& rows, const Tensor& positions,
                                   const Tensor& weights = {});

}  // namespace tilewright
