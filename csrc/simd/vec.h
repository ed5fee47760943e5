// Sixteen lanes on every instruction set, so that layouts and the order of sums are written once.
#pragma once
#include <algorithm>
#include <cstring>
#include <type_traits>
#include <utility>

// An instruction set is a width and a dot product. whimbrel/ops/cpu/instruction_sets.json names the two headers,
// and a third for an instruction that multiplies matrices.
#include WHIMBREL_WIDTH
//
#include WHIMBREL_DOT

#ifdef __GNUC__
#define INLINE inline __attribute__((always_inline))
#define INLINE_LAMBDA __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
#else
#define INLINE __forceinline
#define INLINE_LAMBDA
#define NOINLINE __declspec(noinline)
#endif
// Arrays of vectors stay in registers only if every loop over them is unrolled.
#if defined(__GNUC__) && !defined(WHIMBREL_IS_SCALAR)
#define UNROLLED _Pragma("GCC unroll 16") for
#else
#define UNROLLED for
#endif
#define ROLLED _Pragma("GCC unroll 1") for

namespace whimbrel {

constexpr int kLanes = 16, kParts = kLanes / reg::kLanes;
constexpr float kLog2E = 1.44269504088896f;

struct Vec {
  reg::Float part[kParts];
};
struct Words {
  reg::Int part[kParts];
};

#define EACH_PART(Type, expression)                              \
  Type out;                                                      \
  UNROLLED(int i = 0; i < kParts; ++i) out.part[i] = expression; \
  return out

INLINE Vec splat(float x) { EACH_PART(Vec, reg::splat(x)); }
INLINE Words splat_words(int32_t x) { EACH_PART(Words, reg::splat(x)); }
INLINE Vec load(const float* p) { EACH_PART(Vec, reg::load(p + i * reg::kLanes)); }
INLINE Vec load_f16(const void* p) { EACH_PART(Vec, reg::load_f16(static_cast<const uint16_t*>(p) + i * reg::kLanes)); }
INLINE Words load_words(const void* p) {
  EACH_PART(Words, reg::load_words(static_cast<const uint32_t*>(p) + i * reg::kLanes));
}
INLINE Words load_i8(const uint8_t* p) { EACH_PART(Words, reg::load_i8(p + i * reg::kLanes)); }
INLINE Words load_u16(const uint8_t* p) { EACH_PART(Words, reg::load_u16(p + 2 * i * reg::kLanes)); }
INLINE Words operator-(Words a, Words b) { EACH_PART(Words, reg::sub(a.part[i], b.part[i])); }
INLINE Words operator|(Words a, Words b) { EACH_PART(Words, reg::bit_or(a.part[i], b.part[i])); }
INLINE Words operator&(Words x, int32_t mask) { EACH_PART(Words, reg::bit_and(x.part[i], reg::splat(mask))); }
INLINE Words operator<<(Words x, int bits) { EACH_PART(Words, reg::shift_left(x.part[i], bits)); }
INLINE Words operator>>(Words x, int bits) { EACH_PART(Words, reg::shift_right(x.part[i], bits)); }
INLINE Words shift_right_signed(Words x, int bits) { EACH_PART(Words, reg::shift_right_signed(x.part[i], bits)); }
INLINE Words look_up_bytes(Words x, const void* table) { EACH_PART(Words, reg::look_up_bytes(x.part[i], table)); }
INLINE Vec operator+(Vec a, Vec b) { EACH_PART(Vec, reg::add(a.part[i], b.part[i])); }
INLINE Vec operator-(Vec a, Vec b) { EACH_PART(Vec, reg::sub(a.part[i], b.part[i])); }
INLINE Vec operator*(Vec a, Vec b) { EACH_PART(Vec, reg::mul(a.part[i], b.part[i])); }
INLINE Vec operator/(Vec a, Vec b) { EACH_PART(Vec, reg::div(a.part[i], b.part[i])); }
INLINE Vec fma(Vec a, Vec b, Vec c) { EACH_PART(Vec, reg::fma(a.part[i], b.part[i], c.part[i])); }
INLINE Vec max(Vec a, Vec b) { EACH_PART(Vec, reg::max(a.part[i], b.part[i])); }
INLINE Vec at_least(Vec x, Vec floor) { EACH_PART(Vec, reg::at_least(x.part[i], floor.part[i])); }
INLINE Vec min(Vec a, Vec b) { EACH_PART(Vec, reg::min(a.part[i], b.part[i])); }
INLINE Vec sqrt(Vec a) { EACH_PART(Vec, reg::sqrt(a.part[i])); }
INLINE Vec abs(Vec a) { EACH_PART(Vec, reg::abs(a.part[i])); }
INLINE Vec if_less(Vec a, Vec b, Vec yes, Vec no) {
  EACH_PART(Vec, reg::if_less(a.part[i], b.part[i], yes.part[i], no.part[i]));
}
INLINE Vec power_of_two(Vec exponent_bits) {
  EACH_PART(Vec, reg::as_float(reg::shift_left(reg::as_int(exponent_bits.part[i]), 23)));
}
INLINE Vec as_floats(Words x) { EACH_PART(Vec, reg::as_float(x.part[i])); }
INLINE Words as_words(Vec x) { EACH_PART(Words, reg::as_int(x.part[i])); }
INLINE Words to_words(Vec x) { EACH_PART(Words, reg::to_int(x.part[i])); }
INLINE Vec to_float(Words x) { EACH_PART(Vec, reg::to_float(x.part[i])); }
template <int kDistance> INLINE Vec swap_lanes(Vec x) {
  if constexpr (kDistance >= reg::kLanes) {
    EACH_PART(Vec, x.part[i ^ (kDistance / reg::kLanes)]);
  } else {
    EACH_PART(Vec, reg::swap_lanes<kDistance>(x.part[i]));
  }
}

INLINE void store(float* p, Vec x) {
  UNROLLED(int i = 0; i < kParts; ++i) reg::store(p + i * reg::kLanes, x.part[i]);
}
INLINE void store(uint8_t* p, Words x) { store(reinterpret_cast<float*>(p), as_floats(x)); }
INLINE void store_rounded(int8_t* p, Vec x) {
  UNROLLED(int i = 0; i < kParts; ++i) reg::store_i8(p + i * reg::kLanes, reg::to_int(x.part[i]));
}
INLINE void store_halves(uint8_t* p, Vec x) {
  UNROLLED(int i = 0; i < kParts; ++i) reg::store_i16(p + 2 * i * reg::kLanes, reg::to_int(x.part[i]));
}
INLINE uint32_t greater(Vec a, Vec b) {
  uint32_t bits = 0;
  UNROLLED(int i = 0; i < kParts; ++i) bits |= reg::greater(a.part[i], b.part[i]) << (i * reg::kLanes);
  return bits;
}

// The last vector of a row goes through the same arithmetic as the others, by way of a copy.
INLINE Vec load(const float* p, int64_t count, float filler = 0) {
  if (count >= kLanes) [[likely]]
    return load(p);
  float lanes[kLanes];
  for (int i = 0; i < kLanes; ++i) lanes[i] = i < count ? p[i] : filler;
  return load(lanes);
}
INLINE void store(float* p, Vec x, int64_t count) {
  if (count >= kLanes) [[likely]]
    return store(p, x);
  float lanes[kLanes];
  store(lanes, x);
  for (int i = 0; i < count; ++i) p[i] = lanes[i];
}

INLINE float first_lane(Vec x) {
  float lanes[reg::kLanes];
  reg::store(lanes, x.part[0]);
  return lanes[0];
}
INLINE float lane_sum(Vec x) {
  x = x + swap_lanes<8>(x), x = x + swap_lanes<4>(x), x = x + swap_lanes<2>(x);
  return first_lane(x + swap_lanes<1>(x));
}
INLINE float lane_max(Vec x) {
  x = max(x, swap_lanes<8>(x)), x = max(x, swap_lanes<4>(x)), x = max(x, swap_lanes<2>(x));
  return first_lane(max(x, swap_lanes<1>(x)));
}

// 2^x for x <= 127, within 3e-7. It is exactly 1 at 0, and exactly 0 from -127 down.
template <bool kKeepsNan = false> INLINE Vec exp2(Vec x) {
  const Vec rounder = splat(0x1.8p23f + 127);  // adding it leaves the biased exponent in the low bits
  x = kKeepsNan ? at_least(x, splat(-127)) : max(x, splat(-127));
  const Vec exponent_bits = x + rounder, fraction = x - (exponent_bits - rounder);
  Vec series = splat(1.3264726e-3f);
  for (float term : {9.6715126e-3f, 5.5507337e-2f, 2.4022242e-1f, 6.9314698e-1f, 1.f})
    series = fma(series, fraction, splat(term));
  return series * power_of_two(exponent_bits);
}

INLINE void prefetch([[maybe_unused]] const void* p) {
#ifdef __GNUC__
  __builtin_prefetch(p, 0, 2);
#endif
}

INLINE void prefetch(const float* p, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) prefetch(p + i);
}

// Calls f with `value`, from 1 to kMax, as a compile-time constant.
template <int kMax, class F> INLINE void with_constant(int64_t value, F&& f) {
  if constexpr (kMax > 1) {
    if (value < kMax) return with_constant<kMax - 1>(value, f);
  }
  f(std::integral_constant<int, kMax>{});
}

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

}  // namespace whimbrel
