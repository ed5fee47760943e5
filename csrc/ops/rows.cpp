// Ops that move rows and columns about.
#include <bit>

#include "formats/grouped.h"
#include "ops/ops.h"
#include "simd/vec.h"

namespace whimbrel {

void Table::read(int64_t row, float* out) const {
  if (precision == Precision::float32) return void(std::memcpy(out, data + 4 * row * width, 4 * width));
  const uint16_t* halves = reinterpret_cast<const uint16_t*>(data) + row * width;
  const int64_t size = width;
  if (precision == Precision::bfloat16) {
    for (int64_t i = 0; i < size; ++i) out[i] = std::bit_cast<float>(uint32_t(halves[i]) << 16);
    return;
  }
  int64_t i = 0;
  for (; i + kLanes <= size; i += kLanes) store(out + i, load_f16(halves + i));
  uint16_t tail[kLanes] = {};
  std::copy(halves + i, halves + size, tail);
  store(out + i, load_f16(tail), size - i);
}

Tensor embed(ThreadPool& pool, const Tensor& ids, const Table* table) {
  require(table->data, "an embedding is used before loading has finished");
  require(ids.width == 1 && ids.holds_indices(0, table->rows), "a token id is outside the embedding");
  const Tensor out = Tensor::empty(ids.rows, table->width);
  pool.for_each_row(ids.rows, out.width, [&](int64_t row, int) { table->read(*ids.integers(row), out[row]); });
  return out;
}

Tensor embed_grouped(ThreadPool& pool, const Tensor& ids, const Weight* table) {
  require(table->data, "an embedding is used before loading has finished");
  require(table->precision == Precision::grouped && !table->is_gated && !table->encoding.has_input_order,
          "an embedding has the wrong format");
  require(ids.width == 1 && ids.holds_indices(0, table->num_outputs), "a token id is outside the embedding");
  const Tensor out = Tensor::empty(ids.rows, table->num_inputs);
  pool.for_each_row(ids.rows, 4 * out.width,
                    [&](int64_t row, int) { read_grouped_row(*table, *ids.integers(row), out[row]); });
  return out;
}

Tensor take_rows(ThreadPool& pool, const Tensor& x, const Tensor& indices) {
  require(indices.holds_indices(-1, x.rows), "a row to take is out of range");
  const Tensor out = Tensor::empty(indices.rows, indices.width * x.width, x.is_integer);
  pool.for_each_row(out.rows, out.width, [&](int64_t row, int) {
    for (int64_t i = 0; i < indices.width; ++i) {
      if (const int32_t index = indices.integers(row)[i]; index < 0)
        std::memset(out[row] + i * x.width, 0, 4 * x.width);
      else
        std::memcpy(out[row] + i * x.width, x[index], 4 * x.width);
    }
  });
  return out;
}

Tensor put_rows(ThreadPool& pool, const Tensor& x, const Tensor& indices, const Tensor& rows) {
  require(indices.width == 1 && indices.holds_indices(0, x.rows), "a row to replace is out of range");
  require(rows.rows == indices.rows && rows.width == x.width && rows.is_integer == x.is_integer,
          "the new rows do not fit");
  if (rows.rows == 0 && x.owner) return x;
  const Tensor out = Tensor::empty(x.rows, x.width, x.is_integer);
  pool.for_each_row(x.rows, x.width, [&](int64_t row, int) { std::memcpy(out[row], x[row], 4 * x.width); });
  for (int64_t row = 0; row < rows.rows; ++row) std::memcpy(out[*indices.integers(row)], rows[row], 4 * x.width);
  return out;
}

Tensor columns(ThreadPool&, const Tensor& x, int64_t start, int64_t width) {
  require(0 <= start && 0 < width && width <= x.width - start, "the columns to take are out of range");
  return {x.owner, x[0] + start, x.rows, width, x.stride, x.is_integer};
}

Tensor join(ThreadPool& pool, const Tensor& left, const Tensor& right) {
  require(left.rows == right.rows && left.is_integer == right.is_integer, "the parts to join differ in rows or type");
  const Tensor out = Tensor::empty(left.rows, left.width + right.width, left.is_integer);
  pool.for_each_row(out.rows, out.width, [&](int64_t row, int) {
    std::memcpy(out[row], left[row], 4 * left.width);
    std::memcpy(out[row] + left.width, right[row], 4 * right.width);
  });
  return out;
}

Tensor reshape(ThreadPool& pool, const Tensor& x, int64_t width) {
  require(0 < width && width <= INT32_MAX && x.rows * x.width % width == 0,
          "the new width does not divide the elements");
  require(x.rows * x.width / width <= INT32_MAX, "a tensor has too many rows or columns");
  const std::shared_ptr<uint8_t> dense = allocate(x.rows, 4 * x.width);
  pool.for_each_row(x.rows, x.width,
                    [&](int64_t row, int) { std::memcpy(dense.get() + 4 * row * x.width, x[row], 4 * x.width); });
  return {dense, dense.get(), x.rows * x.width / width, width, width, x.is_integer};
}

}  // namespace whimbrel
