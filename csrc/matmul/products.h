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
  const Matrix& x;
  const int32_t* sources;  // the row of x that each row of the job reads; null if they are the same
  const Norm& norm;
  const Matrix& bias;
  Activation activation;
  const Matrix& residual;
  const Matrix& out;
};

void run_products(Team& team, const ProductJob& job);

}  // namespace whimbrel
