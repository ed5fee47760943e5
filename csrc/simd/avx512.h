// The 512-bit width: AVX-512 F, BW, DQ and VL.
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
inline Int load_i8(const void* p) { return _mm512_cvtepi8_epi32(_mm_loadu_si128(static_cast<const __m128i*>(p))); }
inline Int load_u16(const void* p) { return _mm512_cvtepu16_epi32(_mm256_loadu_si256(static_cast<const __m256i*>(p))); }
inline void store(float* p, Float x) { _mm512_storeu_ps(p, x); }
inline void store_i8(int8_t* p, Int x) { _mm_storeu_si128(reinterpret_cast<__m128i*>(p), _mm512_cvtepi32_epi8(x)); }
inline void store_i16(void* p, Int x) { _mm256_storeu_si256(static_cast<__m256i*>(p), _mm512_cvtepi32_epi16(x)); }
inline Float add(Float a, Float b) { return _mm512_add_ps(a, b); }
inline Float sub(Float a, Float b) { return _mm512_sub_ps(a, b); }
inline Float mul(Float a, Float b) { return _mm512_mul_ps(a, b); }
inline Float div(Float a, Float b) { return _mm512_div_ps(a, b); }
inline Float fma(Float a, Float b, Float c) { return _mm512_fmadd_ps(a, b, c); }
inline Float dot_floats(Float sum, Float weights, Float inputs) { return fma(weights, inputs, sum); }
inline Float max(Float a, Float b) { return _mm512_max_ps(a, b); }
inline Float at_least(Float x, Float floor) { return _mm512_max_ps(floor, x); }
inline Float min(Float a, Float b) { return _mm512_min_ps(a, b); }
inline Float sqrt(Float a) { return _mm512_sqrt_ps(a); }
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
inline Int bit_or(Int a, Int b) { return _mm512_or_si512(a, b); }
inline Int add(Int a, Int b) { return _mm512_add_epi32(a, b); }
inline Int sub(Int a, Int b) { return _mm512_sub_epi32(a, b); }
inline Int add_halves(Int a, Int b) { return _mm512_add_epi16(a, b); }
inline Int shift_left(Int x, int bits) { return _mm512_slli_epi32(x, bits); }
inline Int shift_right(Int x, int bits) { return _mm512_srli_epi32(x, bits); }
inline Int shift_right_signed(Int x, int bits) { return _mm512_srai_epi32(x, bits); }
inline Int look_up_bytes(Int indices, const void* table) {
  return _mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128(static_cast<const __m128i*>(table))), indices);
}
inline Int signed_halves(Int x, int odd) { return _mm512_srai_epi16(odd ? x : _mm512_slli_epi16(x, 8), 8); }
template <int kDistance> Float swap_lanes(Float x) {
  if constexpr (kDistance <= 2)
    return _mm512_permute_ps(x, kDistance == 1 ? 0xB1 : 0x4E);
  else
    return _mm512_shuffle_f32x4(x, x, kDistance == 4 ? 0xB1 : 0x4E);
}

// For dot_pairs.h and dot_vnni.h.
inline Int held(Int sum) {
  asm("" : "+v"(sum));
  return sum;
}
inline Int add_to_halves(Int sums, Int x) {
  asm("vpaddw %1, %0, %0" : "+v"(sums) : "v"(x));
  return sums;
}
inline Int shuffle_bytes(Int x, const void* indices) {
  return _mm512_shuffle_epi8(x, _mm512_broadcast_i32x4(_mm_loadu_si128(static_cast<const __m128i*>(indices))));
}
inline Int dot_half_pairs(Int a, Int b) { return _mm512_madd_epi16(a, b); }
inline Int dot_byte_pairs(Int a, Int b) { return _mm512_maddubs_epi16(a, b); }
#define WHIMBREL_VNNI_ENCODING ""

}  // namespace whimbrel::reg
