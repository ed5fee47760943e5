// What this CPU can run, under the names that whimbrel/ops/cpu/instruction_sets.json uses.
#pragma once
#include <string>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

// Each name is followed by a space.
inline std::string cpu_features() {
  std::string names;
#if defined(__x86_64__)
#define NOTE(name) names += __builtin_cpu_supports(name) ? name " " : ""
  NOTE("avx2"), NOTE("fma"), NOTE("avx512f"), NOTE("avx512bw"), NOTE("avx512dq"), NOTE("avx512vl");
  NOTE("avx512vnni"), NOTE("avx512bf16");
  // Not every compiler has names for these. Two use AVX2's registers, and AMX asks the system for its own.
  unsigned a, b, c, d;
  if (__get_cpuid(1, &a, &b, &c, &d) && c >> 29 & 1) names += "f16c ";
  if (__get_cpuid_count(7, 0, &a, &b, &c, &d) && a >= 1 && __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 4 & 1)
    names += "avxvnni ";
  if (__get_cpuid_count(7, 0, &a, &b, &c, &d) && (d >> 24 & 3) == 3) names += "amx-tile amx-int8 ";
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) names += "dotprod ";
  if (getauxval(AT_HWCAP2) & HWCAP2_I8MM) names += "i8mm ";
#elif defined(__aarch64__) && defined(__APPLE__)
  names += "dotprod ";
#endif
  return names;
}
