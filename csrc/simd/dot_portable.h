// The integer dot product in plain C++. It also says what each dot product must provide.
#pragma once

namespace whimbrel::reg {

// A lane holds four weights of a byte each, and meets one word of inputs. The products see each
// weight plus its "zero", which the sums start by taking off.
constexpr int kByteZero = 128, kNibbleZero = 64;
inline Int byte_weights(Int raw) { return raw; }
inline Int dot_bytes(Int sum, Int weights, Int inputs) {
  for (int bit = 0; bit < 32; bit += 8) sum += Int(int16_t(uint8_t(weights >> bit) * int8_t(inputs >> bit)));
  return sum;
}

constexpr bool kHasFastHalves = false;  // whether attention is faster on 16-bit integers than on bfloat16
inline Int dot_halves(Int sum, Int weights, Int inputs) {  // both are signed
  return sum + Int(int16_t(weights) * int16_t(inputs)) + Int(int16_t(weights >> 16) * int16_t(inputs >> 16));
}

// With narrow sums a lane has two of 16 bits, which wrap around, and `widen_sums` adds them. A pair of products
// then saturates at 16 bits.
constexpr bool kHasNarrowSums = false;
inline Int dot_small(Int sums, Int weights, Int inputs) { return dot_bytes(sums, weights, inputs); }
inline Int widen_sums(Int sums) { return sums; }
using NarrowSums = void;

using Bf16Dot = void;  // or a type that multiplies pairs of bfloat16

}  // namespace whimbrel::reg
