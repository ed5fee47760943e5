// Several matrix products as one job, so that the threads stay busy across many small experts.
#pragma once
#include "matmul/tile.h"
#include "ops/row_math.h"

namespace whimbrel {

// Rows [first, first + count) of the job go through this weight.
struct Product {
  const Weight* weight;
  int64_t first, count;
};

struct ProductJob {
  std::span<const Product> products;  // of one shape and format, covering the rows of `out` in order
  const Tensor& x;
  const int32_t* sources;  // the row of x that each row of the job reads; null if they are the same
  const Norm& norm;
  const Tensor& bias;
  Activation activation;
  const Tensor& residual;
  const Tensor& out;
};

void prepare_products();  // once a process
void run_products(ThreadPool& pool, const ProductJob& job);
void run_grouped_products(ThreadPool& pool, const ProductJob& job);
bool run_superblock_products(ThreadPool& pool, const ProductJob& job);  // false if the weights are of another type

// A grouped weight's inputs as its columns meet them, with padding: in `buffer`, unless they are so already.
const float* in_column_order(const Weight& weight, const float* x, float* buffer);

// The inputs of this many rows stay in the cache while the weights pass by. Passes of 6 rows or of 4 fill a unit.
constexpr int64_t kRowUnit = 12, kBlockRows = 11 * kRowUnit;

// Each thread should find at least this many tasks, or some would idle for much of the job.
constexpr int64_t kTasksPerThread = 2;

// The products, cut into blocks of at most kBlockRows, and of fewer for many threads. A task is one block and one tile.
std::vector<Product> row_blocks(const ProductJob& job, int num_threads);

// Some of a tile's strips.
struct Strips {
  int first = 0, end = kTileStrips;
};

// Calls prepare(row, weight, x, buffer) with each row's input after its norm. x may be the thread's buffer.
template <class Prepare>
void for_each_input(ThreadPool& pool, const ProductJob& job, const Tensor& buffers, const Prepare& prepare) {
  pool.for_each_row(job.out.rows, job.products[0].weight->padded_inputs(), [&](int64_t row, int thread) {
    const auto is_before = [&](const Product& product) { return product.first + product.count <= row; };
    const Weight& weight = *std::partition_point(job.products.begin(), job.products.end(), is_before)->weight;
    const float* x = job.x[job.sources ? job.sources[row] : row];
    if (!job.sources && row + 1 < job.out.rows) prefetch(job.x[row + 1], weight.num_inputs);
    if (job.norm) job.norm.apply(x, buffers[thread], weight.num_inputs), x = buffers[thread];
    prepare(row, weight, x, buffers[thread]);
  });
}

// The lines that `finish_tile` touches are far apart, so the hardware would not fetch them.
INLINE void prefetch_tile(const ProductJob& job, const Weight& weight, int64_t row, int64_t num_rows, int64_t tile) {
  const int64_t width = weight.outputs_per_tile();
  for (int64_t r = row; r < row + num_rows; ++r) {
    prefetch(job.out[r] + tile * width, width);
    if (job.residual) prefetch(job.residual[r] + tile * width, width);
  }
}

// Adds the bias to one tile's sums, applies the activation and the gate, adds the residual, and writes the result.
using TileRow = float[kTileLanes];
void finish_tile(const ProductJob& job, const Weight& weight, const TileRow* sums, int64_t row, int64_t num_rows,
                 int64_t tile, Strips strips = {});
void finish_block(const ProductJob& job, const Product& block, const TileRow* sums, int64_t tile);

}  // namespace whimbrel
