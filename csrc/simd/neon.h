// 64-bit Arm with the dot-product extension.
#pragma once
#include <arm_neon.h>

#include <cstdint>
#include <cstring>

namespace whimbrel::reg {

using Float = float32x4_t;
using Int = int32x4_t;
constexpr int kLanes = 4;
constexpr int kAccumulators = 24;  // of 32 registers; the others hold the operands
constexpr int kSpareRows = 6;      // one tile
constexpr int kBytesAhead = 0;

inline Float splat(float x) { return vdupq_n_f32(x); }
inline Int splat(int32_t x) { return vdupq_n_s32(x); }
inline Float load(const float* p) { return vld1q_f32(p); }
inline Int load_words(const void* p) { return vreinterpretq_s32_u8(vld1q_u8(static_cast<const uint8_t*>(p))); }
inline Float load_f16(const void* p) {
  return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(static_cast<const uint8_t*>(p))));
}
inline void store(float* p, Float x) { vst1q_f32(p, x); }
inline void store_i8(int8_t* p, Int x) {
  const int16x4_t halves = vmovn_s32(x);
  const int32_t word = vget_lane_s32(vreinterpret_s32_s8(vmovn_s16(vcombine_s16(halves, halves))), 0);
  std::memcpy(p, &word, 4);
}
inline Float add(Float a, Float b) { return vaddq_f32(a, b); }
inline Float sub(Float a, Float b) { return vsubq_f32(a, b); }
inline Float mul(Float a, Float b) { return vmulq_f32(a, b); }
inline Float div(Float a, Float b) { return vdivq_f32(a, b); }
inline Float fma(Float a, Float b, Float c) { return vfmaq_f32(c, a, b); }
inline Float dot_floats(Float sum, Float weights, Float inputs) { return fma(weights, inputs, sum); }
inline Float max(Float a, Float b) { return vmaxnmq_f32(a, b); }
inline Float min(Float a, Float b) { return vminnmq_f32(a, b); }
inline Float abs(Float a) { return vabsq_f32(a); }
inline uint32_t greater(Float a, Float b) {
  const uint32_t bits[4] = {1, 2, 4, 8};
  return vaddvq_u32(vandq_u32(vcgtq_f32(a, b), vld1q_u32(bits)));
}
inline Float if_less(Float a, Float b, Float yes, Float no) { return vbslq_f32(vcltq_f32(a, b), yes, no); }
inline Int to_int(Float x) { return vcvtnq_s32_f32(x); }
inline Float to_float(Int x) { return vcvtq_f32_s32(x); }
inline Float as_float(Int x) { return vreinterpretq_f32_s32(x); }
inline Int as_int(Float x) { return vreinterpretq_s32_f32(x); }
inline Int bit_and(Int a, Int b) { return vandq_s32(a, b); }
template <int kBits> Int shift_left(Int x) { return vshlq_n_s32(x, kBits); }
template <int kDistance> Float swap_lanes(Float x) { return kDistance == 1 ? vrev64q_f32(x) : vextq_f32(x, x, 2); }

// The dot product is signed on both sides, so the weights' offset is taken off as they are loaded.
constexpr int kBytePhases = 1, kByteZero = 0, kNibbleZero = 0;
inline Int byte_weights(Int raw, int) { return veorq_s32(raw, splat(int32_t(0x80808080))); }
inline Int dot_bytes(Int sum, Int weights, Int inputs) {
  return vdotq_s32(sum, vreinterpretq_s8_s32(weights), vreinterpretq_s8_s32(inputs));
}
inline Int nibble_weights(Int raw, int phase, const int8_t* levels) {
  const uint8x16_t bytes = vreinterpretq_u8_s32(raw);
  return vreinterpretq_s32_s8(
      vqtbl1q_s8(vld1q_s8(levels), phase ? vshrq_n_u8(bytes, 4) : vandq_u8(bytes, vdupq_n_u8(15))));
}
inline Int dot_nibbles(Int sum, Int weights, Int inputs) { return dot_bytes(sum, weights, inputs); }

}  // namespace whimbrel::reg
