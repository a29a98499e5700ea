// Finds out which CPU levels can run, and which one does.
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstdlib>
#include <optional>

#include "core/checks.h"
#include "tilewright/runtime.h"

namespace tilewright {
namespace {

constexpr std::array kFastestFirst = {Isa::kAmx, Isa::kAvx512Bf16, Isa::kAvx512, Isa::kAvx2};

#ifdef TILEWRIGHT_AMX_EMULATOR
constexpr bool kHasEmulator = true;
#else
constexpr bool kHasEmulator = false;
#endif

// The compiler's feature tests also ask whether the OS saves the registers.
bool has_avx2() {
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
  __get_cpuid(1, &eax, &ebx, &ecx, &edx);
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && (ecx & bit_F16C) != 0;
}

bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
         __builtin_cpu_supports("avx512vnni");
}

bool has_avx512_bf16() {
  return has_avx512() && __builtin_cpu_supports("avx512bf16") &&
         __builtin_cpu_supports("avx512vbmi");
}

bool has_amx() {
  constexpr unsigned kBf16AndTile = 1U << 22 | 1U << 24;
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
  __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx);
  return has_avx512_bf16() && (edx & kBf16AndTile) == kBf16AndTile;
}

// Linux keeps the tile registers from a process until it asks for them.
bool amx_granted() {
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  static const bool granted = syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
  return granted;
}

Isa cap_from_environment() {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): read once, and there is no safer call.
  const char* setting = std::getenv("TILEWRIGHT_ISA");
  if (setting == nullptr || *setting == '\0') return kFastestFirst.front();
  for (const Isa isa : kFastestFirst) {
    if (name_of(isa) == setting) return isa;
  }
  throw ValueError(
      text("TILEWRIGHT_ISA must be avx2, avx512, avx512_bf16 or amx, got '", setting, "'"));
}

Isa default_isa() {
  const Isa cap = cap_from_environment();
  for (const Isa isa : kFastestFirst) {
    // The bf16 dot product has twice the FMA rate on AMD's cores, but is slower on Intel's.
    const bool slower = isa == Isa::kAvx512Bf16 && isa != cap && !__builtin_cpu_is("amd");
    if (isa <= cap && !slower && isa_obstacle(isa).empty()) return isa;
  }
  throw Error("Tilewright cannot run here: " + isa_obstacle(Isa::kAvx2));
}

std::atomic<Isa>& selection() {
  static std::atomic<Isa> isa = default_isa();
  return isa;
}

}  // namespace

std::string_view name_of(Isa isa) {
  constexpr std::array kNames = {"amx_emulated", "avx2", "avx512", "avx512_bf16", "amx"};
  return kNames.at(static_cast<std::size_t>(isa));
}

std::string isa_obstacle(Isa isa) {
  switch (isa) {
    case Isa::kAvx2:
      return has_avx2() ? "" : "this CPU lacks AVX2, FMA or F16C";
    case Isa::kAvx512:
      return has_avx512() ? "" : "this CPU lacks AVX-512 with VNNI";
    case Isa::kAmxEmulated:
      if (!kHasEmulator) return "this build has no AMX emulator";
      [[fallthrough]];
    case Isa::kAvx512Bf16:
      return has_avx512_bf16() ? "" : "this CPU lacks AVX-512 with BF16 and VBMI";
    case Isa::kAmx:
      if (!has_amx()) return "this CPU lacks AMX";
      return amx_granted() ? "" : "the OS did not grant AMX (it needs Linux 5.16 or later)";
  }
  return "there is no such level";
}

Isa active_isa() { return selection().load(std::memory_order_relaxed); }

void set_isa(Isa isa) {
  const std::string obstacle = isa_obstacle(isa);
  if (!obstacle.empty()) throw ValueError(text("cannot use ", name_of(isa), ": ", obstacle));
  selection().store(isa, std::memory_order_relaxed);
}

}  // namespace tilewright
