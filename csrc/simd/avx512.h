// AVX-512 with VNNI, and with BF16 where the build enables it.
#pragma once
#include <immintrin.h>

#include <cstdint>

namespace whimbrel::reg {

using Float = __m512;
using Int = __m512i;
constexpr int kLanes = 16;
constexpr int kAccumulators = 24;  // of 32 registers; the others hold six inputs and the weights
constexpr int kSpareRows = 16;     // on Zen 5, 16 rows of int8 take about as long as reading the weights
constexpr int kBytesAhead = 0;     // on Zen 5, three ways of reading ahead measured alike

inline Float splat(float x) { return _mm512_set1_ps(x); }
inline Int splat(int32_t x) { return _mm512_set1_epi32(x); }
inline Float load(const float* p) { return _mm512_loadu_ps(p); }
inline Int load_words(const void* p) { return _mm512_loadu_si512(p); }
inline Float load_f16(const void* p) { return _mm512_cvtph_ps(_mm256_loadu_si256(static_cast<const __m256i*>(p))); }
inline void store(float* p, Float x) { _mm512_storeu_ps(p, x); }
inline void store_i8(int8_t* p, Int x) { _mm_storeu_si128(reinterpret_cast<__m128i*>(p), _mm512_cvtepi32_epi8(x)); }
inline Float add(Float a, Float b) { return _mm512_add_ps(a, b); }
inline Float sub(Float a, Float b) { return _mm512_sub_ps(a, b); }
inline Float mul(Float a, Float b) { return _mm512_mul_ps(a, b); }
inline Float div(Float a, Float b) { return _mm512_div_ps(a, b); }
inline Float fma(Float a, Float b, Float c) { return _mm512_fmadd_ps(a, b, c); }
inline Float dot_floats(Float sum, Float weights, Float inputs) { return fma(weights, inputs, sum); }
inline Float max(Float a, Float b) { return _mm512_max_ps(a, b); }
inline Float min(Float a, Float b) { return _mm512_min_ps(a, b); }
inline Float abs(Float a) { return _mm512_abs_ps(a); }
inline uint32_t greater(Float a, Float b) { return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ); }
inline Float if_less(Float a, Float b, Float yes, Float no) {
  return _mm512_mask_blend_ps(_mm512_cmp_ps_mask(a, b, _CMP_LT_OQ), no, yes);
}
inline Int to_int(Float x) { return _mm512_cvtps_epi32(x); }
inline Float to_float(Int x) { return _mm512_cvtepi32_ps(x); }
inline Float as_float(Int x) { return _mm512_castsi512_ps(x); }
inline Int as_int(Float x) { return _mm512_castps_si512(x); }
inline Int bit_and(Int a, Int b) { return _mm512_and_si512(a, b); }
template <int kBits> Int shift_left(Int x) { return _mm512_slli_epi32(x, kBits); }
template <int kDistance> Float swap_lanes(Float x) {
  if constexpr (kDistance <= 2)
    return _mm512_permute_ps(x, kDistance == 1 ? 0xB1 : 0x4E);
  else
    return _mm512_shuffle_f32x4(x, x, kDistance == 4 ? 0xB1 : 0x4E);
}

constexpr int kBytePhases = 1, kByteZero = 128, kNibbleZero = 64;
inline Int byte_weights(Int raw, int) { return raw; }
inline Int dot_bytes(Int sum, Int weights, Int inputs) {
  // Through the intrinsic, GCC 12 copies every accumulator in and out, which halves the speed.
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(inputs));
  return sum;
}
inline Int nibble_weights(Int raw, int phase, const int8_t* levels) {
  const Int table = _mm512_broadcast_i32x4(_mm_loadu_si128(reinterpret_cast<const __m128i*>(levels)));
  return _mm512_shuffle_epi8(table, bit_and(phase ? _mm512_srli_epi32(raw, 4) : raw, splat(0x0F0F0F0F)));
}
inline Int dot_nibbles(Int sum, Int weights, Int inputs) { return dot_bytes(sum, weights, inputs); }

#ifdef __AVX512BF16__
#define WHIMBREL_HAS_BF16
inline Float dot_bf16(Float sum, Int weights, Int inputs) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(inputs));
  return sum;
}
inline void store_bf16(void* p, Float x) {
  _mm256_storeu_si256(static_cast<__m256i*>(p), (__m256i)_mm512_cvtneps_pbh(x));
}
#endif

}  // namespace whimbrel::reg
