// Plain C++, one lane a register. It also says what each operation means.
#pragma once
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>

#define WHIMBREL_IS_SCALAR

namespace whimbrel::reg {

using Float = float;
using Int = uint32_t;
constexpr int kLanes = 1;
constexpr int kAccumulators = 32;
constexpr int kSpareRows = 2;   // arithmetic is the limit even for one row
constexpr int kBytesAhead = 0;  // how far the reads of one pass run ahead; 0 is a whole tile

inline Float splat(float x) { return x; }
inline Int splat(int32_t x) { return Int(x); }
inline Float load(const float* p) { return *p; }
inline Int load_words(const void* p) {
  Int word;
  std::memcpy(&word, p, 4);
  return word;
}
inline Float load_f16(const void* p) {
  uint16_t half;
  std::memcpy(&half, p, 2);
  const Int sign = Int(half & 0x8000) << 16, rest = Int(half & 0x7FFF) << 13;
  if (rest >= 0x0F800000) return std::bit_cast<float>(sign | rest | 0x7F800000);  // infinity or NaN
  return std::bit_cast<float>(sign | rest) * 0x1p112f;
}
inline Int load_i8(const void* p) { return Int(*static_cast<const int8_t*>(p)); }
inline Int load_u16(const void* p) {
  uint16_t half;
  std::memcpy(&half, p, 2);
  return half;
}
inline void store(float* p, Float x) { *p = x; }
inline void store_i8(int8_t* p, Int x) { *p = int8_t(x); }
inline void store_i16(void* p, Int x) {
  const uint16_t half = uint16_t(x);
  std::memcpy(p, &half, 2);
}
inline Float add(Float a, Float b) { return a + b; }
inline Float sub(Float a, Float b) { return a - b; }
inline Float mul(Float a, Float b) { return a * b; }
inline Float div(Float a, Float b) { return a / b; }
inline Float fma(Float a, Float b, Float c) { return a * b + c; }
inline Float dot_floats(Float sum, Float weights, Float inputs) { return fma(weights, inputs, sum); }
inline Int held(Int sum) { return sum; }                      // keeps the compiler from regrouping a running sum
inline Float max(Float a, Float b) { return a > b ? a : b; }  // b, if a is NaN
inline Float at_least(Float x, Float floor) { return floor > x ? floor : x; }  // keeps a NaN
inline Float min(Float a, Float b) { return a < b ? a : b; }
inline Float sqrt(Float a) { return std::sqrt(a); }
inline Float abs(Float a) { return std::fabs(a); }
inline uint32_t greater(Float a, Float b) { return a > b; }  // one bit a lane
inline Float if_less(Float a, Float b, Float yes, Float no) { return a < b ? yes : no; }
inline Int to_int(Float x) { return std::bit_cast<Int>(x + 0x1.8p23f) - 0x4B400000; }  // nearest, for |x| < 2^22
inline Float to_float(Int x) { return float(int32_t(x)); }
inline Float as_float(Int x) { return std::bit_cast<float>(x); }
inline Int as_int(Float x) { return std::bit_cast<Int>(x); }
inline Int bit_and(Int a, Int b) { return a & b; }
inline Int bit_or(Int a, Int b) { return a | b; }
inline Int add(Int a, Int b) { return a + b; }
inline Int sub(Int a, Int b) { return a - b; }
inline Int add_halves(Int a, Int b) { return ((a + b) & 0xFFFF) | ((a >> 16) + (b >> 16)) << 16; }
inline Int shift_left(Int x, int bits) { return x << bits; }
inline Int shift_right(Int x, int bits) { return x >> bits; }
inline Int shift_right_signed(Int x, int bits) { return Int(int32_t(x) >> bits); }
inline Int look_up_bytes(Int indices, const void* table) {  // each byte is below 16
  Int found = 0;
  for (int bit = 0; bit < 32; bit += 8) found |= Int(static_cast<const uint8_t*>(table)[indices >> bit & 15]) << bit;
  return found;
}
inline Int signed_halves(Int x, int odd) {  // a word's even or odd bytes, in 16 bits each
  return Int(uint16_t(int8_t(x >> 8 * odd))) | Int(uint16_t(int8_t(x >> (16 + 8 * odd)))) << 16;
}
template <int kDistance> Float swap_lanes(Float x);  // lane i with lane i ^ kDistance

}  // namespace whimbrel::reg
