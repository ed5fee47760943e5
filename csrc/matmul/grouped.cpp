// Products with a checkpoint's own quantized weights.
//
// Inputs are rounded to int8 with a scale for each group, or as in runs.h. A group's sum is an exact integer, and
// groups are added as floats in their order, so an output has the same bits whatever the number of rows.
#include "formats/grouped.h"

#include "matmul/job.h"
#include "matmul/runs.h"

namespace whimbrel {
namespace {

// What one row brings to one group.
template <class Format, int kGroup> struct GroupInput {
  static constexpr int kNumRuns = Format::kRunInputs ? kGroup / Format::kRunInputs : 0;
  uint8_t words[kGroup * Format::kInputBytes + kNumRuns * sizeof(Run)];
  float scale, sum;  // `sum` is of the rounded inputs, and meets the weights' offset
  int32_t start;     // of the integer sum: it takes off what the codes' bias adds
};

template <class Format, int kGroup> using RowInput = GroupInput<Format, kGroup>[Encoding::kChunkInputs / kGroup];

// What the kernel takes off each code. Narrow sums need it near the codes' middle, even if that is not their zero.
template <class Format> int centre_of(const Encoding& encoding) {
  if constexpr (std::is_same_v<Format, Int8>) return Int8::kZero;
  return reg::kHasNarrowSums && encoding.bits() > 4 ? 1 << (encoding.bits() - 1) : encoding.bias;
}

// Each stage goes over all the groups, since one group alone is a long chain of steps that wait for each other.
template <class Format, int kGroup>
void round_groups(const float* x, int64_t num_groups, int centre, RowInput<Format, kGroup>& out) {
  constexpr int kVecs = kGroup / kLanes;
  float largest[kLanes] = {}, inverses[kLanes], lows[kLanes], highs[kLanes];
  Vec probes = splat(0);  // rounding would hide a NaN
  for (int64_t g = 0; g < num_groups; ++g) {
    const Vec first = load(x + g * kGroup), last = load(x + g * kGroup + (kVecs - 1) * kLanes);
    largest[g] = lane_max(max(abs(first), abs(last)));
    probes = probes + (first - last);
  }
  store(inverses, if_less(splat(1e-30f), load(largest), splat(127) / load(largest), splat(0)));
  for (int64_t g = 0; g < num_groups; ++g) {
    int8_t* bytes = reinterpret_cast<int8_t*>(out[g].words);
    Vec sums = splat(0);
    UNROLLED(int v = 0; v < kGroup; v += kLanes) {
      const Vec scaled = load(x + g * kGroup + v) * splat(inverses[g]), units = to_float(to_words(scaled));
      store_rounded(bytes + v, scaled);
      sums = v ? sums + units : units;
    }
    sums = sum_by_half(sums);
    lows[g] = first_lane(sums), highs[g] = first_lane(swap_lanes<2>(sums));
  }
  for (int64_t g = 0; g < num_groups; ++g) {
    const int32_t low = int32_t(lows[g]), high = int32_t(highs[g]);
    out[g].scale = largest[g] * (1.f / 127);
    out[g].sum = out[g].scale * (lows[g] + highs[g]);
    out[g].start = int32_t(-centre * (uint32_t(low) + uint32_t(high)));
    if constexpr (std::is_same_v<Format, SmallInt> && reg::kHasNarrowSums)
      out[g].start = int32_t((-centre * uint32_t(low) & 0xFFFF) | -centre * uint32_t(high) << 16);
  }
  out[0].scale += 0 * lane_sum(probes);
}

// The same for a format that goes in runs, whose groups share one scale.
template <class Format, int kGroup> void round_runs(const float* x, int64_t num_groups, RowInput<Format, kGroup>& out) {
  constexpr int kNumRuns = kGroup / Format::kRunInputs, kWhole = Encoding::kChunkInputs;
  const int64_t size = num_groups * kGroup;
  float steps[kWhole];
  alignas(Run) int8_t rounded[kWhole + kWhole / Format::kRunInputs * sizeof(Run)];
  Vec probes = splat(0);  // rounding would hide a NaN
  for (int64_t i = 0; i < size; i += kLanes) probes = probes + load(x + i);
  const float scale = round_in_runs<Format>(x, steps, rounded, size) + 0 * lane_sum(probes);
  const Run* runs = reinterpret_cast<const Run*>(rounded + size);
  for (int64_t g = 0; g < num_groups; ++g, runs += kNumRuns) {
    std::memcpy(out[g].words, rounded + g * kGroup, kGroup);
    std::memcpy(out[g].words + kGroup, runs, kNumRuns * sizeof(Run));
    int32_t starts = 0;  // none has wrapped around, since a zero is no larger than a weight
    UNROLLED(int i = 0; i < kNumRuns; ++i)
      starts += int16_t(runs[i].start) * int16_t(runs[i].factors) + (runs[i].start >> 16) * (runs[i].factors >> 16);
    out[g].scale = scale, out[g].sum = scale * float(starts / -Format::kZero), out[g].start = 0;
  }
}

// Inputs lie chunk by chunk, and within a chunk row by row.
template <class Format, int kGroup>
void prepare_row(const Weight& weight, const float* x, float* buffer, RowInput<Format, kGroup>* out, int64_t num_rows) {
  const int64_t size = weight.padded_inputs();
  x = in_column_order(weight, x, buffer + size);
  for (int64_t first = 0; first < size; first += Encoding::kChunkInputs, out += num_rows) {
    const int64_t num_groups = std::min<int64_t>(Encoding::kChunkInputs, size - first) / kGroup;
    if constexpr (Format::kRunInputs) {
      round_runs<Format, kGroup>(x + first, num_groups, *out);
    } else if constexpr (kIsInteger<Format>) {
      round_groups<Format, kGroup>(x + first, num_groups, centre_of<Format>(weight.encoding), *out);
    } else {
      for (int64_t g = 0; g < num_groups; ++g) {
        std::memcpy((*out)[g].words, x + first + g * kGroup, 4 * kGroup);
        (*out)[g].scale = 1, (*out)[g].sum = 0;
      }
    }
  }
}

// With 16 registers, six rows leave none for the scales: on Zen 1 they are an eighth slower than four.
template <class Format> constexpr int kMaxRows = reg::kAccumulators > 12 ? Format::kMaxRows : 4;
// Up to this many rows each read the packed codes, which costs less than unpacking them once for all.
constexpr int64_t kMaxDirectRows = 2;
constexpr int kMaxRowsInStreams = 3;  // with more, arithmetic is the limit

template <class Format> INLINE Vec float_sum(typename Format::Sum run) {
  if constexpr (std::is_same_v<Format, SmallInt>)
    return to_float(Format::widened(run));
  else if constexpr (kIsInteger<Format>)
    return to_float(run);
  else
    return run;
}

// Adds the sums of group g, from strip `first` on, to the outputs' sums.
template <class Format, int kRows, int kStrips, class Input>
INLINE void add_group(const typename Format::Sum (&runs)[kRows][kStrips], const Chunk& chunk, bool has_offsets,
                      const Input* inputs, int64_t g, int first, TileRow* sums) {
  const auto add = [&](auto with_offsets) INLINE_LAMBDA {
    UNROLLED(int r = 0; r < kRows; ++r) {
      const Vec input_scale = splat(inputs[r][g].scale), input_sum = splat(inputs[r][g].sum);
      UNROLLED(int s = 0; s < kStrips; ++s) {
        const int lane = (first + s) * kLanes;
        Vec sum = fma(float_sum<Format>(runs[r][s]), load(chunk.scales[g] + lane) * input_scale, load(sums[r] + lane));
        if constexpr (with_offsets) sum = fma(load(chunk.offsets[g] + lane), input_sum, sum);
        store(sums[r] + lane, sum);
      }
    }
  };
  has_offsets ? add(std::true_type{}) : add(std::false_type{});
}

template <class Format, int kGroup, int kRows, class Input, class Reader>
NOINLINE void multiply_bytes(const Chunk& chunk, const uint8_t* codes, const Input* inputs, TileRow* sums,
                             Reader& ahead) {
  constexpr int kStrips = strips_beside<Format>(kRows), kSteps = kGroup / 4;
  const bool has_offsets = chunk.encoding.has_offsets;
  Reader reader = ahead;  // a copy stays in registers
  for (int64_t g = 0, num_groups = chunk.num_inputs / kGroup; g < num_groups; ++g, codes += kSteps * kChunkStepBytes) {
    ROLLED(int first = 0; first < kTileStrips; first += kStrips) {
      typename Format::Sum runs[kRows][kStrips];
      UNROLLED(int r = 0; r < kRows; ++r)
        UNROLLED(int s = 0; s < kStrips; ++s) {
          if constexpr (!kIsInteger<Format>)
            runs[r][s] = splat(0);
          else
            runs[r][s] = splat_words(Format::kRunInputs ? 0 : inputs[r][g].start);
        }
      accumulate_runs<Format>(
          runs, inputs[0][g].words, sizeof(Input),
          [&](int s) INLINE_LAMBDA { return codes + (first + s) * kStepBytes; }, kChunkStepBytes,
          std::integral_constant<int, kSteps>{},
          [&](uint64_t offset) INLINE_LAMBDA { reader.template step<kStrips>(offset / kChunkStepBytes); });
      add_group<Format>(runs, chunk, has_offsets, inputs, g, first, sums);
    }
  }
  ahead = reader;
}

template <class Format, int kGroup, class Input, class Codes>
NOINLINE void multiply_packed(const Chunk& chunk, const Codes& start, const Input* input, TileRow* sums,
                              ReadInStreams& ahead) {
  const bool has_offsets = chunk.encoding.has_offsets;
  constexpr int kRunInputs = Format::kRunInputs ? Format::kRunInputs : kGroup;
  Codes codes = start;
  ReadInStreams reader = ahead;
  for (int64_t g = 0, num_groups = chunk.num_inputs / kGroup; g < num_groups; ++g) {
    const uint8_t* words = input[0][g].words;
    [[maybe_unused]] const Run* run = reinterpret_cast<const Run*>(words + kGroup);
    Words totals[1][kTileStrips] = {};
    ROLLED(int first = 0; first < kGroup; first += kRunInputs, ++run) {
      Words runs[kTileStrips];
      UNROLLED(int s = 0; s < kTileStrips; ++s)
        runs[s] = splat_words(Format::kRunInputs ? run->start : input[0][g].start);
      ROLLED(int done = 0; done < kRunInputs / 4; done += Codes::kSteps, words += Codes::kSteps * 4) {
        codes.next([&](int step, int s, Words bytes) INLINE_LAMBDA {
          reader.step_one(s);
          runs[s] = Format::add_product(runs[s], Format::weights(bytes, 0), words + 4 * step);
        });
      }
      UNROLLED(int s = 0; s < kTileStrips; ++s) {
        if constexpr (Format::kRunInputs)
          totals[0][s] = Format::widened(totals[0][s], runs[s], splat_words(run->factors));
        else
          totals[0][s] = runs[s];
      }
    }
    add_group<Format>(totals, chunk, has_offsets, input, g, 0, sums);
  }
  ahead = reader;
}

// If codes are centred on something other than their zero, the offsets make up for it.
void shift_offsets(Chunk& chunk, int64_t num_groups, int shift) {
  for (int64_t g = 0; g < num_groups; ++g) {
    for (int lane = 0; lane < kTileLanes; lane += kLanes) {
      float* offsets = chunk.offsets[g] + lane;
      store(offsets, fma(load(chunk.scales[g] + lane), splat(float(shift)), load(offsets)));
    }
  }
}

// Where a chunk lies. The passes over it read as many bytes ahead between them.
struct Place {
  const uint8_t *first, *now;
  int64_t num_bytes, whole_bytes;
};

template <class Format, int kGroup, class Input>
void multiply_chunk(const Chunk& chunk, const Input* inputs, int64_t num_rows, TileRow* sums, const Place& place) {
  const bool is_packed = chunk.encoding.bits() < 8;
  const auto pace_of = [&](int64_t num_passes) {
    return int32_t(place.num_bytes - 1) / int32_t(num_passes * kTileStrips * chunk.num_inputs / 4) + 1;
  };
  const auto in_streams = [&](int64_t num_passes) {
    return ReadInStreams::of_chunks(place.first, place.now, place.whole_bytes, pace_of(num_passes));
  };
  if constexpr (kIsInteger<Format>) {
    if (is_packed && num_rows <= kMaxDirectRows) {
      ReadInStreams ahead = in_streams(num_rows);
      const auto multiply = [&](const auto& codes) {
        for (int64_t row = 0; row < num_rows; ++row)
          multiply_packed<Format, kGroup>(chunk, codes, inputs + row, sums + row, ahead);
      };
      if constexpr (std::is_same_v<Format, Int8>)
        return multiply(CodeReader<true, false, 4>(chunk));  // only a table makes wide levels of narrow codes
      else
        return with_code_reader<4>(chunk, multiply);
    }
  }
  ReadAhead ahead{place.now + place.whole_bytes, pace_of(is_packed + ceil_div(num_rows, kMaxRows<Format>))};
  alignas(64) CodeBytes buffer;
  const uint8_t* codes = unpack_codes(chunk, buffer, ahead);
  for (int64_t row = 0; row < num_rows; row += kMaxRows<Format>) {
    with_constant<kMaxRows<Format>>(num_rows - row, [&](auto rows) INLINE_LAMBDA {
      if constexpr (rows > kMaxRowsInStreams) {
        multiply_bytes<Format, kGroup, rows>(chunk, codes, inputs + row, sums + row, ahead);
      } else {  // the last pass
        ReadInStreams streams = row || is_packed ? ReadInStreams::continuing(ahead) : in_streams(1);
        multiply_bytes<Format, kGroup, rows>(chunk, codes, inputs + row, sums + row, streams);
      }
    });
  }
}

template <class Format, int kGroup, class Input>
void multiply_block(const ProductJob& job, const Product& block, const Input* inputs, int64_t tile) {
  constexpr int64_t kWhole = Encoding::kChunkInputs;
  const Weight& weight = *block.weight;
  const Encoding& encoding = weight.encoding;
  const int shift = std::is_same_v<Format, SmallInt> ? centre_of<Format>(encoding) - encoding.bias : 0;
  const int64_t size = weight.padded_inputs(), distance = encoding.chunk_bytes(kWhole);
  const uint8_t *origin = weight.tile(0), *packed = weight.tile(tile);
  alignas(64) TileRow sums[kBlockRows];
  std::fill_n(sums[0], block.count * kTileLanes, 0.f);
  for (int64_t first = 0; first < size; first += kWhole, packed += distance, inputs += job.out.rows) {
    Chunk chunk(encoding, packed, std::min(kWhole, size - first));
    if (shift) shift_offsets(chunk, chunk.num_inputs / kGroup, shift);
    const int64_t num_bytes = chunk.num_inputs == kWhole ? distance : encoding.chunk_bytes(chunk.num_inputs);
    multiply_chunk<Format, kGroup>(chunk, inputs + block.first, block.count, sums,
                                   {origin, packed, num_bytes, distance});
  }
  finish_block(job, block, sums, tile);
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
  const std::vector<Product> blocks = row_blocks(job, pool.size());
  pool.for_each(std::ssize(blocks) * num_tiles, [&](int64_t task, int) {
    multiply_block<Format, kGroup>(job, blocks[task / num_tiles], inputs, task % num_tiles);
  });
}

}  // namespace

void run_grouped_products(ThreadPool& pool, const ProductJob& job) {
  if (run_superblock_products(pool, job)) return;
  const Encoding& encoding = job.products[0].weight->encoding;
  if (encoding.is_float8) return run<Float8, 32>(pool, job);
  if (encoding.is_small())
    return encoding.group_size == 16 ? run<SmallInt, 16>(pool, job) : run<SmallInt, 32>(pool, job);
  return encoding.group_size == 16 ? run<Int8, 16>(pool, job) : run<Int8, 32>(pool, job);
}

}  // namespace whimbrel
