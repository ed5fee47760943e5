// Inputs for narrow sums (tile.h). Of every four inputs, two go to each of a lane's two sums of 16 bits.
//
// The inputs of one sum get a step of their own, the finest with which no weights can make it overflow. A step is a
// whole multiple of the row's scale, and that factor rides on the multiplication that widens the sum anyway.
#pragma once
#include "matmul/tile.h"

namespace whimbrel {

// In each lane: the sum, or the largest, of the lanes that share its narrow sum.
INLINE Vec sum_by_half(Vec x) {
  x = x + swap_lanes<8>(x), x = x + swap_lanes<4>(x);
  return x + swap_lanes<1>(x);
}
INLINE Vec max_by_half(Vec x) {
  x = max(x, swap_lanes<8>(x)), x = max(x, swap_lanes<4>(x));
  return max(x, swap_lanes<1>(x));
}

// Such a vector repeats every four lanes, so its registers are equal and one is enough.
INLINE Vec load_by_half(const float* p) { EACH_PART(Vec, reg::load(p)); }

// One instruction adds two products with bytes of up to 255, and saturates.
INLINE Vec unsaturated_steps(Vec x) { return max_by_half(max(abs(x), abs(x + swap_lanes<1>(x)))) * splat(1.f / 127); }

// Two whole numbers, from the first lane of each narrow sum, as the halves of a word.
INLINE int32_t halves_word(Vec x) {
  return int32_t((uint32_t(int32_t(first_lane(x))) & 0xFFFF) | uint32_t(int32_t(first_lane(swap_lanes<2>(x)))) << 16);
}

// The finest step for each sum of a run.
template <class Format> INLINE Vec finest_steps(const float* run) {
  const Vec x = load(run);
  if constexpr (std::is_same_v<Format, Int4>) {
    static_assert((512 + 8) * Int4::kLevels.back() <= 32767);  // rounding adds up to 8 to 16 magnitudes
    const Vec first = abs(x), second = abs(load(run + kLanes));
    return max(sum_by_half(first + second) * splat(1.f / 512), max_by_half(max(first, second)) * splat(1.f / 127));
  } else if constexpr (std::is_same_v<Format, Int8>) {
    static_assert((248 + 4) * 128 <= 32767);
    return max(sum_by_half(abs(x)) * splat(1.f / 248), unsaturated_steps(x));
  } else {
    constexpr float kLength = 54 * 2.8284271f;  // of eight inputs of 54; rounding adds up to 1.5
    static_assert((kLength + 1.5f) * Format::kMaxLength <= 32767);
    return max(sqrt(sum_by_half(x * x)) * splat(1 / kLength), unsaturated_steps(x));
  }
}

// Writes the rounded inputs and after them each run's `Run`. Returns the scale. `steps` has room for a row.
template <class Format> float round_in_runs(const float* x, float* steps, int8_t* out, int64_t size) {
  constexpr int kRun = Format::kRunInputs;
  Vec coarsest = splat(0);
  for (int64_t i = 0; i < size; i += kRun) {
    const Vec finest = finest_steps<Format>(x + i);
    store(steps + i, finest);
    coarsest = max(finest, coarsest);
  }
  const float max_factor = float(std::min<int64_t>(65536 / (2 * size / kRun), 4096));  // all sums fit in 32 bits
  const float scale = lane_max(coarsest) / max_factor;
  const Vec inverse = splat(scale > 1e-33f ? 1 / scale : 0);
  Run* run = reinterpret_cast<Run*>(out + size);
  for (int64_t i = 0; i < size; i += kRun, ++run) {
    const Vec rounded_up = to_float(to_words(fma(load_by_half(steps + i), inverse, splat(0.501f))));
    const Vec factors = min(rounded_up, splat(max_factor)), to_steps = inverse / factors;
    Vec sums = splat(0);
    UNROLLED(int j = 0; j < kRun; j += kLanes) {
      const Vec scaled = load(x + i + j) * to_steps, rounded = to_float(to_words(scaled));
      store_rounded(out + i + j, scaled);
      sums = j ? sums + rounded : rounded;
    }
    *run = {halves_word(sum_by_half(sums) * splat(-Format::kZero)), halves_word(factors)};
  }
  return scale;
}

}  // namespace whimbrel
