// Checks on values that only the GPU can read. A kernel skips what is wrong and leaves a note in
// host memory, where the next call finds it without waiting for the GPU.
#pragma once

namespace tilewright::cuda {

class Guard {
 public:
  /// One that is never asked.
  Guard() = default;

  /// `rule` is a literal, such as "op: `argument` must be positive".
  explicit Guard(const char* rule);

  /// Returns `condition`. If that is false, notes that `value` broke the rule.
  template <class Value>
  __device__ __forceinline__ bool holds(bool condition, Value value) const {
    if (!condition) *fault_ = {.rule = rule_, .value = static_cast<double>(value)};
    return condition;
  }

  /// Throws if a kernel has left a note since the last time.
  static void raise_pending();

  /// One 16-byte store writes it, so a rule never comes with another's value.
  struct alignas(16) Fault {
    const char* rule;
    double value;
  };

 private:
  Fault* fault_ = nullptr;
  const char* rule_ = nullptr;
};

}  // namespace tilewright::cuda
