#include "tilewright/latent_projection.h"

#include "ops/latent_projection/weights.h"
#include "ops/launch.h"

namespace tilewright {
namespace {

// These bound the scratch between the steps.
constexpr int64_t kCpuTokensAtOnce = 512;
constexpr int64_t kGpuTokensAtOnce = 2048;
constexpr int64_t kMaxRows = int64_t{1} << 30;

Tensor part_of(Tensor tensor, Range tokens) {
  if (!tensor) return tensor;
  tensor.data = static_cast<std::byte*>(tensor.data) +
                tokens.begin * tensor.stride(0) * size_of(tensor.dtype);
  tensor.shape[0] = tokens.size();
  return tensor;
}

RowTarget check_cache(const Argument& argument, const Tensor& cache, int64_t width) {
  const int64_t size = size_of(cache.dtype);
  const bool in_strips = cache.rank == 4;
  if (in_strips) {
    const int64_t columns = kStripBytes / size;
    argument.shape({kAnySize, ceil_div(width, columns), kAnySize, columns}).dense();
  } else {
    argument.shape({kAnySize, kAnySize, width}).dense();
  }
  return {.rows = Rows(cache, 1),
          .page_size = cache.size(-2),
          .slot_stride = cache.stride(-2) * size,
          .strip_stride = in_strips ? cache.stride(1) * size : 0};
}

}  // namespace

void head_linear(const Tensor& out, const Tensor& x, const Tensor& weight) {
  Checks checks(HeadLinearParams::kName);
  const Argument argument =
      checks.input("x", x).floating().shape({kAnySize, kAnySize, kAnySize}).dense();
  if (x.device.kind == DeviceKind::kCuda) argument.dtype({DType::kBFloat16, DType::kFloat16});
  checks.output("out", out).dtype(x.dtype).shape({x.size(0), x.size(1), kAnySize}).dense();
  HeadLinearParams params =
      check_head_weight(checks, "weight", weight, x.dtype, x.size(1), x.size(2), out.size(2));
  params.tokens = x.size(0);
  checks.require(params.tokens * params.heads <= kMaxRows, "x", "have at most 2^30 rows",
                 params.tokens * params.heads);
  const Device device = checks.finish();
  params.product.first.x = Rows(x);
  params.product.first.epilogue.out = Rows(out);
  if (out.numel() > 0) launch(device, params);
}

void project_latent(const Tensor& query_latent, const Tensor& query_rope,
                    const Tensor& latent_cache, const Tensor& rope_cache, const Tensor& x,
                    const Tensor& slots, const Tensor& cos, const Tensor& sin,
                    const Tensor& down_weight, const Tensor& up_weight, const Tensor& head_weight,
                    const Tensor& query_norm, const Tensor& latent_norm,
                    const LatentProjectionOptions& options) {
  Checks checks(ProjectLatentParams::kName);
  checks.input("x", x)
      .dtype({DType::kBFloat16, DType::kFloat16})
      .shape({kAnySize, kAnySize})
      .dense();
  const DType dtype = x.dtype;
  const int64_t tokens = x.size(0);
  checks.input("slots", slots).integer().shape({tokens});
  checks.input("cos", cos).dtype(dtype).shape({tokens, kAnySize}).dense();
  checks.input("sin", sin).like(cos).dense();
  checks.input("query_norm", query_norm).dtype(dtype).shape({kAnySize}).dense();
  checks.input("latent_norm", latent_norm).dtype(dtype).shape({kAnySize}).dense();
  checks.optional_input("query_bias", options.query_bias).like(query_norm).dense();
  Checks(ProjectLatentParams::kName)
      .input("head_weight", head_weight)
      .shape({kAnySize, kAnySize, kAnySize});
  const int64_t rope = cos.size(1);
  const int64_t rank = query_norm.size(0);
  const int64_t latent = latent_norm.size(0);
  const int64_t heads = head_weight.size(0);
  const int64_t plain = head_weight.size(1);
  checks.require(rope > 0 && rope % 2 == 0, "cos", "have an even width", rope);
  checks.require(x.size(1) > 0, "x", "have columns", "none");
  checks.require(rank > 0, "query_norm", "have elements", "none");
  checks.require(head_weight.numel() > 0, "head_weight", "have elements", "none");
  checks.require(options.eps >= 0, "eps", "be 0 or more", options.eps);
  ProjectLatentParams params{
      .absorb = check_head_weight(checks, "head_weight", head_weight, dtype, heads, plain, latent)};

  // One `Checks` cannot hold all the tensors, so a second sets the projections' against the
  // outputs.
  Checks projections(ProjectLatentParams::kName);
  const auto output = [&](const char* name, const Tensor& tensor) {
    projections.optional_output(name, tensor);
    return &tensor == &options.normed_query ? checks.optional_output(name, tensor)
                                            : checks.output(name, tensor);
  };
  output("query_latent", query_latent)
      .dtype({dtype, DType::kInt8})
      .shape({tokens, heads, latent})
      .dense();
  output("query_rope", query_rope).dtype(dtype).shape({tokens, heads, rope}).dense();
  output("normed_query", options.normed_query).dtype(dtype).shape({tokens, rank}).dense();
  RowTarget latents = check_cache(output("latent_cache", latent_cache).dtype({dtype, DType::kInt8}),
                                  latent_cache, latent);
  RowTarget keys = check_cache(output("rope_cache", rope_cache).dtype(dtype), rope_cache, rope);
  const bool codes_cache = latent_cache.dtype == DType::kInt8;
  const bool codes_query = query_latent.dtype == DType::kInt8;
  checks.optional_input("cache_scale", options.cache_scale).floating().shape({1});
  checks.optional_input("query_scales", options.query_scales).floating().shape({heads});
  check_presence(checks, "cache_scale", options.cache_scale, codes_cache, codes_cache,
                 "an int8 `latent_cache`");
  check_presence(checks, "query_scales", options.query_scales, codes_query, codes_query,
                 "an int8 `query_latent`");
  const Projection down = check_projection(
      projections, {"down_weight", "down_scales", "down_bias", "down_x_scale", "down_x_offset"},
      down_weight, options.down, dtype, x.size(1), latent + rope + rank);
  const Projection up = check_projection(
      projections, {"up_weight", "up_scales", "up_bias", "up_x_scale", "up_x_offset"}, up_weight,
      options.up, dtype, rank, heads * (plain + rope));
  const Device device = checks.finish();
  static_cast<void>(projections.finish());
  const bool on_cpu = device.kind == DeviceKind::kCpu;
  for (const RowTarget& cache : {latents, keys}) {
    if (on_cpu) checks.below("slots", slots, cache.rows.count() * cache.page_size);
  }

  params.down = down.product;
  params.up = up.product;
  const int64_t at_once = on_cpu ? kCpuTokensAtOnce : kGpuTokensAtOnce;
  for (int64_t first = 0; first < tokens; first += at_once) {
    const Range own = {first, std::min(first + at_once, tokens)};
    const auto rows = [&](const Tensor& tensor) { return Rows(part_of(tensor, own)); };
    latents.slots = keys.slots = Integers(part_of(slots, own));
    params.down.x = rows(x);
    if (down_weight.dtype == DType::kInt8) {
      params.quantize_x = {.x = rows(x), .width = x.size(1), .coding = down.coding};
    }
    params.query_norm = {.width = rank,
                         .weight = query_norm.data,
                         .bias = options.query_bias.data,
                         .eps = options.eps,
                         .copy = rows(options.normed_query),
                         .coding = up.coding};
    params.latent_norm = {.width = latent,
                          .weight = latent_norm.data,
                          .eps = options.eps,
                          .coding = {.scales = Floats(options.cache_scale)},
                          .target = latents};
    params.key_rope = {{}, rope, 1, rows(cos), rows(sin), keys};
    params.query_rope = {{}, rope, heads, rows(cos), rows(sin), {rows(query_rope)}};
    params.absorb.tokens = own.size();
    params.absorb.product.first.epilogue.out = rows(query_latent);
    if (codes_query) {
      params.quantize_query = {
          .width = latent,
          .coding = {.scales = Floats(options.query_scales), .multiplies = true},
          .target = {rows(query_latent)}};
    }
    launch(device, params);
  }
}

}  // namespace tilewright
