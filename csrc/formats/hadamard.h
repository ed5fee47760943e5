// The rotation that weights and inputs go through before they are rounded to integers.
//
// It leaves their product as it is, but spreads each outlier over up to 256 places. After it one scale serves
// a whole row, so a product is a single integer sum, which runs at the full rate of the dot instruction.
#pragma once
#include <array>

#include "simd/vec.h"

namespace whimbrel {

template <int kDistance> INLINE Vec butterfly(Vec x) {
  static constexpr auto kSigns = [] {
    std::array<float, kLanes> signs;
    for (int lane = 0; lane < kLanes; ++lane) signs[lane] = lane & kDistance ? -1.f : 1.f;
    return signs;
  }();
  return fma(x, load(kSigns.data()), swap_lanes<kDistance>(x));
}

template <int kVecs> INLINE void rotate_block(const float* x, const float* factors, float* out, Vec& largest) {
  Vec v[kVecs];
  UNROLLED(int i = 0; i < kVecs; ++i) {
    v[i] = butterfly<8>(butterfly<4>(butterfly<2>(butterfly<1>(load(x + i * kLanes) * load(factors + i * kLanes)))));
  }
  UNROLLED(int distance = 1; distance < kVecs; distance *= 2) {
    UNROLLED(int i = 0; i < kVecs; ++i) {
      if (i & distance) continue;
      const Vec a = v[i], b = v[i + distance];
      v[i] = a + b, v[i + distance] = a - b;
    }
  }
  constexpr float kUnitLength = kVecs == 16  ? 0.0625f
                                : kVecs == 8 ? 0.08838834765f
                                : kVecs == 4 ? 0.125f
                                             : 0.1767766953f;
  UNROLLED(int i = 0; i < kVecs; ++i) store(out + i * kLanes, v[i] = v[i] * splat(kUnitLength));
  UNROLLED(int i = 0; i < kVecs; i += 2) largest = max(max(abs(v[i]), abs(v[i + 1])), largest);
}

// out = H (x * factors), for a size that 32 divides. Returns the largest magnitude.
inline float rotate_row(const float* x, const float* factors, float* out, int64_t size) {
  Vec largest = splat(0);
  int64_t i = 0;
  for (; i + 256 <= size; i += 256) rotate_block<16>(x + i, factors + i, out + i, largest);
  if (size & 128) rotate_block<8>(x + i, factors + i, out + i, largest), i += 128;
  if (size & 64) rotate_block<4>(x + i, factors + i, out + i, largest), i += 64;
  if (size & 32) rotate_block<2>(x + i, factors + i, out + i, largest);
  return lane_max(largest);
}

// Rounds a row to int8 and returns its scale.
inline float round_row(const float* x, float largest, int8_t* out, int64_t size) {
  const Vec inverse = splat(largest > 1e-30f ? 127 / largest : 0);
  for (int64_t i = 0; i < size; i += kLanes) store_rounded(out + i, load(x + i) * inverse);
  return largest / 127;
}

}  // namespace whimbrel
