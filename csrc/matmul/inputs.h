// The rows of a product, in the form that its format multiplies with.
#pragma once
#include "formats/hadamard.h"
#include "ops/ops.h"
#include "matmul/tile.h"

namespace whimbrel {

// A row is a header, its inputs, and for a format with runs the word that each run's sums start from.
class Inputs {
 public:
  struct Header {
    float scale;
    int32_t start;         // of each integer sum: it takes off what the weights' offset adds
    int32_t paired_start;  // the same for Int8Paired, less the products of the inputs with each other
  };

  template <class Format> static Inputs of(int64_t rows, int64_t size) {
    return Inputs(rows, size * Format::kInputBytes + (Format::kRunInputs ? size / 4 : 0));
  }
  Header& header(int64_t row) const { return *reinterpret_cast<Header*>(memory_.get() + row * stride); }
  uint8_t* words(int64_t row) const { return memory_.get() + row * stride + 64; }

  // `buffer` has room for a row and a quarter, and may be `x`.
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
    int8_t* rounded =
        Format::kInputBytes == 1 ? reinterpret_cast<int8_t*>(words(row)) : reinterpret_cast<int8_t*>(rotated + size);
    if constexpr (Format::kRunInputs) largest = std::max(largest, largest_for_runs<Format>(rotated, size));
    const float scale = round_row(rotated, largest, rounded, size);
    // Rounding would hide a NaN. The rotation has spread it over at least 32 places, so a few probes find it.
    Vec probes = splat(0);
    for (int64_t i = 0; i < size; i += 2 * kLanes) probes = probes + load(rotated + i);
    Header& made = header(row);
    made = {scale + 0 * first_lane(probes), 0, 0};
    if constexpr (Format::kRunInputs) return start_runs<Format>(rounded, size);
    int32_t sum = 0;
    for (int64_t i = 0; i < size; ++i) sum += rounded[i];
    made.start = -Format::kZero * sum;
    if constexpr (Format::kInputBytes == 2) {
      widen_inputs(rounded, size, words(row));
      uint32_t products = 0;
      for (int64_t i = 0; i < size; i += 2) products += int16_t(rounded[i] * rounded[i + 1]);
      made.paired_start = int32_t(made.start - products);
    }
  }

  // Of every four inputs, two go to each of a lane's two narrow sums. A sum fits in 16 bits, whatever the weights,
  // if its rounded inputs' magnitudes add up to at most 32767 / 63. Returns what 127 must stand for to keep them so.
  template <class Format> static float largest_for_runs(const float* x, int64_t size) {
    // Each input's share of that, less one for its rounding.
    constexpr int kInputsPerSum = Format::kRunInputs / 2;
    constexpr float kRoom = (32767 / Format::kLevels.back() / kInputsPerSum - 1) * kInputsPerSum;
    Vec largest = splat(0);
    for (int64_t run = 0; run < size; run += Format::kRunInputs) {
      Vec sums = splat(0);
      UNROLLED(int i = 0; i < Format::kRunInputs; i += kLanes) sums = sums + abs(load(x + run + i));
      sums = sums + swap_lanes<8>(sums), sums = sums + swap_lanes<4>(sums);
      largest = max(sums + swap_lanes<1>(sums), largest);
    }
    return lane_max(largest) * (127 / kRoom);
  }

  // The offset of the weights makes a narrow sum wrap around, and this start takes just that off.
  template <class Format> static void start_runs(int8_t* rounded, int64_t size) {
    int16_t* starts = reinterpret_cast<int16_t*>(rounded + size);
    for (int64_t run = 0; run < size; run += Format::kRunInputs, starts += 2) {
      int sums[2] = {};
      UNROLLED(int i = 0; i < Format::kRunInputs; i += 2) sums[i / 2 % 2] += rounded[run + i] + rounded[run + i + 1];
      starts[0] = int16_t(-Format::kZero * sums[0]), starts[1] = int16_t(-Format::kZero * sums[1]);
    }
  }

  std::shared_ptr<uint8_t> memory_;
};

}  // namespace whimbrel
