// AMX's instructions. GCC 12's intrinsics do not tell the compiler which memory they touch.
#pragma once
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdint>

namespace whimbrel::amx {

inline bool ask_permission() {
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
inline void configure(const void* config) { asm volatile("ldtilecfg (%0)" ::"r"(config) : "memory"); }
inline void release() { asm volatile("tilerelease"); }
template <int kTile> inline void zero() { asm volatile("tilezero %%tmm%c0" ::"i"(kTile)); }
template <int kTile> inline void load(const void* rows, int64_t stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(rows), "r"(stride), "i"(kTile) : "memory");
}
template <int kTile> inline void store(void* rows, int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(rows), "r"(stride), "i"(kTile) : "memory");
}
template <int kSums, int kSigned, int kUnsigned> inline void dot() {
  asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kSigned), "i"(kUnsigned));
}

}  // namespace whimbrel::amx
