// AMX's instructions in plain C++, as Intel's manual defines them. Stands in for csrc/simd/amx_tiles.h.
#pragma once
#include <cassert>
#include <cstdint>
#include <cstring>

namespace whimbrel::amx {

inline thread_local uint8_t tiles[8][16][64], config[64];

inline bool ask_permission() { return true; }
inline void configure(const void* given) {
  std::memcpy(config, given, 64);
  for (int i = 1; i < 64; ++i) assert(config[i] == (16 <= i && i < 32 && i % 2 == 0 ? 64 : 48 <= i && i < 56 ? 16 : 0));
}
inline void release() { config[0] = 0; }
template <int kTile> void zero() { std::memset(tiles[kTile], 0, 1024); }
template <int kTile> void load(const void* rows, int64_t stride) {
  assert(config[0] == 1);
  for (int r = 0; r < 16; ++r) std::memcpy(tiles[kTile][r], static_cast<const uint8_t*>(rows) + r * stride, 64);
}
template <int kTile> void store(void* rows, int64_t stride) {
  for (int r = 0; r < 16; ++r) std::memcpy(static_cast<uint8_t*>(rows) + r * stride, tiles[kTile][r], 64);
}
template <int kSums, int kSigned, int kUnsigned> void dot() {
  for (int m = 0; m < 16; ++m) {
    int32_t* sums = reinterpret_cast<int32_t*>(tiles[kSums][m]);
    for (int n = 0; n < 16; ++n)
      for (int k = 0; k < 64; ++k) sums[n] += int8_t(tiles[kSigned][m][k]) * tiles[kUnsigned][k / 4][4 * n + k % 4];
  }
}

}  // namespace whimbrel::amx
