#include "matmul/products.h"

#include "matmul/inputs.h"

namespace whimbrel {
namespace {

// The inputs of this many rows stay in the cache while the weights pass by. Passes of 6 rows or of 4 fill a unit.
constexpr int64_t kRowUnit = 12, kBlockRows = 11 * kRowUnit;

struct Tile {
  const float* scales;
  const uint8_t* strips;
  int64_t strip_bytes;
  const Words* weight_products = nullptr;  // for Int8Paired: of each strip's weights with each other
};

// Reads the next tile front to back, at a pace that ends when the work on this one does.
struct ReadNextTile {
  const uint8_t* next;
  int64_t pace;  // bytes for each step of a strip

  template <int kStrips> INLINE void step() {
    prefetch(next);
    if (pace * kStrips > kStepBytes)
      UNROLLED(int s = 1; s < kStrips; ++s) prefetch(next + s * pace);
    next += kStrips * pace;
  }
};

// For a tile that is read only once: stays a little ahead in each strip, and goes on into the strips that come next.
struct ReadJustAhead {
  const uint8_t* now;  // in the first of the strips at hand
  int64_t strip_bytes, scale_bytes, bytes_left = strip_bytes;

  template <int kStrips> INLINE void step() {
    constexpr int64_t kDistance = reg::kBytesAhead / kStrips;
    const int64_t jump = (kStrips - 1) * strip_bytes + (kStrips == kTileStrips ? scale_bytes : 0);
    const uint8_t* ahead = now + kDistance + (bytes_left <= kDistance ? jump : 0);
    UNROLLED(int s = 0; s < kStrips; ++s) prefetch(ahead + s * strip_bytes);
    now += kStepBytes, bytes_left -= kStepBytes;
    if (bytes_left == 0) now += jump, bytes_left = strip_bytes;
  }
};

using TileSums = float[kTileRows][kTileStrips * kLanes];

template <class Format> INLINE typename Format::Sum start_of(const Tile& tile, int strip,
                                                             const Inputs::Header& header) {
  if constexpr (!kIsInteger<Format>)
    return splat(0);
  else if constexpr (Format::kIsPaired)
    return Format::start(header.paired_start, tile.weight_products[strip]);
  else
    return splat_words(header.start);
}

template <class Format, int kRows, class ReadAhead>
NOINLINE void multiply_tile(const Tile& tile, const Inputs& inputs, int64_t row, ReadAhead& ahead, TileSums& out) {
  constexpr int kStrips = strips_beside<Format>(kRows);
  const int64_t strip_bytes = tile.strip_bytes;
  ReadAhead reader = ahead;  // a copy stays in registers
  const auto read_ahead = [&](int64_t) INLINE_LAMBDA { reader.template step<kStrips>(); };
  for (int first = 0; first < kTileStrips; first += kStrips) {
    const uint8_t* strips = tile.strips + first * strip_bytes;
    const auto strip_at = [&](int s) INLINE_LAMBDA { return strips + s * strip_bytes; };
    typename Format::Sum sums[kRows][kStrips];
    UNROLLED(int r = 0; r < kRows; ++r)
      UNROLLED(int s = 0; s < kStrips; ++s) sums[r][s] = start_of<Format>(tile, first + s, inputs.header(row + r));
    accumulate_strips<Format>(sums, inputs.words(row), inputs.stride, strip_at, strip_bytes / kStepBytes, read_ahead);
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
  ahead = reader;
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

template <class Format, class ReadAhead>
void pass_over(const Tile& tile, const ProductJob& job, const Product& block, const Inputs& inputs, int64_t index,
               ReadAhead ahead) {
  const Weight& weight = *block.weight;
  const int64_t num_passes = ceil_div(block.count, Format::kMaxRows);
  alignas(64) TileSums sums;
  for (int64_t pass = 0, row = block.first; pass < num_passes; ++pass) {
    const int64_t num_rows = ceil_div(block.first + block.count - row, num_passes - pass);
    for (int64_t r = row; r < row + num_rows; ++r) {  // these lines are far apart, so the hardware would not fetch them
      prefetch(job.out[r] + index * weight.outputs_per_tile(), weight.outputs_per_tile());
      if (job.residual) prefetch(job.residual[r] + index * weight.outputs_per_tile(), weight.outputs_per_tile());
    }
    with_constant<Format::kMaxRows>(
        num_rows, [&](auto rows) INLINE_LAMBDA { multiply_tile<Format, rows>(tile, inputs, row, ahead, sums); });
    finish_tile(job, weight, sums, row, num_rows, index);
    row += num_rows;
  }
}

template <class Format> void pass_over(const Tile& tile, const ProductJob& job, const Product& block,
                                       const Inputs& inputs, int64_t index) {
  const Weight& weight = *block.weight;
  const int64_t bytes_passed = ceil_div(block.count, Format::kMaxRows) * tile.strip_bytes;
  const ReadNextTile ahead{weight.tile(index + 1), ceil_div(kStepBytes * weight.strip_bytes(), bytes_passed)};
  pass_over<Format>(tile, job, block, inputs, index, ahead);
}

template <class Format> void multiply_block(const ProductJob& job, const Product& block, const Inputs& inputs,
                                            int64_t index, float* buffer) {
  const Weight& weight = *block.weight;
  const Tile tile{reinterpret_cast<const float*>(weight.tile(index)), weight.tile(index) + weight.scale_bytes(),
                  weight.strip_bytes()};
  if constexpr (reg::kBytesAhead > 0) {
    if (block.count <= kTileRows)
      return pass_over<Format>(tile, job, block, inputs, index,
                               ReadJustAhead{tile.strips, tile.strip_bytes, weight.scale_bytes()});
  }
  if constexpr (std::is_same_v<Format, Int4>) {
    if (block.count > Int4::kMaxDirectRows) {
      float* levels = buffer;
      for (int64_t offset = 0; offset < kTileStrips * tile.strip_bytes; offset += kStepBytes) {
        UNROLLED(int phase = 0; phase < Int4::kPhases; ++phase, levels += kLanes)
          store(levels, as_floats(Int4::weights(tile.strips + offset, phase)));
      }
      return pass_over<Int4Levels>({tile.scales, reinterpret_cast<const uint8_t*>(buffer), 2 * tile.strip_bytes}, job,
                                   block, inputs, index);
    }
  }
#ifdef WHIMBREL_AVX2
  if (std::is_same_v<Format, Int8> && block.count > kTileRows) {  // fewer rows do not repay the weights' products
    Words products[kTileStrips];
    for (int s = 0; s < kTileStrips; ++s)
      products[s] = Int8Paired::weight_products(tile.strips + s * tile.strip_bytes, tile.strip_bytes);
    return pass_over<Int8Paired>({tile.scales, tile.strips, tile.strip_bytes, products}, job, block, inputs, index);
  }
#endif
  pass_over<Format>(tile, job, block, inputs, index);
}

template <class Format> void run(ThreadPool& pool, const ProductJob& job) {
  const Weight& shape = *job.products[0].weight;
  const int64_t size = shape.padded_inputs(), num_tiles = shape.num_tiles();
  std::vector<Product> blocks;
  for (const Product& product : job.products) {
    const int64_t block_rows = round_up(ceil_div(product.count, ceil_div(product.count, kBlockRows)), kRowUnit);
    for (int64_t done = 0; done < product.count; done += block_rows) {
      blocks.push_back({product.weight, product.first + done, std::min(block_rows, product.count - done)});
    }
  }
  const Inputs inputs = Inputs::of<Format>(job.out.rows, size);
  const Tensor buffers = scratch(pool.size(), std::is_same_v<Format, Int4> ? kLanes * size : size + size / 4);
  pool.for_each_row(job.out.rows, size, [&](int64_t row, int thread) {
    const auto is_before = [&](const Product& product) { return product.first + product.count <= row; };
    const Weight& weight = *std::partition_point(job.products.begin(), job.products.end(), is_before)->weight;
    const float* x = job.x[job.sources ? job.sources[row] : row];
    if (!job.sources && row + 1 < job.out.rows) prefetch(job.x[row + 1], weight.num_inputs);
    if (job.norm) job.norm.apply(x, buffers[thread], weight.num_inputs), x = buffers[thread];
    inputs.prepare<Format>(row, weight, x, buffers[thread]);
  });
  pool.for_each(int64_t(blocks.size()) * num_tiles, [&](int64_t task, int thread) {
    multiply_block<Format>(job, blocks[task / num_tiles], inputs, task % num_tiles, buffers[thread]);
  });
}

}  // namespace

void run_products(ThreadPool& pool, const ProductJob& job) {
  if (job.out.rows == 0) return;
  switch (job.products[0].weight->precision) {
    case Precision::float32:
      return run<Float32>(pool, job);
    case Precision::float16:
      return run<Float16>(pool, job);
    case Precision::bfloat16:
      return run<BFloat16>(pool, job);
    case Precision::int8:
      return run<Int8>(pool, job);
    case Precision::int4:
      return run<Int4>(pool, job);
  }
}

}  // namespace whimbrel
