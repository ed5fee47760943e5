// AVX-512 and VNNI on a CPU with AVX2: SIMDe's, and those that SIMDe 0.7 lacks, from their 256-bit halves.
#pragma once
#include <immintrin.h>

#include <cmath>
#include <cstring>

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#define __m512 simde__m512
#define __m512i simde__m512i

namespace emulated {

template <class Half, class Whole> Half half(const Whole& x, int index) {
  Half result;
  std::memcpy(&result, reinterpret_cast<const char*>(&x) + index * sizeof result, sizeof result);
  return result;
}

template <class Whole, class Half, class Source, class F> Whole by_halves(const Source& x, F f) {
  const decltype(f(Half{})) halves[2] = {f(half<Half>(x, 0)), f(half<Half>(x, 1))};
  static_assert(sizeof halves == sizeof(Whole));
  return half<Whole>(halves, 0);
}

template <class Whole, class Item> Whole truncated(__m512i x) {
  Item items[16];
  for (int i = 0; i < 16; ++i) items[i] = Item(half<int32_t>(x, i));
  return half<Whole>(items, 0);
}

inline __m512 shuffle_quarters(__m512 a, __m512 b, int order) {
  __m128 quarters[4];
  for (int i = 0; i < 4; ++i) quarters[i] = half<__m128>(i < 2 ? a : b, order >> 2 * i & 3);
  return half<__m512>(quarters, 0);
}

// To the nearest even. Denormals become zero, and a NaN stays one.
inline __m256i to_bfloat16(__m512 x) {
  uint16_t items[16];
  for (int i = 0; i < 16; ++i) {
    const uint32_t bits = half<uint32_t>(x, i);
    items[i] = std::isnan(half<float>(x, i)) ? bits >> 16 | 0x40
               : bits & 0x7F800000           ? (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
                                             : bits >> 16 & 0x8000;
  }
  return half<__m256i>(items, 0);
}

// The instructions that the core names in assembly, with the operands in Intel's order.
inline __m512i vpaddw(__m512i a, __m512i b) { return simde_mm512_add_epi16(a, b); }
inline __m256i vpaddw(__m256i a, __m256i b) { return _mm256_add_epi16(a, b); }
inline __m256 vfmadd231ps(__m256 sum, __m256 a, __m256 b) { return _mm256_fmadd_ps(a, b, sum); }
inline __m512i vpdpbusd(__m512i sum, __m512i a, __m512i b) { return simde_mm512_dpbusd_epi32(sum, a, b); }
inline __m256i vpdpbusd(__m256i sum, __m256i a, __m256i b) { return simde_mm256_dpbusd_epi32(sum, a, b); }
inline __m512i vpdpwssd(__m512i sum, __m512i a, __m512i b) { return simde_mm512_dpwssd_epi32(sum, a, b); }
inline __m256i vpdpwssd(__m256i sum, __m256i a, __m256i b) { return simde_mm256_dpwssd_epi32(sum, a, b); }
inline __m512 vdpbf16ps(__m512 sum, __m512i a, __m512i b) {
  const auto odd = [](__m512i x) { return _mm512_castsi512_ps(_mm512_and_si512(x, _mm512_set1_epi32(-65536))); };
  const auto even = [](__m512i x) { return _mm512_castsi512_ps(_mm512_slli_epi32(x, 16)); };
  return _mm512_fmadd_ps(even(a), even(b), _mm512_fmadd_ps(odd(a), odd(b), sum));
}

}  // namespace emulated

#define BY_HALVES(Whole, Half, x, call) emulated::by_halves<Whole, Half>(x, [&](auto h) { return call; })
#undef _mm512_madd_epi16
#undef _mm512_permute_ps
#undef _mm512_shuffle_f32x4
#undef _mm512_srai_epi32
#define _mm512_cvtepi32_epi16(x) emulated::truncated<__m256i, int16_t>(x)
#define _mm512_cvtepi32_epi8(x) emulated::truncated<__m128i, int8_t>(x)
#define _mm512_cvtepi32_ps(x) BY_HALVES(__m512, __m256i, x, _mm256_cvtepi32_ps(h))
#define _mm512_cvtepi8_epi32(x) BY_HALVES(__m512i, int64_t, x, _mm256_cvtepi8_epi32(_mm_cvtsi64_si128(h)))
#define _mm512_cvtepu16_epi32(x) BY_HALVES(__m512i, __m128i, x, _mm256_cvtepu16_epi32(h))
#define _mm512_cvtneps_pbh(x) emulated::to_bfloat16(x)
#define _mm512_cvtph_ps(x) BY_HALVES(__m512, __m128i, x, _mm256_cvtph_ps(h))
#define _mm512_cvtps_epi32(x) BY_HALVES(__m512i, __m256, x, _mm256_cvtps_epi32(h))
#define _mm512_madd_epi16 simde_mm512_madd_epi16  // SIMDe's alias takes four arguments
#define _mm512_permute_ps(x, order) BY_HALVES(__m512, __m256, x, _mm256_permute_ps(h, order))
#define _mm512_shuffle_f32x4 emulated::shuffle_quarters
#define _mm512_srai_epi32(x, bits) BY_HALVES(__m512i, __m256i, x, _mm256_srai_epi32(h, bits))
