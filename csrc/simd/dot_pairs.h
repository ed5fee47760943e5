// x86 without VNNI, where products are added in pairs.
#pragma once

namespace whimbrel::reg {

// The byte product saturates on full-range weights, so they are widened: even bytes first, then odd ones.
constexpr int kBytePhases = 2, kByteZero = 128, kNibbleZero = 64;
inline Int byte_weights(Int raw, int phase) { return phase ? odd_bytes(raw) : bit_and(raw, splat(0x00FF00FF)); }
inline Int dot_bytes(Int sum, Int weights, Int inputs) { return held(add(sum, dot_half_pairs(weights, inputs))); }

constexpr bool kHasFastHalves = true;
inline Int dot_halves(Int sum, Int weights, Int inputs) { return dot_bytes(sum, weights, inputs); }

constexpr bool kHasNarrowSums = true;
inline Int dot_small(Int sums, Int weights, Int inputs) {
  return held(add_halves(sums, dot_byte_pairs(weights, inputs)));
}
inline Int widen_sums(Int sums) { return dot_half_pairs(sums, splat(0x00010001)); }
struct NarrowSums {
  static Int in_both_halves(Int x) {
    constexpr uint8_t kLowHalves[16] = {0, 1, 0, 1, 4, 5, 4, 5, 8, 9, 8, 9, 12, 13, 12, 13};
    return shuffle_bytes(x, kLowHalves);
  }
  static Int add_scaled(Int total, Int sums, Int scales) { return add(total, dot_half_pairs(sums, scales)); }
};

using Bf16Dot = void;

}  // namespace whimbrel::reg
