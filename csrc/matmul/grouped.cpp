// Products with a checkpoint's own quantized weights.
//
// Inputs are rounded to int8 with a scale for each group. A group's sum is an exact integer, and groups are added as
// floats in their order, so an output has the same bits whatever the number of rows.
#include "formats/grouped.h"

#include "matmul/job.h"

namespace whimbrel {
namespace {

// What one row brings to one group.
template <class Format, int kGroup> struct GroupInput {
  uint8_t words[kGroup * Format::kInputBytes];
  float scale, sum;      // `sum` is of the rounded inputs, and meets the weights' offset
  int32_t start;         // of the integer sum: it takes off what the codes' bias adds
  int32_t paired_start;  // the same for Int8Paired, less the products of the inputs with each other
};

template <class Format, int kGroup> using RowInput = GroupInput<Format, kGroup>[Encoding::kChunkInputs / kGroup];

// What the kernel takes off each code. Narrow sums need it near the codes' middle, even if that is not their zero.
template <class Format> int centre_of(const Encoding& encoding) {
  if constexpr (std::is_same_v<Format, Int8>) return Int8::kZero;
  return reg::kHasNarrowSums && encoding.bits() > 4 ? 1 << (encoding.bits() - 1) : encoding.bias;
}

template <class Format, int kGroup> INLINE void round_group(const float* x, int centre,
                                                            GroupInput<Format, kGroup>& out) {
  constexpr int kVecs = kGroup / kLanes;
  Vec magnitudes = abs(load(x)), sums = splat(0), products = splat(0);
  if constexpr (kVecs == 2) magnitudes = max(magnitudes, abs(load(x + kLanes)));
  const float largest = lane_max(magnitudes);
  const Vec inverse = splat(largest > 1e-30f ? 127 / largest : 0);
  int8_t rounded[kGroup];
  UNROLLED(int v = 0; v < kVecs; ++v) {
    const Vec units = to_float(to_words(load(x + v * kLanes) * inverse));
    store_rounded(Format::kInputBytes == 1 ? reinterpret_cast<int8_t*>(out.words) + v * kLanes : rounded + v * kLanes,
                  units);
    sums = sums + units;
    products = fma(units, swap_lanes<1>(units), products);
  }
  // Of every four inputs, two go to each of a lane's narrow sums.
  sums = sums + swap_lanes<8>(sums), sums = sums + swap_lanes<4>(sums), sums = sums + swap_lanes<1>(sums);
  const int32_t low = int32_t(first_lane(sums)), high = int32_t(first_lane(swap_lanes<2>(sums)));
  out.scale = largest * (1.f / 127);
  out.sum = out.scale * float(low + high);
  out.start = -centre * (low + high);
  if constexpr (std::is_same_v<Format, SmallInt> && reg::kHasNarrowSums)
    out.start = int32_t(uint16_t(-centre * low) | uint32_t(uint16_t(-centre * high)) << 16);
  if constexpr (Format::kInputBytes == 2) {
    widen_inputs(rounded, kGroup, out.words);
    out.paired_start = out.start - int32_t(lane_sum(products)) / 2;
  }
}

// Inputs lie chunk by chunk, and within a chunk row by row.
template <class Format, int kGroup>
void prepare_row(const Weight& weight, const float* x, float* buffer, RowInput<Format, kGroup>* out, int64_t num_rows) {
  const int64_t size = weight.padded_inputs(), num_inputs = weight.num_inputs;
  if (weight.encoding.has_input_order || size > num_inputs) {
    float* ordered = buffer + size;
    const uint32_t* order = weight.encoding.has_input_order ? reinterpret_cast<const uint32_t*>(weight.data) : nullptr;
    for (int64_t i = 0; i < size; ++i) {
      const int64_t source = order ? order[i] : i;
      ordered[i] = source < num_inputs ? x[source] : 0;
    }
    x = ordered;
  }
  const int centre = centre_of<Format>(weight.encoding);
  Vec probes = splat(0);  // rounding would hide a NaN
  for (int64_t i = 0; i < size; i += kGroup) {
    auto& group = out[i / Encoding::kChunkInputs * num_rows][i % Encoding::kChunkInputs / kGroup];
    if constexpr (kIsInteger<Format>) {
      round_group(x + i, centre, group);
      UNROLLED(int v = 0; v < kGroup; v += kLanes) probes = fma(load(x + i + v), splat(0), probes);
    } else {
      std::memcpy(group.words, x + i, sizeof group.words);
      group.scale = 1, group.sum = 0;
    }
  }
  out[0][0].scale += lane_sum(probes);
}

using PairProducts = Words[16][kTileStrips];  // for Int8Paired: of each group's weights with each other

template <class Format, int kGroup, int kRows, class Input>
NOINLINE void multiply_chunk(const Chunk& chunk, bool has_offsets, const PairProducts& products, const Input* inputs,
                             TileRow* sums, ReadAhead& ahead) {
  constexpr int kStrips = strips_beside<Format>(kRows), kSteps = kGroup / 4;
  const int64_t num_groups = chunk.num_inputs / kGroup;
  ReadAhead reader = ahead;  // a copy stays in registers
  for (int64_t g = 0; g < num_groups; ++g) {
    _Pragma("GCC unroll 1") for (int first = 0; first < kTileStrips; first += kStrips) {
      typename Format::Sum runs[kRows][kStrips];
      UNROLLED(int r = 0; r < kRows; ++r)
        UNROLLED(int s = 0; s < kStrips; ++s) {
          if constexpr (!kIsInteger<Format>)
            runs[r][s] = splat(0);
          else if constexpr (Format::kIsPaired)
            runs[r][s] = splat_words(inputs[r][g].paired_start) - products[g][first + s];
          else
            runs[r][s] = splat_words(inputs[r][g].start);
        }
      const uint8_t* codes = chunk.codes[g * kSteps] + first * kStepBytes;
      accumulate<Format>(
          runs, inputs[0][g].words, sizeof(Input), [&](int s) INLINE_LAMBDA { return codes + s * kStepBytes; },
          Chunk::kStepStride, kSteps, [&](int64_t) INLINE_LAMBDA { reader.template step<kStrips>(); });
      UNROLLED(int s = 0; s < kStrips; ++s) {
        const int lane = (first + s) * kLanes;
        UNROLLED(int r = 0; r < kRows; ++r) {
          Vec run;
          if constexpr (std::is_same_v<Format, SmallInt>)
            run = to_float(Format::widened(runs[r][s]));
          else if constexpr (kIsInteger<Format>)
            run = to_float(runs[r][s]);
          else
            run = runs[r][s];
          Vec sum = fma(run, load(chunk.scales[g] + lane) * splat(inputs[r][g].scale), load(sums[r] + lane));
          if (has_offsets) sum = fma(load(chunk.offsets[g] + lane), splat(inputs[r][g].sum), sum);
          store(sums[r] + lane, sum);
        }
      }
    }
  }
  ahead = reader;
}

template <class Format, int kGroup, class Input>
void multiply_block(const ProductJob& job, const Product& block, const Input* inputs, int64_t tile) {
  const Weight& weight = *block.weight;
  const Encoding& encoding = weight.encoding;
  const int64_t size = weight.padded_inputs(), num_passes = ceil_div(block.count, Format::kMaxRows);
  const int64_t chunk_bytes = encoding.chunk_bytes(Encoding::kChunkInputs);
  const int64_t pace = ceil_div(chunk_bytes, (1 + num_passes) * kTileStrips * Encoding::kChunkInputs / 4);
  const int shift = std::is_same_v<Format, SmallInt> ? centre_of<Format>(encoding) - encoding.bias : 0;
  const uint8_t* packed = weight.tile(tile);
  Chunk chunk;
  PairProducts products;
  alignas(64) TileRow sums[kBlockRows];
  std::fill_n(sums[0], block.count * kTileLanes, 0.f);
  for (int64_t first = 0; first < size;
       first += Encoding::kChunkInputs, packed += chunk_bytes, inputs += job.out.rows) {
    ReadAhead ahead{packed + chunk_bytes, pace};
    unpack_chunk(encoding, packed, std::min<int64_t>(Encoding::kChunkInputs, size - first), chunk, ahead);
    for (int64_t g = 0; (shift || Format::kIsPaired) && g < chunk.num_inputs / kGroup; ++g) {
      UNROLLED(int s = 0; s < kTileStrips; ++s) {
        float* offsets = chunk.offsets[g] + s * kLanes;
        if constexpr (Format::kIsPaired)
          products[g][s] =
              Format::weight_products(chunk.codes[g * kGroup / 4] + s * kStepBytes, Chunk::kStepStride, kGroup / 4);
        else
          store(offsets, fma(load(chunk.scales[g] + s * kLanes), splat(float(shift)), load(offsets)));
      }
    }
    for (int64_t pass = 0, row = 0; pass < num_passes; ++pass) {
      const int64_t num_rows = std::min<int64_t>(block.count - row, Format::kMaxRows);
      with_constant<Format::kMaxRows>(num_rows, [&](auto rows) INLINE_LAMBDA {
        multiply_chunk<Format, kGroup, rows>(chunk, encoding.has_offsets, products, inputs + block.first + row,
                                             sums + row, ahead);
      });
      row += num_rows;
    }
  }
  finish_tile(job, weight, sums, block.first, block.count, tile);
}

template <class Format, int kGroup> void run(ThreadPool& pool, const ProductJob& job) {
  using Input = RowInput<Format, kGroup>;
  const Weight& shape = *job.products[0].weight;
  const int64_t size = shape.padded_inputs(), num_tiles = shape.num_tiles();
  const std::shared_ptr<uint8_t> memory =
      allocate(job.out.rows * ceil_div(size, Encoding::kChunkInputs), sizeof(Input));
  Input* inputs = reinterpret_cast<Input*>(memory.get());
  for_each_input(pool, job, scratch(pool.size(), 2 * size),
                 [&](int64_t row, const Weight& weight, const float* x, float* buffer) {
                   prepare_row<Format, kGroup>(weight, x, buffer, inputs + row, job.out.rows);
                 });
  const std::vector<Product> blocks = row_blocks(job);
  pool.for_each(std::ssize(blocks) * num_tiles, [&](int64_t task, int) {
    const Product& block = blocks[task / num_tiles];
    if constexpr (std::is_same_v<Format, Int8> && Int8Paired::kIsUsed && kGroup == 32) {
      if (block.count > kTileRows) return multiply_block<Int8Paired, kGroup>(job, block, inputs, task % num_tiles);
    }
    multiply_block<Format, kGroup>(job, block, inputs, task % num_tiles);
  });
}

}  // namespace

void run_grouped_products(ThreadPool& pool, const ProductJob& job) {
  const Encoding& encoding = job.products[0].weight->encoding;
  if (encoding.is_float8) return run<Float8, 32>(pool, job);
  if (encoding.is_small())
    return encoding.group_size == 16 ? run<SmallInt, 16>(pool, job) : run<SmallInt, 32>(pool, job);
  return encoding.group_size == 16 ? run<Int8, 16>(pool, job) : run<Int8, 32>(pool, job);
}

}  // namespace whimbrel
