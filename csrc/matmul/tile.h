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

// A format says how many inputs a step covers (kDepth), and in how many phases. Each phase meets kWordBytes of
// prepared inputs a row. These are the defaults.
struct AnyFormat {
  static constexpr int kWordBytes = 4, kMaxRows = kTileRows, kAccumulators = reg::kAccumulators;
  static constexpr int kRunInputs = 0;  // if not 0, sums are narrow, and are widened after this many inputs
  static constexpr bool kIsPaired = false;
};

// How many strips fit in the registers beside this many rows: 1, 2 or 4.
template <class Format> constexpr int strips_beside(int rows) {
  const int fit = Format::kAccumulators / kParts / rows;
  return fit >= 4 ? 4 : fit >= 2 ? 2 : 1;
}

struct FloatInputs : AnyFormat {
  using Sum = Vec;
  using Weights = Vec;
  static constexpr int kInputBytes = 4;
  static INLINE void store_inputs(uint8_t* p, Vec x) { store(reinterpret_cast<float*>(p), x); }
  static INLINE Vec add_product(Vec sum, Vec weights, const uint8_t* word) {
    const reg::Float input = reg::splat(*reinterpret_cast<const float*>(word));
    EACH_PART(Vec, reg::dot_floats(sum.part[i], weights.part[i], input));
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

INLINE int32_t read_word(const uint8_t* word) {
  int32_t value;
  std::memcpy(&value, word, 4);
  return value;
}
INLINE reg::Int splat_word(const uint8_t* word) { return reg::splat(read_word(word)); }

#ifdef WHIMBREL_HAS_BF16
struct BFloat16 : AnyFormat {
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

struct Int8 : AnyFormat {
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

#ifdef WHIMBREL_AVX2
// Int8 with half the multiplications, by Winograd's identity for inner products (1968):
//   w0 x0 + w1 x1 = (w0 + x1) (w1 + x0) - w0 w1 - x0 x1.
// The last two terms are summed once an output and once a row. Integers are exact, so the bits are Int8's.
// Zen 2 multiplies integers in one pipe and adds them in three, and this is a sixth faster there.
struct Int8Paired : Int8 {
  struct Weights {
    Words even, odd;
  };
  // 8 sums leave four registers for the weights, and four for the inputs and the factors.
  static constexpr int kPhases = 1, kWordBytes = 8, kMaxRows = 4, kAccumulators = 8;
  static constexpr bool kIsPaired = true;
  static INLINE Weights weights(const uint8_t* step, int) { return {Int8::weights(step, 0), Int8::weights(step, 1)}; }
  static INLINE Words add_product(Words sum, Weights weights, const uint8_t* words) {
    const reg::Int even = splat_word(words), odd = splat_word(words + 4);
    EACH_PART(Words, reg::dot_bytes(sum.part[i], reg::add_halves(weights.even.part[i], odd),
                                    reg::add_halves(weights.odd.part[i], even)));
  }
  static INLINE Words weight_products(const uint8_t* strip, int64_t strip_bytes) {
    constexpr uint8_t kZeros[kWordBytes] = {};
    Words sum = splat_words(0);
    for (int64_t offset = 0; offset < strip_bytes; offset += kStepBytes)
      sum = add_product(sum, weights(strip + offset, 0), kZeros);
    return sum;
  }
  static INLINE Words start(int32_t of_row, Words weight_products) {
    EACH_PART(Words, _mm256_sub_epi32(reg::splat(of_row), weight_products.part[i]));
  }
};
#endif

struct Int4 : AnyFormat {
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
#ifdef WHIMBREL_AVX2
  // Widening takes a multiplication too, so it is done once a run, and a row's scale keeps the sums within 16 bits.
  // On Zen 2 that is 1.55 times as fast. Runs of 32 gain 8% more, but add 1 to 3% to SmolLM2's divergence.
  static constexpr int kRunInputs = 16, kMaxDirectRows = 4 * kTileRows;
  static INLINE Words widened(Words sum, Words run) {
    EACH_PART(Words, reg::dot_bytes(sum.part[i], run.part[i], reg::splat(0x00010001)));
  }
#else
  static constexpr int kMaxDirectRows = kTileRows;
#endif
};

// Int4 with its levels looked up beforehand, for a tile that more than kMaxDirectRows rows pass over.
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
    UNROLLED(int phase = 0; phase < Format::kPhases; ++phase, inputs += Format::kWordBytes) {
      UNROLLED(int s = 0; s < kStrips; ++s) {
        const typename Format::Weights weights = Format::weights(strip_at(s) + offset, phase);
        UNROLLED(int r = 0; r < kRows; ++r)
          sums[r][s] = Format::add_product(sums[r][s], weights, inputs + r * input_stride);
      }
    }
  }
}

// The same over whole strips, which a format may take in runs. The words that runs start from follow a row's inputs.
template <class Format, int kRows, int kStrips, class StripAt, class EachStep>
INLINE void accumulate_strips(typename Format::Sum (&sums)[kRows][kStrips], const uint8_t* inputs, int64_t input_stride,
                              StripAt strip_at, int64_t num_steps, EachStep each_step) {
  if constexpr (Format::kRunInputs == 0) {
    accumulate<Format>(sums, inputs, input_stride, strip_at, kStepBytes, num_steps, each_step);
  } else {
    constexpr int kRunSteps = Format::kRunInputs / Format::kDepth;
    const uint8_t* starts = inputs + num_steps * Format::kDepth;
    for (int64_t step = 0; step < num_steps; step += kRunSteps, inputs += Format::kRunInputs, starts += 4) {
      Words runs[kRows][kStrips];
      UNROLLED(int r = 0; r < kRows; ++r)
        UNROLLED(int s = 0; s < kStrips; ++s) runs[r][s] = splat_words(read_word(starts + r * input_stride));
      accumulate<Format>(
          runs, inputs, input_stride, [&](int s) INLINE_LAMBDA { return strip_at(s) + step * kStepBytes; }, kStepBytes,
          kRunSteps, each_step);
      UNROLLED(int r = 0; r < kRows; ++r)
        UNROLLED(int s = 0; s < kStrips; ++s) sums[r][s] = Format::widened(sums[r][s], runs[r][s]);
    }
  }
}

}  // namespace whimbrel
