// Sums, products, activations, norms and RoPE.
#include "ops/row_math.h"

namespace whimbrel {
namespace {

template <class F> Tensor map(ThreadPool& pool, const Tensor& x, F f) {
  require(x.holds_floats(), "arithmetic takes floats");
  const Tensor out = Tensor::empty(x.rows, x.width);
  pool.for_each_row(x.rows, x.width, [&](int64_t row, int) {
    for (int64_t i = 0, width = x.width; i < width; i += kLanes)
      store(out[row] + i, f(load(x[row] + i, width - i), row, i), width - i);
  });
  return out;
}

template <class F> Tensor combine(ThreadPool& pool, const Tensor& a, const Tensor& b, F f) {
  require(b.holds_floats() && (b.rows == a.rows || b.rows == 1) && (b.width == a.width || b.width == 1),
          "the operands' shapes do not fit");
  return map(pool, a, [&](Vec x, int64_t row, int64_t i) INLINE_LAMBDA {
    const float* other = b[b.rows == 1 ? 0 : row];
    return f(x, b.width == 1 ? splat(*other) : load(other + i, b.width - i));
  });
}

void rotate_head(const float* x, const float* cos, const float* sin, float* out, int64_t rotary_dim, int64_t distance) {
  for (int64_t run = 0; run < rotary_dim; run += 2 * distance) {
    int64_t i = run;
    for (; i + kLanes <= run + distance; i += kLanes) {
      const Vec a = load(x + i), b = load(x + i + distance);
      store(out + i, a * load(cos + i) - b * load(sin + i));
      store(out + i + distance, b * load(cos + i + distance) + a * load(sin + i + distance));
    }
    for (; i < run + distance; ++i) {
      const float a = x[i], b = x[i + distance];
      out[i] = a * cos[i] - b * sin[i];
      out[i + distance] = b * cos[i + distance] + a * sin[i + distance];
    }
  }
}

}  // namespace

Tensor add(ThreadPool& pool, const Tensor& a, const Tensor& b) {
  return combine(pool, a, b, [](Vec x, Vec y) INLINE_LAMBDA { return x + y; });
}

Tensor multiply(ThreadPool& pool, const Tensor& a, const Tensor& b) {
  return combine(pool, a, b, [](Vec x, Vec y) INLINE_LAMBDA { return x * y; });
}

Tensor activate(ThreadPool& pool, const Tensor& x, Activation activation) {
  Tensor out;
  with_activation(activation, [&](auto constant) {
    out = map(pool, x,
              [](Vec value, int64_t, int64_t) INLINE_LAMBDA { return activated<decltype(constant)::value>(value); });
  });
  return out;
}

Tensor clamp(ThreadPool& pool, const Tensor& x, float lowest, float highest) {
  return map(pool, x,
             [&](Vec value, int64_t, int64_t) INLINE_LAMBDA { return min(splat(highest), max(splat(lowest), value)); });
}

Tensor norm(ThreadPool& pool, const Tensor& x, const Tensor& weight, const Tensor& bias, float eps) {
  const Norm norm{weight, bias, eps};
  require(x.holds_floats() && norm, "a norm takes floats and a weight");
  norm.check(x.width);
  const Tensor out = Tensor::empty(x.rows, x.width);
  pool.for_each_row(x.rows, x.width, [&](int64_t row, int) { norm.apply(x[row], out[row], x.width); });
  return out;
}

Tensor rotation(ThreadPool& pool, const Tensor& positions, const Tensor& frequencies, float scale) {
  require(positions.is_integer && frequencies.holds_floats(positions.width, frequencies.width),
          "positions and frequencies differ in axes");
  const int64_t head_dim = frequencies.width;
  const Tensor out = Tensor::empty(positions.rows, 2 * head_dim);
  pool.for_each_row(out.rows, 16 * head_dim, [&](int64_t row, int) {
    for (int64_t i = 0; i < head_dim; ++i) {
      float angle = 0;
      for (int64_t axis = 0; axis < positions.width; ++axis)
        angle += float(positions.integers(row)[axis]) * frequencies[axis][i];
      out[row][i] = scale * std::cos(angle), out[row][head_dim + i] = scale * std::sin(angle);
    }
  });
  return out;
}

Tensor rotate(ThreadPool& pool, const Tensor& x, const Tensor& rotation, int64_t pair_distance, int64_t head_dim,
              const Tensor& norm_weight, const Tensor& norm_bias, float eps) {
  const Norm norm{norm_weight, norm_bias, eps};
  const int64_t rotary_dim = rotation.width / 2;
  if (head_dim == 0) head_dim = rotary_dim;
  norm.check(x.width);
  require(x.holds_floats() && 0 < rotary_dim && rotary_dim <= head_dim &&
              rotation.holds_floats(x.rows, 2 * rotary_dim) && x.width % head_dim == 0,
          "the rotation does not fit its input");
  require(0 < pair_distance && pair_distance <= rotary_dim && rotary_dim % (2 * pair_distance) == 0,
          "the pairs do not fill a head");
  const Tensor out = Tensor::empty(x.rows, x.width);
  pool.for_each_row(x.rows, x.width, [&](int64_t row, int) {
    const float* source = x[row];
    if (row + 1 < x.rows) prefetch(x[row + 1], x.width), prefetch(out[row + 1], x.width);
    if (norm)
      norm.apply(source, out[row], x.width), source = out[row];
    else if (rotary_dim < head_dim)
      std::copy_n(source, x.width, out[row]);
    for (int64_t head = 0; head < x.width; head += head_dim) {
      rotate_head(source + head, rotation[row], rotation[row] + rotary_dim, out[row] + head, rotary_dim, pair_distance);
    }
  });
  return out;
}

}  // namespace whimbrel
