// x86 with VNNI at either width, and with AVX-512 BF16 where the build enables it.
#pragma once

namespace whimbrel::reg {

constexpr int kByteZero = 128, kNibbleZero = 64;
inline Int byte_weights(Int raw) { return raw; }
inline Int dot_bytes(Int sum, Int weights, Int inputs) {
  // Through the intrinsic, GCC 12 copies every accumulator in and out, which halves the speed.
  asm(WHIMBREL_VNNI_ENCODING "vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(inputs));
  return sum;
}

inline Int dot_halves(Int sum, Int weights, Int inputs) {
  asm(WHIMBREL_VNNI_ENCODING "vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(inputs));
  return sum;
}

constexpr bool kHasNarrowSums = false;
inline Int dot_small(Int sums, Int weights, Int inputs) { return dot_bytes(sums, weights, inputs); }
inline Int widen_sums(Int sums) { return sums; }
using NarrowSums = void;

#ifdef __AVX512BF16__
struct Bf16Dot {
  static Float dot(Float sum, Int weights, Int inputs) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(inputs));
    return sum;
  }
  static void store(void* p, Float x) { _mm256_storeu_si256(static_cast<__m256i*>(p), (__m256i)_mm512_cvtneps_pbh(x)); }
};
#else
using Bf16Dot = void;
#endif
constexpr bool kHasFastHalves = std::is_void_v<Bf16Dot>;

}  // namespace whimbrel::reg
