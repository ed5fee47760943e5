// The one inner loop of all products, attention's too.
//
// Weights lie in strips of 16 outputs. A step of a strip is 64 bytes, in which each lane owns one output and
// holds its next few weights. So every output is one running sum, in one order, whatever the shape of the tile.
#pragma once
#include <array>

#include "simd/vec.h"

namespace whimbrel {

constexpr int kStepBytes = 64;
constexpr int kTileRows = 6, kTileStrips = 4;

// How many strips fit in the registers beside this many rows: 1, 2 or 4.
constexpr int strips_beside(int rows) {
  const int fit = reg::kAccumulators / kParts / rows;
  return fit >= 4 ? 4 : fit >= 2 ? 2 : 1;
}

// A format says how many inputs a step covers (kDepth), and in how many phases. Each phase meets one
// 32-bit word of prepared inputs a row.
struct FloatInputs {
  using Sum = Vec;
  using Weights = Vec;
  static constexpr int kInputBytes = 4;
  static INLINE void store_inputs(uint8_t* p, Vec x) { store(reinterpret_cast<float*>(p), x); }
  static INLINE Vec add_product(Vec sum, Vec weights, const uint8_t* word) {
    return fma(weights, splat(*reinterpret_cast<const float*>(word)), sum);
  }
};

struct Float32 : FloatInputs {
  static constexpr int kDepth = 1, kPhases = 1;
  static INLINE Vec weights(const uint8_t* step, int) { return load(reinterpret_cast<const float*>(step)); }
};

struct Float16 : FloatInputs {
  static constexpr int kDepth = 2, kPhases = 2;
  static INLINE Vec weights(const uint8_t* step, int phase) { return load_f16(step + 32 * phase); }
};

INLINE reg::Int splat_word(const uint8_t* word) {
  int32_t value;
  std::memcpy(&value, word, 4);
  return reg::splat(value);
}

#ifdef WHIMBREL_HAS_BF16
struct BFloat16 {
  using Sum = Vec;
  using Weights = Words;
  static constexpr int kDepth = 2, kPhases = 1, kInputBytes = 2;
  static INLINE void store_inputs(uint8_t* p, Vec x) { reg::store_bf16(p, x.part[0]); }
  static INLINE Words weights(const uint8_t* step, int) { return load_words(step); }
  static INLINE Vec add_product(Vec sum, Words weights, const uint8_t* word) {
    return {reg::dot_bf16(sum.part[0], weights.part[0], splat_word(word))};
  }
};
#else
struct BFloat16 : FloatInputs {
  static constexpr int kDepth = 2, kPhases = 2;
  static INLINE Vec weights(const uint8_t* step, int phase) {
    const Words pairs = load_words(step);
    EACH_PART(Vec, reg::as_float(phase ? reg::bit_and(pairs.part[i], reg::splat(-65536))
                                       : reg::shift_left<16>(pairs.part[i])));
  }
};
#endif

struct Int8 {
  using Sum = Words;
  using Weights = Words;
  static constexpr int kDepth = 4, kPhases = reg::kBytePhases, kInputBytes = kPhases, kZero = reg::kByteZero;
  static INLINE Words weights(const uint8_t* step, int phase) {
    const Words raw = load_words(step);
    EACH_PART(Words, reg::byte_weights(raw.part[i], phase));
  }
  static INLINE Words add_product(Words sum, Words weights, const uint8_t* word) {
    EACH_PART(Words, reg::dot_bytes(sum.part[i], weights.part[i], splat_word(word)));
  }
};

struct Int4 {
  using Sum = Words;
  using Weights = Words;
  static constexpr int kDepth = 8, kPhases = 2, kInputBytes = 1, kZero = reg::kNibbleZero;
  // The 16 levels with the least squared error on a normal distribution (Max, 1960), at this many units a sigma.
  static constexpr float kUnitsPerSigma = 23.05f;
  static constexpr std::array<int8_t, 16> kLevels = {-63, -48, -37, -29, -22, -15, -9, -3,
                                                     3,   9,   15,  22,  29,  37,  48, 63};
  static constexpr std::array<int8_t, 16> kLevelsPlusZero = [] {
    auto levels = kLevels;
    for (int8_t& level : levels) level += kZero;
    return levels;
  }();
  static INLINE Words weights(const uint8_t* step, int phase) {
    const Words raw = load_words(step);
    EACH_PART(Words, reg::nibble_weights(raw.part[i], phase, kLevelsPlusZero.data()));
  }
  static INLINE Words add_product(Words sum, Words weights, const uint8_t* word) {
    EACH_PART(Words, reg::dot_nibbles(sum.part[i], weights.part[i], splat_word(word)));
  }
};

// Int4 with its levels looked up beforehand, for a tile that many rows pass over.
struct Int4Levels : Int4 {
  static constexpr int kDepth = 4, kPhases = 1;
  static INLINE Words weights(const uint8_t* step, int) { return load_words(step); }
};

template <class Format> constexpr bool kIsInteger = std::is_same_v<typename Format::Sum, Words>;

// Adds `num_steps` steps to the sums. `strip_at(s)` is where strip s starts, and its steps are `step_stride`
// bytes apart. `each_step` is for prefetching.
template <class Format, int kRows, int kStrips, class StripAt, class EachStep>
INLINE void accumulate(typename Format::Sum (&sums)[kRows][kStrips], const uint8_t* inputs, int64_t input_stride,
                       StripAt strip_at, int64_t step_stride, int64_t num_steps, EachStep each_step) {
  for (int64_t offset = 0, end = num_steps * step_stride; offset != end; offset += step_stride) {
    each_step(offset);
    UNROLLED(int phase = 0; phase < Format::kPhases; ++phase, inputs += 4) {
      UNROLLED(int s = 0; s < kStrips; ++s) {
        const typename Format::Weights weights = Format::weights(strip_at(s) + offset, phase);
        UNROLLED(int r = 0; r < kRows; ++r)
          sums[r][s] = Format::add_product(sums[r][s], weights, inputs + r * input_stride);
      }
    }
  }
}

}  // namespace whimbrel
