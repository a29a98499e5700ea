// The sort of routes by expert, for kernels that group rows themselves.
#pragma once

#include "ops/routing/params.h"

namespace tilewright::cpu {

constexpr int64_t sort_scratch_count(int64_t experts) { return 2 * experts; }

/// Skips every id that is not one of the experts'. `scratch` has `sort_scratch_count` elements.
void sort_routes(const SortRoutesParams& params, int* scratch);

}  // namespace tilewright::cpu
