// The one inner loop of all products, attention's too.
//
// Weights lie in strips of 16 outputs. A step of a strip is 64 bytes, in which each lane owns one output and
// holds its next few weights. So every output is one running sum, in one order, whatever the shape of the tile.
#pragma once
#include <array>
#include <cstddef>

#include "simd/vec.h"

namespace whimbrel {

constexpr int kStepBytes = 64;
constexpr int kTileRows = 6, kTileStrips = 4, kTileLanes = kTileStrips * kLanes;

// A format says how many inputs a step covers (kDepth), and in how many phases. Each phase meets one word of
// prepared inputs a row. These are the defaults.
struct AnyFormat {
  static constexpr int kMaxRows = kTileRows, kAccumulators = reg::kAccumulators;
  static constexpr int kRunInputs = 0;  // if not 0, sums are narrow, and are widened after this many inputs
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

struct WidenedBFloat16 : FloatInputs {
  static constexpr int kDepth = 2, kPhases = 2;
  static INLINE Vec weights(const uint8_t* step, int phase) {
    const Words pairs = load_words(step);
    return as_floats(phase ? pairs & -65536 : pairs << 16);
  }
};

template <class Dot> struct NativeBFloat16 : AnyFormat {
  using Sum = Vec;
  using Weights = Words;
  static constexpr int kDepth = 2, kPhases = 1, kInputBytes = 2;
  static INLINE void store_inputs(uint8_t* p, Vec x) { Dot::store(p, x.part[0]); }
  static INLINE Words weights(const uint8_t* step, int) { return load_words(step); }
  static INLINE Vec add_product(Vec sum, Words weights, const uint8_t* word) {
    return {Dot::dot(sum.part[0], weights.part[0], splat_word(word))};
  }
};

using BFloat16 = std::conditional_t<std::is_void_v<reg::Bf16Dot>, WidenedBFloat16, NativeBFloat16<reg::Bf16Dot>>;

// E4M3, whose bits are moved to where a float has them. That leaves the exponent 120 too low.
struct Float8 : FloatInputs {
  static constexpr int kDepth = 4, kPhases = 4;
  static INLINE Vec of_top_byte(Words x) {
    return as_floats(shift_right_signed(x, 4) & int32_t(0x87F00000)) * splat(0x1p120f);
  }
  static INLINE Vec weights(const uint8_t* step, int phase) {
    return of_top_byte(load_words(step) << (24 - 8 * phase));
  }
};

// Weights of at most 7 bits, a byte each. Without a dot product of four bytes, a lane has two sums of 16 bits.
struct SmallInt : AnyFormat {
  using Sum = Words;
  using Weights = Words;
  static constexpr int kDepth = 4, kPhases = 1, kInputBytes = 1;
  static INLINE Words weights(Words raw, int) { return raw; }
  static INLINE Words weights(const uint8_t* step, int) { return load_words(step); }
  static INLINE Words add_product(Words sum, Words weights, const uint8_t* word) {
    EACH_PART(Words, reg::dot_small(sum.part[i], weights.part[i], splat_word(word)));
  }
  // What a run starts from, to take `zero` off its weights. `inputs` are its rounded inputs, added up 16 apart.
  static INLINE int32_t start(Vec inputs, int zero) {
    // Of every four inputs, two go to each of a lane's narrow sums.
    inputs = inputs + swap_lanes<8>(inputs), inputs = inputs + swap_lanes<4>(inputs);
    inputs = inputs + swap_lanes<1>(inputs);
    const uint32_t low = -zero * int32_t(first_lane(inputs)), high = -zero * int32_t(first_lane(swap_lanes<2>(inputs)));
    return int32_t(reg::kHasNarrowSums ? (low & 0xFFFF) | high << 16 : low + high);
  }
  static INLINE Words widened(Words run) { EACH_PART(Words, reg::widen_sums(run.part[i])); }
};

// What follows a row's inputs for each run, with a half for each narrow sum. See runs.h.
struct Run {
  int32_t start;  // takes off what the weights' zero adds, which makes the sum wrap around
  int32_t factors;
};

// Widening takes a multiplication too, so narrow sums are widened only once a run.
template <int kInputs, class Narrow = reg::NarrowSums> struct InRuns : SmallInt {
  static constexpr int kRunInputs = kInputs;
  static INLINE Words add_product(Words sum, Words weights, const uint8_t* word) {
    if constexpr (kInputs <= 16) return SmallInt::add_product(sum, weights, word);  // so short a run is unrolled
    EACH_PART(Words, Narrow::dot_in_place(sum.part[i], weights.part[i], splat_word(word)));
  }
  static INLINE Words widened(Words total, Words run, Words factors) {
    EACH_PART(Words, reg::held(Narrow::add_scaled(total.part[i], run.part[i], factors.part[i])));
  }
};
template <int kInputs> struct InRuns<kInputs, void> : SmallInt {};

// On Zen 3, narrow sums make this 1.5 times as fast as widening the weights.
struct Int8 : InRuns<16> {
  static constexpr int kZero = reg::kByteZero;
  static INLINE Words weights(Words raw, int) { EACH_PART(Words, reg::byte_weights(raw.part[i])); }
  static INLINE Words weights(const uint8_t* step, int phase) { return weights(load_words(step), phase); }
};

// Our own int8. The 8 weights that meet in a narrow sum have a bounded Euclidean length, which allows finer inputs.
// Runs of 32 gain 8%, but add an eighth to SmolLM2's divergence.
struct BoundedInt8 : Int8 {
  static constexpr int kMaxLength = 212;
};

struct Int4 : InRuns<32> {
  static constexpr int kDepth = 8, kPhases = 2, kZero = reg::kNibbleZero;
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
    return look_up_bytes((load_words(step) >> 4 * phase) & 0x0F0F0F0F, kLevelsPlusZero.data());
  }
  static constexpr int kMaxDirectRows = reg::kHasNarrowSums ? 4 * kTileRows : kTileRows;
};

// Int4 with its levels looked up beforehand, for a tile that more than kMaxDirectRows rows pass over.
struct Int4Levels : Int4 {
  static constexpr int kDepth = 4, kPhases = 1;
  static INLINE Words weights(const uint8_t* step, int) { return load_words(step); }
};

template <class Format> constexpr bool kIsInteger = std::is_same_v<typename Format::Sum, Words>;

// Reads the next weights front to back, at a pace that ends when the work on these does.
struct ReadAhead {
  const uint8_t* next;
  int64_t pace;  // bytes for each step of a strip

