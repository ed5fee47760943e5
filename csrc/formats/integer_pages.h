// Keys and values as integers. Each token's head has a scale of its own, so its bits do not depend on its neighbours.
//
// Queries and attention's shares are rounded to 16 bits.
#pragma once
#include <bit>
#include <cmath>

#include "formats/hadamard.h"
#include "matmul/tile.h"

namespace whimbrel {

constexpr int kMaxIntegerHeadDim = 1024;

// The scale of a head that is rounded to 16 bits, with `extent` as `range`. `x` is padded with zeros to `size`.
INLINE float round_to_halves(const float* x, int64_t count, int64_t size, float extent, float range, uint8_t* out) {
  const Vec inverse = splat(extent > 1e-30f ? range / extent : 0);
  for (int64_t i = 0; i < size; i += kLanes) store_halves(out + 2 * i, load(x + i, count - i) * inverse);
  return extent / range;
}

INLINE float largest_magnitude(const float* x, int64_t count) {
  Vec tops = splat(0), probes = splat(0);  // rounding would hide a NaN
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec some = load(x + i, count - i);
    tops = max(abs(some), tops), probes = probes + some;
  }
  return lane_max(tops) + 0 * lane_sum(probes);
}

INLINE float length_of(const float* x, int64_t count) {
  Vec squares = splat(0);
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec some = load(x + i, count - i);
    squares = fma(some, some, squares);
  }
  return std::sqrt(lane_sum(squares));
}

struct HalfInputs : AnyFormat {
  using Sum = Words;
  using Weights = Words;
  static constexpr int kInputBytes = 2;
  static INLINE Words add_product(Words sum, Words weights, const uint8_t* word) {
    EACH_PART(Words, reg::dot_halves(sum.part[i], weights.part[i], splat_word(word)));
  }
};

// 16 bits, which is finer than bfloat16. An instruction multiplies twice as many of them as of floats.
//
// Scales are powers of two. So that a page is no larger than one of bfloat16, a token's two exponents take the place
// of the two lowest bits of its key's first eight elements.
struct HalvesByHalves : HalfInputs {
  static constexpr int kDepth = 2, kPhases = 1;
  static constexpr float kLongest = 32767, kLargestValue = 4095;
  static INLINE Words weights(const uint8_t* step, int) { return load_words(step); }

  // With the lengths of queries and keys bounded, a score fits in 32 bits.
  static INLINE float round_query(const float* x, int64_t head_dim, int64_t size, uint8_t* out) {
    return round_to_halves(x, head_dim, size, length_of(x, head_dim), kLongest, out);
  }
  static INLINE void round_token(const float* key, const float* value, int64_t head_dim, int64_t size,
                                 uint16_t* key_out, uint16_t* value_out) {
    const auto round = [&](const float* x, float least_scale, uint16_t* out) INLINE_LAMBDA {
      const uint32_t exponent = std::min((std::bit_cast<uint32_t>(std::abs(least_scale)) + 0x7FFFFF) >> 23, 255u);
      round_to_halves(x, head_dim, size, std::bit_cast<float>(exponent << 23), 1, reinterpret_cast<uint8_t*>(out));
      return exponent;
    };
    const uint32_t exponents = round(key, length_of(key, head_dim) / kLongest, key_out) |
                               round(value, largest_magnitude(value, head_dim) / kLargestValue, value_out) << 8;
    UNROLLED(int i = 0; i < 8; ++i) key_out[i] = uint16_t((key_out[i] & ~3u) | (exponents >> 2 * i & 3));
  }
  static INLINE Vec key_scales(const uint8_t* keys, int64_t) {
    const Words bits = (load_words(keys) & 0x30003) | (load_words(keys + kStepBytes) & 0x30003) << 4;
    const Vec scales = as_floats((bits << 23 | bits << 9) & 0x7F800000);
    return fma(scales, splat(0), scales);  // infinity stands for NaN
  }
  static INLINE Vec value_scales(const uint8_t* keys, int64_t dim) { return key_scales(keys + 2 * kStepBytes, dim); }
  // What 1 stands for in `count` rounded shares, so that each fits in 16 bits and their sum of values in 32.
  static INLINE float share_unit(float top, float total, int64_t count) {
    return std::max(top / 32767, total / (0x1p31f / (kLargestValue + 1) - float(count)));
  }
};

// 8 bits, and a page ends with its 16 scales. Keys and queries go through one rotation, which spreads the keys'
// outliers.
struct BytesByHalves : HalfInputs {
  static constexpr int kDepth = 4, kPhases = 2;
  // Where a word has the weight of each of its four inputs: the first phase takes its even bytes.
  static constexpr int byte_of(int64_t input) { return int(input % 2 * 2 + input % 4 / 2); }
  static INLINE Words weights(const uint8_t* step, int phase) {
    const Words raw = load_words(step);
    EACH_PART(Words, reg::signed_halves(raw.part[i], phase));
  }

  // A head, padded with zeros to `size` floats, and rotated if it is a key or a query.
  struct alignas(64) Head {
    INLINE Head(const float* x, int64_t head_dim, int64_t size, bool is_rotated) {
      static constexpr auto kSigns = [] {  // they keep a smooth head from being rotated into one spike
        std::array<float, kMaxIntegerHeadDim> signs;
        uint32_t state = 1;
        for (float& sign : signs) sign = (state = state * 1664525 + 1013904223) >> 31 ? -1.f : 1.f;
        return signs;
      }();
      for (int64_t i = 0; i < size; i += kLanes) store(values + i, load(x + i, head_dim - i));
      largest = largest_magnitude(values, size);
      if (is_rotated) largest = rotate_row(values, kSigns.data(), values, size) + 0 * largest;
    }

    float values[kMaxIntegerHeadDim], largest;
  };

  static INLINE Vec key_scales(const uint8_t* keys, int64_t dim) {
    return load(reinterpret_cast<const float*>(keys + kLanes * dim));
  }
  static INLINE Vec value_scales(const uint8_t* keys, int64_t dim) {
    return key_scales(keys + kLanes * (dim + 4), dim);
  }

  // The largest input with which a sum of this many products fits in 32 bits.
  static constexpr float largest_input(int64_t count) { return float(std::min<int64_t>(32767, (1 << 24) / count)); }
  static INLINE float round_query(const float* x, int64_t head_dim, int64_t size, uint8_t* out) {
    const Head head(x, head_dim, size, true);
    return round_to_halves(head.values, size, size, head.largest, largest_input(size), out);
  }
  static INLINE float share_unit(float top, float, int64_t count) { return top / largest_input(count); }
};

}  // namespace whimbrel
