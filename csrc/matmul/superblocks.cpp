// Products with GGUF's K types, whose groups have integer scales under one float for each 256 weights.
//
// Inputs are rounded to int8 with one scale for each 256 too, so a group costs one multiplication beside its products.
// Every kernel here adds the same terms in the same order, so an output has the same bits for any number of rows.
#include "formats/hadamard.h"
#include "formats/superblock.h"
#include "matmul/job.h"

namespace whimbrel {
namespace {

constexpr int kStrips = kParts == 1 ? 2 : 1;  // that a pass takes at once
// Up to this many rows read the packed codes, in pairs. That costs less than unpacking them once for all.
template <class Packed> constexpr int kMaxDirectRows = reg::kHasNarrowSums && !Packed::kHighSpan ? 7 : 3;
constexpr int kMaxRowsInStreams = 2;  // with more, arithmetic is the limit, and streams lose 5% on Zen 3

// What one row brings to one superblock.
struct Input {
  uint8_t words[kSuperblockInputs];
  union {
    float sums[16];      // of each group's rounded inputs; they meet the weights' offsets
    int32_t starts[16];  // of each group's sum; they take off what the codes' zero adds
  };
  float scale;
};

template <class Groups> NOINLINE void round_inputs(const float* x, int zero, Input& out) {
  Vec largest = splat(0), probes = splat(0);  // rounding would hide a NaN
  UNROLLED(int i = 0; i < kSuperblockInputs; i += kLanes) {
    largest = max(abs(load(x + i)), largest);
    probes = probes + load(x + i);
  }
  int8_t* bytes = reinterpret_cast<int8_t*>(out.words);
  out.scale = round_row(x, lane_max(largest), bytes, kSuperblockInputs) + 0 * lane_sum(probes);
  for (int g = 0; g < Groups::kCount; ++g) {
    Vec sums = to_float(load_i8(out.words + g * Groups::kSize));
    if constexpr (Groups::kSize == 32) sums = sums + to_float(load_i8(out.words + g * Groups::kSize + kLanes));
    if constexpr (Groups::kHasOffsets)
      out.sums[g] = lane_sum(sums);
    else
      out.starts[g] = SmallInt::start(sums, zero);
  }
}

template <int kRows, class Source, class Reader>
NOINLINE void multiply(const Source& source, const Input* inputs, TileRow* sums, Reader& ahead) {
  using Groups = typename Source::Groups;
  constexpr int kRunSteps = Groups::kRunInputs / 4;
  Reader reader = ahead;  // a copy stays in registers
  ROLLED(int64_t first = 0; first < kTileStrips; first += kStrips) {
    ScaledSums::Total totals[kRows][kStrips] = {};
    ROLLED(uint64_t unit = 0; unit < kSuperblockInputs; unit += Source::kUnit) {
      UNROLLED(int run = 0; run < Source::kUnit; run += Groups::kRunInputs) {
        const int64_t g = unit / Groups::kSize + run / Groups::kSize;
        const auto codes = source.codes(unit, first);
        Words runs[kRows][kStrips];
        UNROLLED(int step = 0; step < kRunSteps; ++step) {
          UNROLLED(int s = 0; s < kStrips; ++s) {
            if (step % Source::kStepsPerPrefetch == 0) reader.step_one(step * kStrips + s);
            const Words weights = codes(run / 4 + step, s * Source::strip_distance());
            UNROLLED(int r = 0; r < kRows; ++r) {
              const uint8_t* word = inputs[r].words + unit + run + 4 * step;
              if (step > 0)
                runs[r][s] = SmallInt::add_product(runs[r][s], weights, word);
              else if (!Groups::kHasOffsets)
                runs[r][s] = SmallInt::add_product(splat_words(inputs[r].starts[g]), weights, word);
              else
                runs[r][s] = SmallInt::add_product(splat_words(0), weights, word);
            }
          }
        }
        UNROLLED(int s = 0; s < kStrips; ++s) {
          const Words factor = source.group_scale(g, first + s);
          UNROLLED(int r = 0; r < kRows; ++r) totals[r][s] = ScaledSums::add(totals[r][s], runs[r][s], factor);
        }
      }
    }
    UNROLLED(int s = 0; s < kStrips; ++s) {
      Vec offsets[kRows] = {};  // whole numbers below 2^24, so exact
      if constexpr (Groups::kHasOffsets) {
        ROLLED(int64_t g = 0; g < Groups::kCount; ++g) {
          const Vec offset = source.group_offset(g, first + s);
          UNROLLED(int r = 0; r < kRows; ++r) offsets[r] = fma(offset, splat(inputs[r].sums[g]), offsets[r]);
        }
      }
      const Vec scale = source.scale(first + s);
      UNROLLED(int r = 0; r < kRows; ++r) {
        Vec sum = ScaledSums::floats(totals[r][s]) * scale;
        if constexpr (Groups::kHasOffsets) sum = fma(offsets[r], source.offset(first + s), sum);
        float* place = sums[r] + (first + s) * kLanes;
        store(place, fma(sum, splat(inputs[r].scale), load(place)));
      }
    }
  }
  ahead = reader;
}

template <class Packed> void multiply_superblock(const Packed& packed, const Input* inputs, int64_t num_rows,
                                                 TileRow* sums, const uint8_t* first, int64_t pace) {
  int64_t row = 0;
  ReadAhead ahead{packed.bytes + Packed::kBytes, pace};
  if (num_rows > kMaxDirectRows<Packed>) {
    const UnpackedSuperblock<typename Packed::Groups> unpacked(packed, ahead);
    for (; num_rows - row >= 6 && (num_rows - row) / 2 != 4; row += 6)
      multiply<6>(unpacked, inputs + row, sums + row, ahead);
    for (; num_rows - row >= 4; row += 4) multiply<4>(unpacked, inputs + row, sums + row, ahead);
  }
  ReadInStreams streams = num_rows <= kMaxRowsInStreams
                              ? ReadInStreams::of_chunks(first, packed.bytes, Packed::kBytes, pace)
                              : ReadInStreams::continuing(ahead);
  for (; num_rows - row >= 2; row += 2) multiply<2>(packed, inputs + row, sums + row, streams);
  if (row < num_rows) multiply<1>(packed, inputs + row, sums + row, streams);
}

template <class Packed>
void multiply_block(const ProductJob& job, const Product& block, const Input* inputs, int64_t tile) {
  constexpr int kSteps = kSuperblockInputs / 4 * kTileStrips;
  const int64_t num_prefetches = block.count <= kMaxDirectRows<Packed>
                                     ? ceil_div(block.count, 2) * kSteps
                                     : (1 + ceil_div(block.count - 1, 6)) * kSteps / 2;
  const int64_t pace = ceil_div(Packed::kBytes, num_prefetches);
  alignas(64) TileRow sums[kBlockRows];
  std::fill_n(sums[0], block.count * kTileLanes, 0.f);
  const uint8_t *first = block.weight->tile(0), *bytes = block.weight->tile(tile);
  for (int64_t left = block.weight->padded_inputs(); left; left -= kSuperblockInputs) {
    multiply_superblock(Packed{bytes}, inputs + block.first, block.count, sums, first, pace);
    bytes += Packed::kBytes;
    inputs += job.out.rows;
  }
  finish_block(job, block, sums, tile);
}

// Inputs lie superblock by superblock, and within one row by row.
template <class Packed> bool run(ThreadPool& pool, const ProductJob& job) {
  const Weight& shape = *job.products[0].weight;
  if (!Packed::reads(shape.encoding)) return false;
  const int64_t size = shape.padded_inputs(), num_tiles = shape.num_tiles(), num_rows = job.out.rows;
  const std::shared_ptr<uint8_t> memory = allocate(num_rows * (size / kSuperblockInputs), sizeof(Input));
  Input* inputs = reinterpret_cast<Input*>(memory.get());
  for_each_input(
      pool, job, scratch(pool.size(), 2 * size), [&](int64_t row, const Weight& weight, const float* x, float* buffer) {
        x = in_column_order(weight, x, buffer + size);
        for (int64_t i = 0; i < size / kSuperblockInputs; ++i)
          round_inputs<typename Packed::Groups>(x + i * kSuperblockInputs, Packed::kZero, inputs[i * num_rows + row]);
      });
  const std::vector<Product> blocks = row_blocks(job, pool.size());
  pool.for_each(std::ssize(blocks) * num_tiles, [&](int64_t task, int) {
    multiply_block<Packed>(job, blocks[task / num_tiles], inputs, task % num_tiles);
  });
  return true;
}

}  // namespace

bool run_superblock_products(ThreadPool& pool, const ProductJob& job) {
  if (job.products[0].weight->padded_inputs() % kSuperblockInputs) return false;
  return run<Q4K>(pool, job) || run<Q6K>(pool, job) || run<Q5K>(pool, job) || run<Q3K>(pool, job) ||
         run<Q2K>(pool, job);
}

}  // namespace whimbrel
