// x86 without VNNI, where products are added in pairs.
#pragma once

namespace whimbrel::reg {

constexpr int kByteZero = 128, kNibbleZero = 64;
inline Int byte_weights(Int raw) { return raw; }

constexpr bool kHasFastHalves = true;
inline Int dot_halves(Int sum, Int weights, Int inputs) { return held(add(sum, dot_half_pairs(weights, inputs))); }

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
  // dot_small for a rolled loop, where GCC 12 would copy every sum once a turn.
  static Int dot_in_place(Int sums, Int weights, Int inputs) {
    return add_to_halves(sums, dot_byte_pairs(weights, inputs));
  }
  static Int add_scaled(Int total, Int sums, Int scales) { return add(total, dot_half_pairs(sums, scales)); }
};

using Bf16Dot = void;

}  // namespace whimbrel::reg
