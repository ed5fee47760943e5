// The rows of a product, in the form that its format multiplies with.
#pragma once
#include "formats/hadamard.h"
#include "matmul/runs.h"
#include "ops/ops.h"

namespace whimbrel {

// A row is a header, its inputs, and for a format with runs a `Run` for each.
class Inputs {
 public:
  struct Header {
    float scale;
    int32_t start;  // of each integer sum: it takes off what the weights' offset adds
  };

  template <class Format> static Inputs of(int64_t rows, int64_t size) {
    if constexpr (Format::kRunInputs) return Inputs(rows, size + size / Format::kRunInputs * sizeof(Run));
    return Inputs(rows, size * Format::kInputBytes);
  }
  Header& header(int64_t row) const { return *reinterpret_cast<Header*>(memory_.get() + row * stride); }
  uint8_t* words(int64_t row) const { return memory_.get() + row * stride + 64; }

  // `buffer` has room for two rows, and may be `x`.
  template <class Format> void prepare(int64_t row, const Weight& weight, const float* x, float* buffer) const {
    const int64_t size = weight.padded_inputs();
    if (size > weight.num_inputs) {
      if (x != buffer) std::copy_n(x, weight.num_inputs, buffer);
      std::fill(buffer + weight.num_inputs, buffer + size, 0.f);
      x = buffer;
    }
    if constexpr (kIsInteger<Format>) {
      round<Format>(row, buffer, rotate_row(x, reinterpret_cast<const float*>(weight.data), buffer, size), size);
    } else {
      for (int64_t i = 0; i < size; i += kLanes)
        Format::store_inputs(words(row) + i * Format::kInputBytes, load(x + i));
    }
  }

  const int64_t stride;

 private:
  Inputs(int64_t rows, int64_t row_bytes)
      : stride((round_up(row_bytes, 64) + 64) | 64), memory_(allocate(rows, stride)) {}

  template <class Format> void round(int64_t row, float* rotated, float largest, int64_t size) const {
    int8_t* rounded = reinterpret_cast<int8_t*>(words(row));
    Header& made = header(row);
    if constexpr (Format::kRunInputs) {
      made = {round_in_runs<Format>(rotated, rotated + size, rounded, size), 0};
    } else {
      made.scale = round_row(rotated, largest, rounded, size);
      int32_t sum = 0;
      for (int64_t i = 0; i < size; ++i) sum += rounded[i];
      made.start = -Format::kZero * sum;
    }
    // Rounding would hide a NaN. The rotation has spread it over at least 32 places, so a few probes find it.
    Vec probes = splat(0);
    for (int64_t i = 0; i < size; i += 2 * kLanes) probes = probes + load(rotated + i);
    made.scale += 0 * first_lane(probes);
  }

  std::shared_ptr<uint8_t> memory_;
};

}  // namespace whimbrel
