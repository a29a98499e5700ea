#pragma once

#include "core/checks.h"
#include "core/views.h"
#include "tilewright/activation.h"

namespace tilewright {

struct ActivateParams {
  static constexpr const char* kName = "activate";
  Rows out;
  Rows x;
  int64_t width;  ///< Of `out`.
  ActivationOptions options;
};

/// Checks `options` for rows of `width` values, which the argument `source` provides. Returns the
/// width of the result.
int64_t check_activation(const Checks& checks, const ActivationOptions& options, const char* source,
                         int64_t width);

}  // namespace tilewright
