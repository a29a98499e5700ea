#pragma once

#include <xmmintrin.h>

namespace tilewright::cpu {

/// Makes this thread treat f32 subnormals as zero until it goes out of scope. Exponentials of far
/// lower logits produce them, and on Intel's cores each then costs over a hundred cycles.
class FlushSubnormals {
 public:
  FlushSubnormals() { _mm_setcsr(saved_ | kFlushResultsAndOperands); }
  ~FlushSubnormals() { _mm_setcsr(saved_); }
  FlushSubnormals(const FlushSubnormals&) = delete;
  FlushSubnormals(FlushSubnormals&&) = delete;
  FlushSubnormals& operator=(const FlushSubnormals&) = delete;
  FlushSubnormals& operator=(FlushSubnormals&&) = delete;

 private:
  static constexpr unsigned kFlushResultsAndOperands = 0x8040;
  unsigned saved_ = _mm_getcsr();
};

}  // namespace tilewright::cpu
