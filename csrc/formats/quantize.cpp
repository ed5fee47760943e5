// Round a checkpoint's rows to int8 or int4. No inexact FMA is used, so every instruction set makes the same pack.
#include <cmath>

#include "formats/hadamard.h"
#include "matmul/runs.h"
#include "ops/ops.h"

namespace whimbrel {
namespace {

// Picks each value's level, and returns the scale that keeps the row's length along itself. A least-squares
// scale would shrink every product by one percent, and that adds up over the layers.
float choose_levels(const float* x, int8_t* codes, int64_t size) {
  Vec squares = splat(0), overlap = splat(0);
  for (int64_t i = 0; i < size; i += kLanes) squares = squares + load(x + i) * load(x + i);
  const float energy = lane_sum(squares);
  const Vec to_units = splat(energy > 1e-30f ? Int4::kUnitsPerSigma / std::sqrt(energy / float(size)) : 0);
  for (int64_t i = 0; i < size; i += kLanes) {
    const Vec value = load(x + i), units = abs(value) * to_units;
    Vec code = splat(8), level = splat(Int4::kLevels[8]);
    UNROLLED(int next = 9; next < 16; ++next) {
      const Vec boundary = splat(0.5f * (Int4::kLevels[next - 1] + Int4::kLevels[next]));
      code = if_less(units, boundary, code, splat(float(next)));
      level = if_less(units, boundary, level, splat(Int4::kLevels[next]));
    }
    overlap = overlap + abs(value) * level;
    store_rounded(codes + i, if_less(value, splat(0), splat(15) - code, code));
  }
  return energy > 1e-30f ? energy / lane_sum(overlap) : energy;
}

// What 127 must stand for, so that no narrow sum's weights are longer than BoundedInt8 allows. Rounding adds up to 1.5.
float largest_for_runs(const float* x, int64_t size) {
  Vec longest = splat(0);
  for (int64_t i = 0; i < size; i += kLanes) longest = max(sum_by_half(load(x + i) * load(x + i)), longest);
  return std::sqrt(lane_max(longest)) * (127.f / (BoundedInt8::kMaxLength - 1.5f));
}

}  // namespace

void survey_columns(const Table& rows, float* sums_of_squares, float* largest_squares) {
  const Tensor buffer = scratch(1, rows.width);
  for (int64_t row = 0; row < rows.rows; ++row) {
    rows.read(row, buffer[0]);
    for (int64_t i = 0, left = rows.width; left > 0; i += kLanes, left -= kLanes) {
      const Vec square = load(buffer[0] + i, left) * load(buffer[0] + i, left);
      store(sums_of_squares + i, load(sums_of_squares + i, left) + square, left);
      store(largest_squares + i, max(square, load(largest_squares + i, left)), left);
    }
  }
}

void quantize_rows(ThreadPool& pool, const Table& rows, const Weight& into, const float* factors, uint8_t* codes,
                   float* scales) {
  const int64_t size = into.padded_inputs();
  const Tensor buffers = scratch(pool.size(), size + size / 4);
  pool.for_each_row(rows.rows, size, [&](int64_t row, int thread) {
    float* values = buffers[thread];
    int8_t* rounded = reinterpret_cast<int8_t*>(values + size);
    rows.read(row, values);
    std::fill(values + rows.width, values + size, 0.f);
    const float largest = rotate_row(values, factors, values, size);
    if (into.precision == Precision::int8) {
      scales[row] = round_row(values, std::max(largest, largest_for_runs(values, size)), rounded, size);
      for (int64_t i = 0; i < size; ++i) codes[row * size + i] = uint8_t(rounded[i] + 128);
      return;
    }
    scales[row] = choose_levels(values, rounded, size);
    for (int64_t i = 0; i < size; i += 8) {  // four inputs in a word's low nibbles, the next four in its high ones
      uint32_t words[2];
      std::memcpy(words, rounded + i, 8);
      words[0] |= words[1] << 4;
      std::memcpy(codes + (row * size + i) / 2, words, 4);
    }
  });
}

}  // namespace whimbrel
