// Products with floats, and with integers that have one scale a row.
#include "matmul/inputs.h"
#include "matmul/job.h"
//
#include WHIMBREL_MATRIX

namespace whimbrel {
namespace {

struct Tile {
  const float* scales;
  const uint8_t* strips;
  int64_t strip_bytes;
  Strips part = {};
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

using TileSums = TileRow[kTileRows];

template <class Format> INLINE typename Format::Sum start_of(const Inputs::Header& header) {
  if constexpr (kIsInteger<Format>)
    return splat_words(header.start);
  else
    return splat(0);
}

template <class Format, int kRows, int kStrips, class Reader>
NOINLINE void multiply_tile(const Tile& tile, const Inputs& inputs, int64_t row, Reader& ahead, TileSums& out) {
  const int64_t strip_bytes = tile.strip_bytes;
  Reader reader = ahead;  // a copy stays in registers
  const auto read_ahead = [&](int64_t) INLINE_LAMBDA { reader.template step<kStrips>(); };
  for (int first = tile.part.first; first < tile.part.end; first += kStrips) {
    const uint8_t* strips = tile.strips + first * strip_bytes;
    const auto strip_at = [&](int s) INLINE_LAMBDA { return strips + s * strip_bytes; };
    typename Format::Sum sums[kRows][kStrips];
    UNROLLED(int r = 0; r < kRows; ++r)
      UNROLLED(int s = 0; s < kStrips; ++s) sums[r][s] = start_of<Format>(inputs.header(row + r));
    accumulate_runs<Format>(sums, inputs.words(row), inputs.stride, strip_at, kStepBytes, strip_bytes / kStepBytes,
                            read_ahead);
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

template <class Format, int kMaxStrips = kTileStrips, class Reader>
void pass_over(const Tile& tile, const ProductJob& job, const Product& block, const Inputs& inputs, int64_t index,
               Reader ahead) {
  const Weight& weight = *block.weight;
  const int64_t num_passes = ceil_div(block.count, Format::kMaxRows);
  alignas(64) TileSums sums;
  for (int64_t pass = 0, row = block.first; pass < num_passes; ++pass) {
    const int64_t num_rows = ceil_div(block.first + block.count - row, num_passes - pass);
    prefetch_tile(job, weight, row, num_rows, index);
    with_constant<Format::kMaxRows>(num_rows, [&](auto rows) INLINE_LAMBDA {
      multiply_tile<Format, rows, std::min(kMaxStrips, strips_beside<Format>(rows))>(tile, inputs, row, ahead, sums);
    });
    finish_tile(job, weight, sums, row, num_rows, index, tile.part);
    row += num_rows;
  }
}

template <class Format> void pass_over(const Tile& tile, const ProductJob& job, const Product& block,
                                       const Inputs& inputs, int64_t index) {
  const Weight& weight = *block.weight;
  const int64_t bytes_passed = ceil_div(block.count, Format::kMaxRows) * tile.strip_bytes;
  const ReadAhead ahead{weight.tile(index + 1), ceil_div(kStepBytes * weight.strip_bytes(), bytes_passed)};
  pass_over<Format>(tile, job, block, inputs, index, ahead);
}

Tile tile_of(const Weight& weight, int64_t index) {
  const uint8_t* bytes = weight.tile(index);
  return {reinterpret_cast<const float*>(bytes), bytes + weight.scale_bytes(), weight.strip_bytes()};
}

template <class Format>
void multiply_part(const ProductJob& job, const Product& block, const Inputs& inputs, int64_t index, Strips part) {
  constexpr int64_t kDistance = 16 * kStepBytes;
  Tile tile = tile_of(*block.weight, index);
  tile.part = part;
  const int64_t pace = kStepBytes / ceil_div(block.count, Format::kMaxRows);
  const ReadAhead ahead{tile.strips + part.first * tile.strip_bytes + kDistance, pace};
  pass_over<Format, 1>(tile, job, block, inputs, index, ahead);
}

// The tile's strips as a matrix unit takes them, a byte a weight: in `buffer`, unless that is how they are stored.
template <class Format, class Unit> const uint8_t* strips_for(const Tile& tile, uint8_t* buffer) {
  if constexpr (Format::kPhases == 1 && !Unit::kArranges) return tile.strips;
  const int64_t num_steps = kTileStrips * tile.strip_bytes / kStepBytes * Format::kPhases;
  const auto step = [&](uint64_t index) INLINE_LAMBDA {
    return Format::weights(tile.strips + index / Format::kPhases * kStepBytes, int(index % Format::kPhases));
  };
  for (int64_t index = 0; index < num_steps; index += 2) {
    uint8_t* out = buffer + index * kStepBytes;
    if constexpr (Unit::kArranges)
      Unit::arrange(step(index).part, step(index + 1).part, out);
    else
      store(out, step(index)), store(out + kStepBytes, step(index + 1));
  }
  return buffer;
}

template <class Format, class Unit> void multiply_matrices(const ProductJob& job, const Product& block,
                                                           const Inputs& inputs, int64_t index, float* buffer) {
  const Weight& weight = *block.weight;
  const Tile tile = tile_of(weight, index);
  const uint8_t *strips = strips_for<Format, Unit>(tile, reinterpret_cast<uint8_t*>(buffer)),
                *next = weight.tile(index + 1);
  const int64_t bytes_ahead = weight.tile_bytes() / ceil_div(block.count, Unit::kRows) / Unit::kRows;  // for each row
  [[maybe_unused]] const typename Unit::Session session;
  alignas(64) int32_t sums[Unit::kRows][kTileLanes];
  alignas(64) TileRow out[Unit::kRows];
  for (int64_t row = block.first, end = row + block.count; row < end; row += Unit::kRows) {
    const int64_t num_rows = std::min<int64_t>(Unit::kRows, end - row);
    prefetch_tile(job, weight, row, num_rows, index);
    Unit::multiply(inputs.words(row), inputs.stride, num_rows, strips, weight.padded_inputs(), sums);
    for (int64_t r = 0; r < num_rows; ++r, next += bytes_ahead) {
      prefetch(reinterpret_cast<const float*>(next), bytes_ahead / 4);
      const Inputs::Header& header = inputs.header(row + r);
      UNROLLED(int lane = 0; lane < kTileLanes; lane += kLanes) {
        const Words sum = load_words(sums[r] + lane) - splat_words(-header.start);
        store(out[r] + lane, to_float(sum) * load(tile.scales + lane) * splat(header.scale));
      }
    }
    finish_tile(job, weight, out, row, num_rows, index);
  }
}

template <class Format, class Unit> constexpr bool kUsesUnit = kIsInteger<Format> && !std::is_void_v<Unit>;

template <class Format, class Unit> void multiply_block(const ProductJob& job, const Product& block,
                                                        const Inputs& inputs, int64_t index, float* buffer) {
  const Weight& weight = *block.weight;
  const Tile tile = tile_of(weight, index);
  if constexpr (kUsesUnit<Format, Unit>) {
    if (block.count >= Unit::kMinRows && weight.padded_inputs() % Unit::kDepth == 0)
      return multiply_matrices<Format, Unit>(job, block, inputs, index, buffer);
  }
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
  pass_over<Format>(tile, job, block, inputs, index);
}

template <class Format, class Unit = reg::MatrixUnit> void run(ThreadPool& pool, const ProductJob& job) {
  const Weight& shape = *job.products[0].weight;
  const int64_t size = shape.padded_inputs(), num_tiles = shape.num_tiles();
  const std::vector<Product> blocks = row_blocks(job, pool.size());
  int64_t num_rows = job.out.rows;
  if constexpr (kUsesUnit<Format, Unit>) num_rows += Unit::kRows;  // it reads whole passes
  const Inputs inputs = Inputs::of<Format>(num_rows, size);
  const bool unpacks_tiles = std::is_same_v<Format, Int4> || kUsesUnit<Format, Unit>;
  const Tensor buffers = scratch(pool.size(), unpacks_tiles ? kLanes * size : 2 * size);
  for_each_input(pool, job, buffers, [&](int64_t row, const Weight& weight, const float* x, float* buffer) {
    inputs.prepare<Format>(row, weight, x, buffer);
  });
  // With few rows and many threads, tiles are cut too. A gate's strip stays with that of its values.
  const int64_t num_whole = std::ssize(blocks) * num_tiles;
  int num_parts = 1;
  while (num_whole * num_parts < kTasksPerThread * (pool.size() - 1) && num_parts < kTileStrips >> shape.is_gated)
    num_parts *= 2;
  pool.for_each(num_whole * num_parts, [&](int64_t task, int thread) {
    if (num_parts == 1)
      return multiply_block<Format, Unit>(job, blocks[task / num_tiles], inputs, task % num_tiles, buffers[thread]);
    const int64_t whole = task / num_parts;
    const int num_strips = kTileStrips / num_parts, first = int(task % num_parts) * num_strips;
    multiply_part<Format>(job, blocks[whole / num_tiles], inputs, whole % num_tiles, {first, first + num_strips});
  });
}

template <class Unit> void prepare_unit() {
  if constexpr (!std::is_void_v<Unit>) Unit::prepare();
}

}  // namespace

void prepare_products() { prepare_unit<reg::MatrixUnit>(); }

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
      return run<BoundedInt8>(pool, job);
    case Precision::int4:
      return run<Int4>(pool, job);
    case Precision::grouped:
      return run_grouped_products(pool, job);
    case Precision::int16:  // no weight has it
      return;
  }
}

}  // namespace whimbrel
