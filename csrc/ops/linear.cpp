// Dense layers.
#include "matmul/job.h"

namespace whimbrel {

Tensor linear(ThreadPool& pool, const Tensor& x, const Weight* weight, const Tensor& bias, Activation activation,
              const Tensor& norm_weight, const Tensor& norm_bias, float eps, const Tensor& residual) {
  const Norm norm{norm_weight, norm_bias, eps};
  norm.check(x.width);
  require(weight->data, "a weight is used before loading has finished");
  require(x.holds_floats(x.rows, weight->num_inputs), "a linear layer's input has the wrong width");
  const int64_t bias_width = weight->num_outputs * (weight->is_gated ? 2 : 1);
  require(!bias || bias.holds_floats(1, bias_width) || bias.holds_floats(x.rows, bias_width),
          "a linear layer's bias does not fit");
  if (residual && !residual.holds_floats(x.rows, weight->num_outputs)) {  // the product is to be broadcast
    return add(pool, residual, linear(pool, x, weight, bias, activation, norm_weight, norm_bias, eps, {}));
  }
  const Tensor out = Tensor::empty(x.rows, weight->num_outputs);
  const Product product{weight, 0, x.rows};
  run_products(pool, {{&product, 1}, x, nullptr, norm, bias, activation, residual, out});
  return out;
}

// The largest logits of a quantized head are computed again, from its unrounded rows: in place, unless they are
// Python's.
Tensor rescore(ThreadPool& pool, const Tensor& rounded, const Tensor& x, const Table* exact, int64_t count) {
  require(exact->data && rounded.holds_floats(x.rows, exact->rows) && x.holds_floats(x.rows, exact->width),
          "the logits do not fit the head");
  const Tensor logits = rounded.owned();
  const Tensor buffers = scratch(pool.size(), x.width);
  pool.for_each(x.rows, [&](int64_t row, int thread) {
    std::vector<Candidate> best;
    find_largest(logits[row], logits.width, count, best);
    const int64_t row_bytes = exact->num_bytes() / exact->rows;
    for (const Candidate& candidate : best) {
      for (int64_t i = 0; i < row_bytes; i += 64) prefetch(exact->data + candidate.id * row_bytes + i);
    }
    for (const Candidate& candidate : best) {
      exact->read(candidate.id, buffers[thread]);
      Vec sum = splat(0);
      for (int64_t i = 0; i < x.width; i += kLanes)
        sum = fma(load(x[row] + i, x.width - i), load(buffers[thread] + i, x.width - i), sum);
      logits[row][candidate.id] = lane_sum(sum);
    }
  });
  return logits;
}

}  // namespace whimbrel
