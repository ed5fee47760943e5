// Keys and values in 8 bits. Each token's head has a scale of its own, so its bits do not depend on its neighbours.
//
// A page ends with its 16 scales. Keys and queries go through one rotation, which spreads the keys' outliers.
#pragma once
#include "formats/hadamard.h"
#include "matmul/tile.h"

namespace whimbrel {

constexpr int kMaxByteHeadDim = 1024;

// Signed bytes that meet inputs of 16 bits, so that queries and attention's shares lose nothing to speak of.
struct BytesByHalves : AnyFormat {
  using Sum = Words;
  using Weights = Words;
  static constexpr int kDepth = 4, kPhases = 2, kInputBytes = 2;
  // Where a word has the weight of each of its four inputs: the first phase takes its even bytes.
  static constexpr int byte_of(int64_t input) { return int(input % 2 * 2 + input % 4 / 2); }
  static INLINE Words weights(const uint8_t* step, int phase) {
    const Words raw = load_words(step);
    EACH_PART(Words, reg::signed_halves(raw.part[i], phase));
  }
  static INLINE Words add_product(Words sum, Words weights, const uint8_t* word) {
    EACH_PART(Words, reg::dot_halves(sum.part[i], weights.part[i], splat_word(word)));
  }
  static INLINE void store_inputs(uint8_t* p, Vec x) {
    UNROLLED(int i = 0; i < kParts; ++i) reg::store_i16(p + 2 * i * reg::kLanes, reg::to_int(x.part[i]));
  }
  // The largest input with which a sum of this many products fits in 32 bits.
  static constexpr float largest_input(int64_t count) { return float(std::min<int64_t>(32767, (1 << 24) / count)); }
};

// A head, padded with zeros to `size` floats, and rotated if it is a key or a query.
struct alignas(64) Head {
  INLINE Head(const float* x, int64_t head_dim, int64_t size, bool is_rotated) {
    static constexpr auto kSigns = [] {  // they keep a smooth head from being rotated into one spike
      std::array<float, kMaxByteHeadDim> signs;
      uint32_t state = 1;
      for (float& sign : signs) sign = (state = state * 1664525 + 1013904223) >> 31 ? -1.f : 1.f;
      return signs;
    }();
    Vec tops = splat(0), probes = splat(0);  // rounding would hide a NaN
    for (int64_t i = 0; i < size; i += kLanes) {
      const Vec some = load(x + i, head_dim - i);
      store(values + i, some);
      tops = max(abs(some), tops), probes = probes + some;
    }
    largest = (is_rotated ? rotate_row(values, kSigns.data(), values, size) : lane_max(tops)) + 0 * lane_sum(probes);
  }

  float values[kMaxByteHeadDim], largest;
};

}  // namespace whimbrel
