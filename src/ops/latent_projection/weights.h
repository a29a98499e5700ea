// Checks the weights of `head_linear` and `project_latent`, and makes products of them.
#pragma once

#include "ops/latent_projection/params.h"
#include "tilewright/latent_projection.h"

namespace tilewright {

/// The product has no x or out yet.
HeadLinearParams check_head_weight(Checks& checks, const char* name, const Tensor& weight,
                                   DType dtype, int64_t heads, int64_t depth, int64_t channels);

struct ProjectionNames {
  const char* weight;
  const char* scales;
  const char* bias;
  const char* x_scale;
  const char* x_offset;
};

struct Projection {
  QuantizedLinearParams product;  ///< Without an x or an out.
  Coding coding;                  ///< Of x, for an int8 weight.
};

Projection check_projection(Checks& checks, const ProjectionNames& names, const Tensor& weight,
                            const ProjectionCodes& codes, DType dtype, int64_t depth,
                            int64_t channels);

/// Requires `tensor` to be given if `needed`, and to be left out unless `allowed`.
void check_presence(const Checks& checks, const char* name, const Tensor& tensor, bool needed,
                    bool allowed, const char* user);

}  // namespace tilewright
