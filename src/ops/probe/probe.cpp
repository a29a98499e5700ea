#include "tilewright/probe.h"

#include "core/checks.h"
#include "ops/launch.h"
#include "ops/probe/params.h"

namespace tilewright {

void probe_read(const Tensor& memory) {
  Checks checks(ProbeReadParams::kName);
  checks.input("memory", memory).dtype(DType::kUInt8).shape({kAnySize}).dense();
  launch(checks.finish(), ProbeReadParams{.memory = static_cast<const std::byte*>(memory.data),
                                          .bytes = memory.size(0)});
}

void probe_multiply(const Tensor& sample, int64_t operations) {
  Checks checks(ProbeMultiplyParams::kName);
  checks.input("sample", sample).floating();
  checks.require(operations >= 0, "operations", "be 0 or more", operations);
  launch(checks.finish(), ProbeMultiplyParams{.dtype = sample.dtype, .operations = operations});
}

}  // namespace tilewright
