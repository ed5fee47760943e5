// Arithmetic that an op does alone and a product does in passing, with the same bits.
#pragma once
#include <cmath>

#include "ops/ops.h"
#include "simd/vec.h"

namespace whimbrel {

INLINE Vec one_plus_exp(Vec x, float factor) { return splat(1) + exp2(min(x * splat(factor * kLog2E), splat(126))); }

template <Activation kActivation> INLINE Vec activated(Vec x) {
  using enum Activation;
  if constexpr (kActivation == silu) return x / one_plus_exp(x, -1);
  if constexpr (kActivation == quick_gelu) return x / one_plus_exp(x, -1.702f);
  if constexpr (kActivation == gelu_tanh)
    return x / one_plus_exp(x * fma(x * x, splat(0.044715f), splat(1)), -1.5957691216f);
  if constexpr (kActivation == sigmoid) return splat(1) / one_plus_exp(x, -1);
  if constexpr (kActivation == tanh) return splat(1) - splat(2) / one_plus_exp(x, 2);
  if constexpr (kActivation == relu) return max(x, splat(0));
  if constexpr (kActivation == relu2) return max(x, splat(0)) * x;
  if constexpr (kActivation == gelu) {
    // Half of erfc(|x| / sqrt 2), by Abramowitz and Stegun's 7.1.26.
    const Vec t = splat(1) / fma(abs(x), splat(0.3275911f * 0.70710678f), splat(1));
    Vec series = splat(1.061405429f);
    for (float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) series = fma(series, t, splat(term));
    const Vec tail = splat(0.5f) * t * series * exp2(x * x * splat(-0.5f * kLog2E));
    return x * if_less(x, splat(0), tail, splat(1) - tail);
  }
  return x;
}

// Calls f with the activation as a compile-time constant.
template <class F> INLINE void with_activation(Activation activation, F&& f) {
  with_constant<int(Activation::tanh) + 1>(int(activation) + 1, [&](auto number) INLINE_LAMBDA {
    f(std::integral_constant<Activation, Activation(number - 1)>{});
  });
}

// A layer norm if it has a bias, else an RMS norm. Each run of the weight's width is normalized alone.
struct Norm {
  const Tensor &weight, &bias;
  float eps;

  explicit operator bool() const { return bool(weight); }
  void check(int64_t width) const {
    require(!weight || (weight.holds_floats(1, weight.width) && width % weight.width == 0),
            "a norm's weight does not fit its input");
    require(!bias || bias.holds_floats(1, weight.width), "a norm's bias does not fit its weight");
  }
  void apply(const float* x, float* out, int64_t width) const {
    const int64_t size = weight.width;
    const float *gains = weight[0], *shifts = bias ? bias[0] : nullptr;
    for (const float* end = x + width; x < end; x += size, out += size) {
      float mean = 0;
      if (shifts) {
        Vec sum = splat(0);
        for (int64_t i = 0; i < size; i += kLanes) sum = sum + load(x + i, size - i);
        mean = lane_sum(sum) / float(size);
      }
      Vec squares = splat(0);
      for (int64_t i = 0; i < size; i += kLanes) {
        const Vec centred = load(x + i, size - i, mean) - splat(mean);
        squares = fma(centred, centred, squares);
      }
      const Vec scale = splat(1 / std::sqrt(lane_sum(squares) / float(size) + eps));
      for (int64_t i = 0; i < size; i += kLanes) {
        const Vec y = (load(x + i, size - i) - splat(mean)) * scale * load(gains + i, size - i);
        store(out + i, shifts ? y + load(shifts + i, size - i) : y, size - i);
      }
    }
  }
};

}  // namespace whimbrel
