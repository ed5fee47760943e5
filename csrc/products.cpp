#include "products.h"

#include "hadamard.h"
#include "tile.h"

namespace whimbrel {
namespace {

// The inputs of this many rows stay in L2 while the weights pass by.
constexpr int64_t kBlockRows = 22 * kTileRows;

// Rows in the form that a format multiplies with.
struct Inputs {
  struct Header {
    float scale;
    int32_t start;  // of each integer sum: it takes off what the weights' offset adds
  };
  std::shared_ptr<uint8_t> memory;
  int64_t stride;

  Inputs(int64_t rows, int64_t row_bytes) : stride((round_up(row_bytes, 64) + 64) | 64) {
    memory = allocate(rows * stride);
  }
  Header& header(int64_t row) const { return *reinterpret_cast<Header*>(memory.get() + row * stride); }
  uint8_t* words(int64_t row) const { return memory.get() + row * stride + 64; }
};

template <class Format> void prepare_row(const Weight& weight, const float* x, float* buffer, const Inputs& inputs,
                                         int64_t row) {
  const int64_t size = weight.padded_inputs();
  if (size > weight.num_inputs) {
    if (x != buffer) std::copy_n(x, weight.num_inputs, buffer);
    std::fill(buffer + weight.num_inputs, buffer + size, 0.f);
    x = buffer;
  }
  uint8_t* words = inputs.words(row);
  if constexpr (!kIsInteger<Format>) {
    for (int64_t i = 0; i < size; i += kLanes) Format::store_inputs(words + i * Format::kInputBytes, load(x + i));
  } else {
    const float largest = rotate_row(x, reinterpret_cast<const float*>(weight.data), buffer, size);
    int8_t* rounded = reinterpret_cast<int8_t*>(Format::kInputBytes == 1 ? static_cast<void*>(words) : buffer + size);
    const float scale = round_row(buffer, largest, rounded, size);
    int32_t sum = 0;
    for (int64_t i = 0; i < size; ++i) sum += rounded[i];
    // Rounding would hide a NaN. The rotation has spread it over at least 32 places, so a few probes find it.
    Vec probes = splat(0);
    for (int64_t i = 0; i < size; i += 2 * kLanes) probes = probes + load(buffer + i);
    inputs.header(row) = {scale + 0 * first_lane(probes), -Format::kZero * sum};
    if constexpr (Format::kInputBytes == 2) {
      int16_t* wide = reinterpret_cast<int16_t*>(words);
      for (int64_t i = 0; i < size; i += 4) {
        wide[i] = rounded[i], wide[i + 1] = rounded[i + 2], wide[i + 2] = rounded[i + 1], wide[i + 3] = rounded[i + 3];
      }
    }
  }
}

// The next tile is read ahead front to back, at a pace that ends when the work on this one does.
struct ReadAhead {
  const uint8_t* next;
  int64_t bytes_per_strip_step;
};

struct Tile {
  const float* scales;
  const uint8_t* strips;
  int64_t strip_bytes;
};

using TileSums = float[kTileRows][kTileStrips * kLanes];

template <class Format, int kRows>
NOINLINE void multiply_tile(const Tile& tile, const Inputs& inputs, int64_t row, ReadAhead& ahead, TileSums& out) {
  constexpr int kStrips = strips_beside(kRows);
  const int64_t strip_bytes = tile.strip_bytes, pace = ahead.bytes_per_strip_step;
  const uint8_t* next = ahead.next;
  for (int first = 0; first < kTileStrips; first += kStrips) {
    const uint8_t* strips = tile.strips + first * strip_bytes;
    typename Format::Sum sums[kRows][kStrips];
    UNROLLED(int r = 0; r < kRows; ++r)
      UNROLLED(int s = 0; s < kStrips; ++s)
        UNROLLED(int i = 0; i < kParts; ++i) {
          if constexpr (kIsInteger<Format>)
            sums[r][s].part[i] = reg::splat(inputs.header(row + r).start);
          else
            sums[r][s].part[i] = reg::splat(0.f);
        }
    accumulate<Format>(
        sums, inputs.words(row), inputs.stride, [&](int s) INLINE_LAMBDA { return strips + s * strip_bytes; },
        kStepBytes, strip_bytes / kStepBytes,
        [&](int64_t) INLINE_LAMBDA {
          prefetch(next);
          if (pace * kStrips > kStepBytes)
            UNROLLED(int s = 1; s < kStrips; ++s) prefetch(next + s * pace);
          next += kStrips * pace;
        });
    UNROLLED(int r = 0; r < kRows; ++r)
      UNROLLED(int s = 0; s < kStrips; ++s) {
        float* place = out[r] + (first + s) * kLanes;
        if constexpr (kIsInteger<Format>) {
          const Vec scales = load(tile.scales + (first + s) * kLanes);
          store(place, to_float(sums[r][s]) * scales * splat(inputs.header(row + r).scale));
        } else {
          store(place, sums[r][s]);
        }
      }
  }
  ahead.next = next;
}

NOINLINE void finish_tile(const ProductJob& job, const Weight& weight, const TileSums& sums, int64_t row,
                          int64_t num_rows, int64_t tile) {
  const int64_t first = tile * weight.outputs_per_tile(),
                width = std::min(weight.outputs_per_tile(), weight.num_outputs - first);
  const bool is_gated = weight.is_gated;
  with_activation(job.activation, [&](auto activation) INLINE_LAMBDA {
    for (int64_t r = 0; r < num_rows; ++r) {
      float* out = job.out[row + r] + first;
      const float* bias = job.bias ? job.bias[job.bias.rows == 1 ? 0 : row + r] + first : nullptr;
      const float* residual = job.residual ? job.residual[row + r] + first : nullptr;
      for (int64_t i = 0; i < width; i += kLanes) {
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

template <class Format> void pass_over(const Tile& tile, const ProductJob& job, const Product& block,
                                       const Inputs& inputs, int64_t index) {
  const Weight& weight = *block.weight;
  const int64_t num_passes = ceil_div(block.count, kTileRows);
  ReadAhead ahead{weight.tile(index + 1), ceil_div(kStepBytes * weight.strip_bytes(), num_passes * tile.strip_bytes)};
  alignas(64) TileSums sums;
  for (int64_t pass = 0, row = block.first; pass < num_passes; ++pass) {
    const int64_t num_rows = ceil_div(block.first + block.count - row, num_passes - pass);
    for (int64_t r = row; r < row + num_rows; ++r) {  // these lines are far apart, so the hardware would not fetch them
      prefetch(job.out[r] + index * weight.outputs_per_tile(), weight.outputs_per_tile());
      if (job.residual) prefetch(job.residual[r] + index * weight.outputs_per_tile(), weight.outputs_per_tile());
    }
    with_constant<kTileRows>(
        num_rows, [&](auto rows) INLINE_LAMBDA { multiply_tile<Format, rows>(tile, inputs, row, ahead, sums); });
    finish_tile(job, weight, sums, row, num_rows, index);
    row += num_rows;
  }
}

template <class Format> void multiply_block(const ProductJob& job, const Product& block, const Inputs& inputs,
                                            int64_t index, float* buffer) {
  const Weight& weight = *block.weight;
  const Tile tile{reinterpret_cast<const float*>(weight.tile(index)), weight.tile(index) + weight.scale_bytes(),
                  weight.strip_bytes()};
  if constexpr (std::is_same_v<Format, Int4>) {
    if (block.count > kTileRows) {
      float* levels = buffer;
      for (int64_t offset = 0; offset < kTileStrips * tile.strip_bytes; offset += kStepBytes) {
        UNROLLED(int phase = 0; phase < Int4::kPhases; ++phase, levels += kLanes)
          store(levels, as_floats(Int4::weights(tile.strips + offset, phase)));
      }
      return pass_over<Int4Levels>({tile.scales, reinterpret_cast<const uint8_t*>(buffer), 2 * tile.strip_bytes}, job,
                                   block, inputs, index);
    }
  }
  pass_over<Format>(tile, job, block, inputs, index);
}

template <class Format> void run(Team& team, const ProductJob& job) {
  const Weight& shape = *job.products[0].weight;
  const int64_t size = shape.padded_inputs(), num_tiles = shape.num_tiles();
  std::vector<Product> blocks;
  for (const Product& product : job.products) {
    const int64_t block_rows = round_up(ceil_div(product.count, ceil_div(product.count, kBlockRows)), kTileRows);
    for (int64_t done = 0; done < product.count; done += block_rows) {
      blocks.push_back({product.weight, product.first + done, std::min(block_rows, product.count - done)});
    }
  }
  const Inputs inputs(job.out.rows, size * Format::kInputBytes);
  const Matrix buffers = scratch(team.size(), std::is_same_v<Format, Int4> ? kLanes * size : size + size / 4);
  team.for_each_row(job.out.rows, size, [&](int64_t row, int thread) {
    const auto is_before = [&](const Product& product) { return product.first + product.count <= row; };
    const Weight& weight = *std::partition_point(job.products.begin(), job.products.end(), is_before)->weight;
    const float* x = job.x[job.sources ? job.sources[row] : row];
    if (!job.sources && row + 1 < job.out.rows) prefetch(job.x[row + 1], weight.num_inputs);
    if (job.norm) job.norm.apply(x, buffers[thread], weight.num_inputs), x = buffers[thread];
    prepare_row<Format>(weight, x, buffers[thread], inputs, row);
  });
  team.for_each(int64_t(blocks.size()) * num_tiles, [&](int64_t task, int thread) {
    multiply_block<Format>(job, blocks[task / num_tiles], inputs, task % num_tiles, buffers[thread]);
  });
}

}  // namespace

void run_products(Team& team, const ProductJob& job) {
  if (job.out.rows == 0) return;
  switch (job.products[0].weight->precision) {
    case Precision::float32:
      return run<Float32>(team, job);
    case Precision::float16:
      return run<Float16>(team, job);
    case Precision::bfloat16:
      return run<BFloat16>(team, job);
    case Precision::int8:
      return run<Int8>(team, job);
    case Precision::int4:
      return run<Int4>(team, job);
  }
}

}  // namespace whimbrel
