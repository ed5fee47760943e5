// The 128-bit width of 64-bit Arm.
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
inline Int load_i8(const void* p) {
  int32_t word;
  std::memcpy(&word, p, 4);
  return vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(word)))));
}
inline Int load_u16(const void* p) {
  return vreinterpretq_s32_u32(vmovl_u16(vreinterpret_u16_u8(vld1_u8(static_cast<const uint8_t*>(p)))));
}
inline void store(float* p, Float x) { vst1q_f32(p, x); }
inline void store_i8(int8_t* p, Int x) {
  const int16x4_t halves = vmovn_s32(x);
  const int32_t word = vget_lane_s32(vreinterpret_s32_s8(vmovn_s16(vcombine_s16(halves, halves))), 0);
  std::memcpy(p, &word, 4);
}
inline void store_i16(void* p, Int x) { vst1_u8(static_cast<uint8_t*>(p), vreinterpret_u8_s16(vmovn_s32(x))); }
inline Float add(Float a, Float b) { return vaddq_f32(a, b); }
inline Float sub(Float a, Float b) { return vsubq_f32(a, b); }
inline Float mul(Float a, Float b) { return vmulq_f32(a, b); }
inline Float div(Float a, Float b) { return vdivq_f32(a, b); }
inline Float fma(Float a, Float b, Float c) { return vfmaq_f32(c, a, b); }
inline Float dot_floats(Float sum, Float weights, Float inputs) { return fma(weights, inputs, sum); }
inline Int held(Int sum) { return sum; }
inline Float max(Float a, Float b) { return vmaxnmq_f32(a, b); }
inline Float at_least(Float x, Float floor) { return vmaxq_f32(floor, x); }
inline Float min(Float a, Float b) { return vminnmq_f32(a, b); }
inline Float sqrt(Float a) { return vsqrtq_f32(a); }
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
inline Int bit_or(Int a, Int b) { return vorrq_s32(a, b); }
inline Int add(Int a, Int b) { return vaddq_s32(a, b); }
inline Int sub(Int a, Int b) { return vsubq_s32(a, b); }
inline Int add_halves(Int a, Int b) {
  return vreinterpretq_s32_s16(vaddq_s16(vreinterpretq_s16_s32(a), vreinterpretq_s16_s32(b)));
}
inline Int shift_left(Int x, int bits) { return vshlq_s32(x, splat(bits)); }
inline Int shift_right(Int x, int bits) {
  return vreinterpretq_s32_u32(vshlq_u32(vreinterpretq_u32_s32(x), splat(-bits)));
}
inline Int shift_right_signed(Int x, int bits) { return vshlq_s32(x, splat(-bits)); }
inline Int look_up_bytes(Int indices, const void* table) {
  return vreinterpretq_s32_u8(vqtbl1q_u8(vld1q_u8(static_cast<const uint8_t*>(table)), vreinterpretq_u8_s32(indices)));
}
inline Int signed_halves(Int x, int odd) {
  const int16x8_t halves = vreinterpretq_s16_s32(x);
  return vreinterpretq_s32_s16(vshrq_n_s16(odd ? halves : vshlq_n_s16(halves, 8), 8));
}
template <int kDistance> Float swap_lanes(Float x) { return kDistance == 1 ? vrev64q_f32(x) : vextq_f32(x, x, 2); }

}  // namespace whimbrel::reg