  template <int kStrips> INLINE void step(int64_t = 0) {
    prefetch(next);
    if (pace * kStrips > kStepBytes)
      UNROLLED(int s = 1; s < kStrips; ++s) prefetch(next + s * pace);
    next += kStrips * pace;
  }
  INLINE void step_one(int64_t = 0) { prefetch(next), next += pace; }
};

// The same in four streams that take turns, for so few rows that memory is the limit. A core gets more from it that
// way: on Zen 3, one user's decoding gains 15 to 20% for Q4_K_M and Q8_0. ReadAhead ignores whose turn it is.
struct ReadInStreams {
  const uint8_t* next;
  int64_t gap, pace;

  // While four chunks are used, the next four are read side by side. `now` is the chunk at hand.
  static ReadInStreams of_chunks(const uint8_t* first, const uint8_t* now, int64_t chunk_bytes, int64_t pace) {
    const uint64_t used = uint64_t(now - first) % uint64_t(4 * chunk_bytes);
    return {now - used + 4 * chunk_bytes + used / 4, chunk_bytes, pace};
  }
  static ReadInStreams continuing(const ReadAhead& single) { return {single.next, single.pace, 4 * single.pace}; }

  template <int kStrips> INLINE void step(int64_t index) {
    UNROLLED(int s = 0; s < kStrips; ++s) step_one(index * kStrips + s);
  }
  INLINE void step_one(uint64_t turn) {
    prefetch(next + turn % 4 * gap);
    if (turn % 4 == 3) next += pace;
  }
};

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

// The same for a format that may go in runs, whose `Run`s then follow these steps' inputs.
// With a `num_steps` that is a std::integral_constant, the runs are unrolled.
template <class Format, int kRows, int kStrips, class StripAt, class Count, class EachStep>
INLINE void accumulate_runs(typename Format::Sum (&sums)[kRows][kStrips], const uint8_t* inputs, int64_t input_stride,
                            StripAt strip_at, int64_t step_stride, Count num_steps, EachStep each_step) {
  if constexpr (Format::kRunInputs == 0) {
    accumulate<Format>(sums, inputs, input_stride, strip_at, step_stride, num_steps, each_step);
  } else {
    constexpr int kRunSteps = Format::kRunInputs / Format::kDepth;
    const uint8_t* run = inputs + num_steps * Format::kDepth;
    const auto add_run = [&](int64_t step) INLINE_LAMBDA {
      Words runs[kRows][kStrips];
      UNROLLED(int r = 0; r < kRows; ++r)
        UNROLLED(int s = 0; s < kStrips; ++s) runs[r][s] = splat_words(read_word(run + r * input_stride));
      accumulate<Format>(
          runs, inputs, input_stride, [&](int s) INLINE_LAMBDA { return strip_at(s) + step * step_stride; },
          step_stride, kRunSteps, each_step);
      UNROLLED(int r = 0; r < kRows; ++r) {
        const Words factors = splat_words(read_word(run + r * input_stride + offsetof(Run, factors)));
        UNROLLED(int s = 0; s < kStrips; ++s) sums[r][s] = Format::widened(sums[r][s], runs[r][s], factors);
      }
      inputs += Format::kRunInputs, run += sizeof(Run);
    };
    if constexpr (std::is_integral_v<Count>) {
      for (int64_t step = 0; step < num_steps; step += kRunSteps) add_run(step);
    } else {
      UNROLLED(int step = 0; step < Count::value; step += kRunSteps) add_run(step);
    }
  }
}

}  // namespace whimbrel
