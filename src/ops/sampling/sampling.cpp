#include "tilewright/sampling.h"

#include "core/checks.h"
#include "ops/launch.h"
#include "ops/sampling/params.h"

namespace tilewright {
namespace {

constexpr int64_t kMaxVocabulary = int64_t{1} << 30;  // Kernels number tokens in 32-bit lanes.

void check_logits(const Checks& checks, const Argument& argument, const Tensor& logits) {
  argument.floating().shape({kAnySize, kAnySize}).dense();
  checks.require(logits.size(1) > 0 && logits.size(1) <= kMaxVocabulary, "logits",
                 "have a vocabulary of 1 to 2^30", logits.size(1));
}

template <class Valid>
void check_values(const Checks& checks, const char* name, const Floats& values,
                  const char* expected, const Valid& valid) {
  for (int64_t i = 0; i < values.count(); ++i) {
    if (!valid(values[i])) checks.fail(name, expected, text(values[i], " for request ", i));
  }
}

FilteredLogits declare_filter(Checks& checks, const Tensor& logits, const FilterOptions& options) {
  check_logits(checks, checks.input("logits", logits), logits);
  const int64_t requests = logits.size(0);
  checks.optional_input("temperature", options.temperature).floating().shape({requests});
  checks.optional_input("min_p", options.min_p).floating().shape({requests});
  checks.optional_input("top_k", options.top_k).integer().shape({requests});
  checks.optional_input("top_p", options.top_p).floating().shape({requests});
  return {.rows = Rows(logits),
          .vocabulary = logits.size(1),
          .temperature = Floats(options.temperature),
          .min_p = Floats(options.min_p),
          .top_k = Integers(options.top_k),
          .top_p = Floats(options.top_p),
          .rank_ties = options.rank_ties};
}

void check_filter_values(const Checks& checks, const FilteredLogits& logits) {
  check_values(checks, "temperature", logits.temperature, "be finite and 0 or more",
               is_temperature);
  check_values(checks, "min_p", logits.min_p, "be 0 to 1", is_share);
  check_values(checks, "top_p", logits.top_p, "be 0 to 1", is_share);
}

void check_penalty_values(const Checks& checks, const ApplyPenaltiesParams& params) {
  check_values(checks, "repetition", params.repetition, "be positive and finite", is_divisor);
  check_values(checks, "frequency", params.frequency, "be finite", is_finite);
  check_values(checks, "presence", params.presence, "be finite", is_finite);
}

}  // namespace

void filter_logits(const Tensor& out, const Tensor& logits, const FilterOptions& options) {
  Checks checks(FilterLogitsParams::kName);
  const FilteredLogits filtered = declare_filter(checks, logits, options);
  checks.output("out", out).like(logits).dense();
  const Device device = checks.finish({{out, logits}});
  if (device.kind == DeviceKind::kCpu) check_filter_values(checks, filtered);
  if (logits.size(0) > 0) launch(device, FilterLogitsParams{.out = Rows(out), .logits = filtered});
}

void sample(const Tensor& tokens, const Tensor& logits, const Tensor& seeds, const Tensor& steps,
            const FilterOptions& options) {
  Checks checks(SampleParams::kName);
  const FilteredLogits filtered = declare_filter(checks, logits, options);
  const int64_t requests = logits.size(0);
  checks.output("tokens", tokens).integer().shape({requests});
  checks.input("seeds", seeds).integer().shape({requests});
  checks.input("steps", steps).integer().shape({requests});
  const Device device = checks.finish();
  if (device.kind == DeviceKind::kCpu) check_filter_values(checks, filtered);
  if (requests == 0) return;
  launch(device, SampleParams{.tokens = Integers(tokens),
                              .logits = filtered,
                              .seeds = Integers(seeds),
                              .steps = Integers(steps)});
}

void apply_penalties(const Tensor& logits, const Tensor& generated_tokens,
                     const PenaltyOptions& options) {
  Checks checks(ApplyPenaltiesParams::kName);
  check_logits(checks, checks.output("logits", logits), logits);
  const int64_t requests = logits.size(0);
  checks.input("generated_tokens", generated_tokens).integer().shape({requests, kAnySize});
  checks.optional_input("prompt_tokens", options.prompt_tokens)
      .integer()
      .shape({requests, kAnySize});
  checks.optional_input("repetition", options.repetition).floating().shape({requests});
  checks.optional_input("frequency", options.frequency).floating().shape({requests});
  checks.optional_input("presence", options.presence).floating().shape({requests});
  const Device device = checks.finish();
  const ApplyPenaltiesParams params{.logits = Rows(logits),
                                    .vocabulary = logits.size(1),
                                    .generated_tokens = IntegerTable(generated_tokens),
                                    .prompt_tokens = IntegerTable(options.prompt_tokens),
                                    .repetition = Floats(options.repetition),
                                    .frequency = Floats(options.frequency),
                                    .presence = Floats(options.presence)};
  if (device.kind == DeviceKind::kCpu) {
    checks.below("generated_tokens", generated_tokens, params.vocabulary);
    checks.below("prompt_tokens", options.prompt_tokens, params.vocabulary);
    check_penalty_values(checks, params);
  }
  if (requests > 0) launch(device, params);
}

}  // namespace tilewright
