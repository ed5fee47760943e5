// Arm's dot-product extension.
#pragma once

namespace whimbrel::reg {

// It is signed on both sides, so the weights' offset is taken off as they are loaded.
constexpr int kByteZero = 0, kNibbleZero = 0;
inline Int byte_weights(Int raw) { return veorq_s32(raw, splat(int32_t(0x80808080))); }
inline Int dot_bytes(Int sum, Int weights, Int inputs) {
  return vdotq_s32(sum, vreinterpretq_s8_s32(weights), vreinterpretq_s8_s32(inputs));
}

constexpr bool kHasFastHalves = false;
inline Int dot_halves(Int sum, Int weights, Int inputs) {
  const int16x8_t a = vreinterpretq_s16_s32(weights), b = vreinterpretq_s16_s32(inputs);
  return vaddq_s32(sum, vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b)));
}

constexpr bool kHasNarrowSums = false;
inline Int dot_small(Int sums, Int weights, Int inputs) { return dot_bytes(sums, weights, inputs); }
inline Int widen_sums(Int sums) { return sums; }
using NarrowSums = void;

using Bf16Dot = void;

}  // namespace whimbrel::reg
