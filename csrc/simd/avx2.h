// The 256-bit width: AVX2 with FMA and F16C.
#pragma once
#include <immintrin.h>

#include <cstdint>

namespace whimbrel::reg {

using Float = __m256;
using Int = __m256i;
constexpr int kLanes = 8;
constexpr int kAccumulators = 12;  // of 16 registers; the others hold the operands
constexpr int kSpareRows = 6;      // one tile: a second would widen every weight again
// How far the reads of one pass run ahead, over all strips. On Zen 2, decode is 1.3 to 1.4 times as fast as with 0.
constexpr int kBytesAhead = 2048;

inline Float splat(float x) { return _mm256_set1_ps(x); }
inline Int splat(int32_t x) { return _mm256_set1_epi32(x); }
inline Float load(const float* p) { return _mm256_loadu_ps(p); }
inline Int load_words(const void* p) { return _mm256_loadu_si256(static_cast<const Int*>(p)); }
inline Float load_f16(const void* p) { return _mm256_cvtph_ps(_mm_loadu_si128(static_cast<const __m128i*>(p))); }
inline Int load_i8(const void* p) { return _mm256_cvtepi8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(p))); }
inline Int load_u16(const void* p) { return _mm256_cvtepu16_epi32(_mm_loadu_si128(static_cast<const __m128i*>(p))); }
inline void store(float* p, Float x) { _mm256_storeu_ps(p, x); }
inline void store_i8(int8_t* p, Int x) {
  const __m128i halves = _mm_packs_epi32(_mm256_castsi256_si128(x), _mm256_extracti128_si256(x, 1));
  _mm_storel_epi64(reinterpret_cast<__m128i*>(p), _mm_packs_epi16(halves, halves));
}
inline void store_i16(void* p, Int x) {
  _mm_storeu_si128(static_cast<__m128i*>(p),
                   _mm_packs_epi32(_mm256_castsi256_si128(x), _mm256_extracti128_si256(x, 1)));
}
inline Float add(Float a, Float b) { return _mm256_add_ps(a, b); }
inline Float sub(Float a, Float b) { return _mm256_sub_ps(a, b); }
inline Float mul(Float a, Float b) { return _mm256_mul_ps(a, b); }
inline Float div(Float a, Float b) { return _mm256_div_ps(a, b); }
inline Float fma(Float a, Float b, Float c) { return _mm256_fmadd_ps(a, b, c); }
inline Float max(Float a, Float b) { return _mm256_max_ps(a, b); }
inline Float at_least(Float x, Float floor) { return _mm256_max_ps(floor, x); }
inline Float min(Float a, Float b) { return _mm256_min_ps(a, b); }
inline Float sqrt(Float a) { return _mm256_sqrt_ps(a); }
inline Float abs(Float a) { return _mm256_andnot_ps(splat(-0.f), a); }
inline uint32_t greater(Float a, Float b) { return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_GT_OQ)); }
inline Float if_less(Float a, Float b, Float yes, Float no) {
  return _mm256_blendv_ps(no, yes, _mm256_cmp_ps(a, b, _CMP_LT_OQ));
}
inline Int to_int(Float x) { return _mm256_cvtps_epi32(x); }
inline Float to_float(Int x) { return _mm256_cvtepi32_ps(x); }
inline Float as_float(Int x) { return _mm256_castsi256_ps(x); }
inline Int as_int(Float x) { return _mm256_castps_si256(x); }
inline Int bit_and(Int a, Int b) { return _mm256_and_si256(a, b); }
inline Int bit_or(Int a, Int b) { return _mm256_or_si256(a, b); }
inline Int add(Int a, Int b) { return _mm256_add_epi32(a, b); }
inline Int sub(Int a, Int b) { return _mm256_sub_epi32(a, b); }
inline Int add_halves(Int a, Int b) { return _mm256_add_epi16(a, b); }
inline Int shift_left(Int x, int bits) { return _mm256_slli_epi32(x, bits); }
inline Int shift_right(Int x, int bits) { return _mm256_srli_epi32(x, bits); }
inline Int shift_right_signed(Int x, int bits) { return _mm256_srai_epi32(x, bits); }
inline Int look_up_bytes(Int indices, const void* table) {
  return _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(static_cast<const __m128i*>(table))), indices);
}
inline Int signed_halves(Int x, int odd) { return _mm256_srai_epi16(odd ? x : _mm256_slli_epi16(x, 8), 8); }
template <int kDistance> Float swap_lanes(Float x) {
  if constexpr (kDistance <= 2)
    return _mm256_permute_ps(x, kDistance == 1 ? 0xB1 : 0x4E);
  else
    return _mm256_permute2f128_ps(x, x, 1);
}

// Through the intrinsics, GCC 12 moves and regroups running sums until it is out of registers: up to a third slower.
inline Float dot_floats(Float sum, Float weights, Float inputs) {
  asm("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(weights), "x"(inputs));
  return sum;
}
inline Int held(Int sum) {
  asm("" : "+x"(sum));
  return sum;
}

// For dot_pairs.h and dot_vnni.h.
inline Int add_to_halves(Int sums, Int x) {
  asm("vpaddw %1, %0, %0" : "+x"(sums) : "x"(x));
  return sums;
}
inline Int shuffle_bytes(Int x, const void* indices) {
  return _mm256_shuffle_epi8(x, _mm256_broadcastsi128_si256(_mm_loadu_si128(static_cast<const __m128i*>(indices))));
}
inline Int dot_half_pairs(Int a, Int b) { return _mm256_madd_epi16(a, b); }
inline Int dot_byte_pairs(Int a, Int b) { return _mm256_maddubs_epi16(a, b); }
#define WHIMBREL_VNNI_ENCODING "%{vex%} "

}  // namespace whimbrel::reg
