// Several matrix products as one job, so that the threads stay busy across many small experts.
#pragma once
#include "ops/row_math.h"

namespace whimbrel {

// Rows [first, first + count) of the job go through this weight.
struct Product {
  const Weight* weight;
  int64_t first, count;
};

struct ProductJob {
  std::span<const Product> products;  // of one shape and precision, covering the rows of `out` in order
  const Tensor& x;
  const int32_t* sources;  // the row of x that each row of the job reads; null if they are the same
  const Norm& norm;
  const Tensor& bias;
  Activation activation;
  const Tensor& residual;
  const Tensor& out;
};

void run_products(ThreadPool& pool, const ProductJob& job);

}  // namespace whimbrel
