#include "tilewright/rotary.h"

#include <algorithm>
#include <utility>

#include "core/checks.h"
#include "ops/launch.h"
#include "ops/rotary/params.h"

namespace tilewright {
namespace {

RotaryHeads check_heads(const Checks& checks, const char* name, const Tensor& tensor,
                        const Tensor& positions, int64_t head_size) {
  if (!tensor) return {};
  const int leading = positions.rank;
  const bool split = tensor.rank == leading + 2 && tensor.size(-1) == head_size;
  const bool flat = tensor.rank == leading + 1 && tensor.size(-1) % head_size == 0;
  if (!(split || flat) || !std::equal(positions.shape.begin(), positions.shape.begin() + leading,
                                      tensor.shape.begin())) {
    checks.fail(name,
                text("have the shape of `positions`, ", shape_text(positions),
                     ", followed by heads of ", head_size),
                shape_text(tensor));
  }
  return {.tokens = Rows(tensor, leading),
          .count = split ? tensor.size(-2) : tensor.size(-1) / head_size,
          .stride = split ? tensor.stride(-2) : head_size};
}

void check_positions(const Checks& checks, const RotaryParams& params) {
  for (int64_t token = 0; token < params.positions.count(); ++token) {
    const std::uint64_t row = params.table_row(token);
    if (std::cmp_greater_equal(row, params.cos_sin.count())) {
      checks.fail("positions",
                  text("stay within the ", params.cos_sin.count(), " rows of `cos_sin`"),
                  text(static_cast<int64_t>(row), " for token ", token));
    }
  }
}

}  // namespace

void rotary(const Tensor& query, const Tensor& key, const Tensor& positions, const Tensor& cos_sin,
            const RotaryOptions& options) {
  Checks checks(RotaryParams::kName);
  checks.output("query", query).floating().dense();
  checks.optional_output("key", key).dtype(query.dtype).dense();
  checks.input("positions", positions).integer();
  checks.input("cos_sin", cos_sin).floating().shape({kAnySize, kAnySize}).dense();
  const Tensor& offsets = options.position_offsets;
  checks.optional_input("position_offsets", offsets).integer();
  checks.require(!offsets || offsets.numel() == positions.numel(), "position_offsets",
                 "have as many elements as `positions`", offsets.numel());

  const bool inferred = options.head_size == 0 && query.rank == positions.rank + 2;
  const int64_t head_size = inferred ? query.size(-1) : options.head_size;
  checks.require(head_size > 0, "head_size", "be positive unless `query` has a heads dimension",
                 head_size);
  const int64_t rotated = cos_sin.size(1);
  if (rotated % 2 != 0 || rotated > head_size) {
    checks.fail("cos_sin", text("have an even width of at most the head size, ", head_size),
                text(rotated));
  }
  checks.require(options.channel_offset >= 0 && options.channel_offset <= head_size - rotated,
                 "channel_offset", "keep the rotated channels inside the head",
                 options.channel_offset);

  const RotaryParams params{.query = check_heads(checks, "query", query, positions, head_size),
                            .key = check_heads(checks, "key", key, positions, head_size),
                            .positions = IntegerGrid(positions),
                            .position_offsets = IntegerGrid(offsets),
                            .cos_sin = Rows(cos_sin),
                            .pairs = rotated / 2,
                            .channel_offset = options.channel_offset,
                            .interleaved = options.interleaved,
                            .inverse = options.inverse};
  const Device device = checks.finish();
  if (device.kind == DeviceKind::kCpu) check_positions(checks, params);
  if (positions.numel() > 0 && rotated > 0) launch(device, params);
}

}  // namespace tilewright
