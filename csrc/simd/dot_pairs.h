// x86 without VNNI, where products are added in pairs.
#pragma once

namespace whimbrel::reg {

// The byte product saturates on full-range weights, so they are widened: even bytes first, then odd ones.
constexpr int kBytePhases = 2, kByteZero = 128, kNibbleZero = 64;
inline Int byte_weights(Int raw, int phase) { return phase ? odd_bytes(raw) : bit_and(raw, splat(0x00FF00FF)); }
inline Int dot_bytes(Int sum, Int weights, Int inputs) { return held(add(sum, dot_half_pairs(weights, inputs))); }

constexpr bool kHasNarrowSums = true;
inline Int dot_small(Int sums, Int weights, Int inputs) {
  return held(add_halves(sums, dot_byte_pairs(weights, inputs)));
}
inline Int widen_sums(Int sums) { return dot_half_pairs(sums, splat(0x00010001)); }

using Bf16Dot = void;

}  // namespace whimbrel::reg
