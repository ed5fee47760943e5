#include "matmul/job.h"

namespace whimbrel {

std::vector<Product> row_blocks(const ProductJob& job, int num_threads) {
  const int64_t num_wanted = ceil_div(kTasksPerThread * num_threads, job.products[0].weight->num_tiles());
  const int64_t max_rows = std::clamp(job.out.rows / num_wanted / kRowUnit * kRowUnit, kRowUnit, kBlockRows);
  const bool is_enough = std::ssize(job.products) >= num_wanted;
  std::vector<Product> blocks;
  for (const Product& product : job.products) {
    const int64_t num_blocks = ceil_div(product.count, is_enough ? kBlockRows : max_rows);
    const int64_t block_rows = round_up(ceil_div(product.count, num_blocks), kRowUnit);
    for (int64_t done = 0; done < product.count; done += block_rows) {
      blocks.push_back({product.weight, product.first + done, std::min(block_rows, product.count - done)});
    }
  }
  return blocks;
}

const float* in_column_order(const Weight& weight, const float* x, float* buffer) {
  const int64_t size = weight.padded_inputs(), num_inputs = weight.num_inputs;
  if (!weight.encoding.has_input_order && size == num_inputs) return x;
  const uint32_t* order = weight.encoding.has_input_order ? reinterpret_cast<const uint32_t*>(weight.data) : nullptr;
  for (int64_t i = 0; i < size; ++i) {
    const int64_t source = order ? order[i] : i;
    buffer[i] = source < num_inputs ? x[source] : 0;
  }
  return buffer;
}

void finish_block(const ProductJob& job, const Product& block, const TileRow* sums, int64_t tile) {
  constexpr int64_t kRowsAhead = 8;
  for (int64_t row = 0; row < block.count; row += kRowsAhead) {
    const int64_t next = std::min(row + kRowsAhead, block.count);
    prefetch_tile(job, *block.weight, block.first + next, std::min(kRowsAhead, block.count - next), tile);
    finish_tile(job, *block.weight, sums + row, block.first + row, next - row, tile);
  }
}

void finish_tile(const ProductJob& job, const Weight& weight, const TileRow* sums, int64_t row, int64_t num_rows,
                 int64_t tile, Strips strips) {
  const int64_t first = tile * weight.outputs_per_tile(),
                width = std::min(weight.outputs_per_tile(), weight.num_outputs - first);
  const bool is_gated = weight.is_gated;
  const int64_t start = strips.first * kLanes >> is_gated,
                end = std::min<int64_t>(strips.end * kLanes >> is_gated, width);
  with_activation(job.activation, [&](auto activation) INLINE_LAMBDA {
    for (int64_t r = 0; r < num_rows; ++r) {
      float* out = job.out[row + r] + first;
      const float* bias = job.bias ? job.bias[job.bias.rows == 1 ? 0 : row + r] + first : nullptr;
      const float* residual = job.residual ? job.residual[row + r] + first : nullptr;
      for (int64_t i = start; i < end; i += kLanes) {
        Vec y = load(sums[r] + (is_gated ? 2 * i : i));
        if (bias) y = y + load(bias + i, width - i);
        y = activated<activation>(y);
        if (is_gated) {
          const Vec value = load(sums[r] + 2 * i + kLanes);
          y = y * (bias ? value + load(bias + weight.num_outputs + i, width - i) : value);
        }
        store(out + i, residual ? y + load(residual + i, width - i) : y, width - i);
      }
    }
  });
}

}  // namespace whimbrel
