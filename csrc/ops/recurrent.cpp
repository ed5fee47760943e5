// The layers that carry a state from row to row: a causal convolution, the gated delta rule and Mamba2's scan.
// Each goes token by token, so a sequence gets the same bits wherever it is cut.
#include "ops/row_math.h"

namespace whimbrel {
namespace {

constexpr int32_t kRowBefore = -1, kZeros = -2;
constexpr int64_t kMaxTaps = 16;
constexpr int64_t kChannelsPerTask = 1024;  // a page of each row
constexpr int64_t kBlockRows = 16;          // their queries and keys stay in L1 beside one strip of the state

// The rows at which a sequence starts, and then the number of rows.
std::vector<int64_t> sequence_starts(const States* states, const Tensor& links, int64_t num_rows) {
  require(states && states->data, "a recurrent op needs its states");
  require(links.is_integer && links.rows == num_rows && links.width == 2, "each row needs a source and a target");
  std::vector<int64_t> starts;
  for (int64_t row = 0; row < num_rows; ++row) {
    const int32_t source = links.integers(row)[0], target = links.integers(row)[1];
    require(source >= kZeros && target >= -1 && std::max(source, target) < states->num_slots,
            "a state's slot is out of range");
    if (row == 0 || source != kRowBefore) starts.push_back(row);
  }
  starts.push_back(num_rows);
  return starts;
}

// A slot holds the last taps - 1 inputs, the oldest first.
struct Convolution {
  const Tensor &x, &weight, &bias, &links, &out;
  const States& states;

  template <Activation kActivation>
  void run(int64_t first_row, int64_t end_row, int64_t channel, int64_t count, float* tail) const {
    const int64_t num_taps = weight.rows, last = num_taps - 1;
    const int32_t source = links.integers(first_row)[0];
    const float *window[kMaxTaps], *taps[kMaxTaps];
    for (int64_t tap = 0; tap < num_taps; ++tap) taps[tap] = weight[tap] + channel;
    for (int64_t tap = 0; tap < last; ++tap) {  // copied, since a row may store to the source
      float* copy = tail + tap * kChannelsPerTask;
      if (source >= 0) {
        std::copy_n(states[source] + tap * x.width + channel, count, copy);
      } else {
        std::fill_n(copy, count, 0.f);
      }
      window[tap] = copy;
    }
    for (int64_t row = first_row; row < end_row; ++row) {
      window[last] = x[row] + channel;
      const float* next = x[std::min(row + 1, end_row - 1)] + channel;
      float* y = out[row] + channel;
      for (int64_t i = 0; i < count; i += kLanes) {
        prefetch(next + i);
        Vec sum = bias ? load(bias[0] + channel + i, count - i) : splat(0);
        for (int64_t tap = 0; tap < num_taps; ++tap)
          sum = fma(load(taps[tap] + i, count - i), load(window[tap] + i, count - i), sum);
        store(y + i, activated<kActivation>(sum), count - i);
      }
      std::copy_n(window + 1, last, window);
      if (const int32_t target = links.integers(row)[1]; target >= 0) {
        for (int64_t tap = 0; tap < last; ++tap)
          std::copy_n(window[tap], count, states[target] + tap * x.width + channel);
      }
    }
  }
};

// A strip is 16 columns of one head's state: [key_dim][16]. A lane owns a column, and adds its even and its odd
// rows apart, so that no sum waits for the one before it.

INLINE Vec read_strip(const float* strip, const float* key, int64_t key_dim) {
  Vec sums[2] = {splat(0), splat(0)};
  for (int64_t i = 0; i < key_dim; i += 2) {
    UNROLLED(int j = 0; j < 2; ++j) sums[j] = fma(splat(key[i + j]), load(strip + (i + j) * kLanes), sums[j]);
  }
  return sums[0] + sums[1];
}

// What else a pass over a strip does. The next row's read gives the bits that `read_strip` would.
enum class Ahead { nothing, next_key, next_strip };

struct Reads {
  Vec by_query, by_next_key;
};

// to = decay * from + key x update. `query` is followed by the key, and that by the next row's query and key.
template <Ahead kAhead>
INLINE Reads advance_strip(const float* from, float* to, Vec decay, Vec update, const float* query, int64_t key_dim) {
  const float *key = query + key_dim, *next_key = query + 3 * key_dim;
  Vec by_query[2] = {splat(0), splat(0)}, by_key[2] = {splat(0), splat(0)};
  for (int64_t i = 0; i < key_dim; i += 2) {
    UNROLLED(int j = 0; j < 2; ++j) {
      const Vec state = fma(splat(key[i + j]), update, decay * load(from + (i + j) * kLanes));
      store(to + (i + j) * kLanes, state);
      by_query[j] = fma(splat(query[i + j]), state, by_query[j]);
      if constexpr (kAhead == Ahead::next_key) by_key[j] = fma(splat(next_key[i + j]), state, by_key[j]);
      if constexpr (kAhead == Ahead::next_strip) prefetch(from + (key_dim + i + j) * kLanes);
    }
  }
  return {by_query[0] + by_query[1], by_key[0] + by_key[1]};
}

void copy_with_length(const float* x, float* out, int64_t size, float length) {
  Vec squares = splat(0);
  for (int64_t i = 0; i < size; i += kLanes) squares = fma(load(x + i, size - i), load(x + i, size - i), squares);
  const Vec scale = splat(length / std::sqrt(lane_sum(squares) + 1e-6f));
  for (int64_t i = 0; i < size; i += kLanes) store(out + i, load(x + i, size - i) * scale, size - i);
}

float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

// The delta rule if it has strengths, else Mamba2's. A slot is [head][strip][key_dim][16].
struct Scan {
  const Tensor &queries, &keys, &values, &steps, &strengths, &constants, &links, &out;
  const States& states;
  int64_t key_dim, value_dim;

  struct Block {
    float* vectors;  // [row][query, key]
    float decays[kBlockRows], gains[kBlockRows];
  };

  int64_t num_strips() const { return ceil_div(value_dim, kLanes); }
  int64_t strip_floats() const { return key_dim * kLanes; }
  int64_t scratch_floats() const { return num_strips() * strip_floats() + 2 * kBlockRows * key_dim; }

  void run(int64_t first_row, int64_t end_row, int64_t head, int64_t first_strip, int64_t end_strip,
           float* scratch) const {
    Block block{scratch + num_strips() * strip_floats()};
    int32_t slot = links.integers(first_row)[0];  // that holds the state so far; below 0, the scratch does
    if (slot < 0) std::fill(scratch + first_strip * strip_floats(), scratch + end_strip * strip_floats(), 0.f);
    for (int64_t start = first_row; start < end_row; start += kBlockRows) {
      const int64_t end = std::min(start + kBlockRows, end_row);
      prepare(block, start, end, head);
      for (int64_t strip = first_strip; strip < end_strip; ++strip) {
        if (strengths) {
          run_strip<true>(block, start, end, head, strip, slot, scratch);
        } else {
          run_strip<false>(block, start, end, head, strip, slot, scratch);
        }
      }
      slot = links.integers(end - 1)[1];
    }
  }

  void prepare(Block& block, int64_t start, int64_t end, int64_t head) const {
    const int64_t heads_per_key = steps.width / (keys.width / key_dim), column = head / heads_per_key * key_dim;
    for (int64_t row = start; row < end; ++row) {
      float *query = block.vectors + (row - start) * 2 * key_dim, *key = query + key_dim;
      const float step = softplus(steps[row][head] + constants[1][head]);
      block.decays[row - start] = std::exp(step * constants[0][head]);
      if (strengths) {
        copy_with_length(queries[row] + column, query, key_dim, 1 / std::sqrt(float(key_dim)));
        copy_with_length(keys[row] + column, key, key_dim, 1);
        block.gains[row - start] = 1 / (1 + std::exp(-strengths[row][head]));
      } else {
        std::copy_n(queries[row] + column, key_dim, query);
        std::copy_n(keys[row] + column, key_dim, key);
        block.gains[row - start] = step;
      }
      if (row + kBlockRows < keys.rows) {
        prefetch(queries[row + kBlockRows] + column, key_dim);
        prefetch(keys[row + kBlockRows] + column, key_dim);
        prefetch(values[row + kBlockRows] + head * value_dim, value_dim);
      }
    }
  }

  template <bool kIsDelta> NOINLINE void run_strip(const Block& block, int64_t start, int64_t end, int64_t head,
                                                   int64_t strip, int32_t slot, float* scratch) const {
    const auto strip_in = [&](int32_t place) {
      return (place < 0 ? scratch : states[place] + head * num_strips() * strip_floats()) + strip * strip_floats();
    };
    const int64_t column = head * value_dim + strip * kLanes, count = value_dim - strip * kLanes;
    const float* from = strip_in(slot);
    Reads reads{};
    if constexpr (kIsDelta) reads.by_next_key = read_strip(from, block.vectors + key_dim, key_dim);
    for (int64_t row = start; row < end; ++row) {
      const float* query = block.vectors + (row - start) * 2 * key_dim;
      const Vec value = load(values[row] + column, count), decay = splat(block.decays[row - start]);
      const Vec update = splat(block.gains[row - start]) * (kIsDelta ? value - decay * reads.by_next_key : value);
      float* to = strip_in(links.integers(row)[1]);
      if (row + 1 == end) {
        reads = advance_strip<Ahead::next_strip>(from, to, decay, update, query, key_dim);
      } else {
        reads = advance_strip<(kIsDelta ? Ahead::next_key : Ahead::nothing)>(from, to, decay, update, query, key_dim);
      }
      const Vec y = kIsDelta ? reads.by_query : fma(splat(constants[2][head]), value, reads.by_query);
      store(out[row] + column, y, count);
      from = to;
    }
  }
};

}  // namespace

Tensor convolve(ThreadPool& pool, const Tensor& x, const Tensor& weight, const Tensor& bias, Activation activation,
                const States* states, const Tensor& links) {
  const std::vector<int64_t> starts = sequence_starts(states, links, x.rows);
  require(x.holds_floats() && weight.holds_floats(weight.rows, x.width) && (!bias || bias.holds_floats(1, x.width)),
          "a convolution's weights do not fit its input");
  require(2 <= weight.rows && weight.rows <= kMaxTaps, "a convolution has 2 to 16 taps");
  require(states->num_floats == (weight.rows - 1) * x.width, "the states do not fit the convolution");
  require(activation == Activation::none || activation == Activation::silu, "a convolution ends in SiLU or nothing");
  const Tensor out = Tensor::empty(x.rows, x.width), tails = scratch(pool.size(), weight.rows * kChannelsPerTask);
  const Convolution convolution{x, weight, bias, links, out, *states};
  const int64_t num_sequences = int64_t(starts.size()) - 1;
  const auto run =
      activation == Activation::silu ? &Convolution::run<Activation::silu> : &Convolution::run<Activation::none>;
  pool.for_each(ceil_div(x.width, kChannelsPerTask) * num_sequences, [&](int64_t task, int thread) {
    const int64_t sequence = task % num_sequences, channel = task / num_sequences * kChannelsPerTask;
    const int64_t count = std::min(kChannelsPerTask, x.width - channel);
    (convolution.*run)(starts[sequence], starts[sequence + 1], channel, count, tails[thread]);
  });
  return out;
}

Tensor scan(ThreadPool& pool, const Tensor& queries, const Tensor& keys, const Tensor& values, const Tensor& steps,
            const Tensor& strengths, const Tensor& constants, int64_t key_dim, const States* states,
            const Tensor& links) {
  const int64_t num_rows = values.rows, num_heads = steps.width;
  const std::vector<int64_t> starts = sequence_starts(states, links, num_rows);
  require(values.holds_floats() && keys.holds_floats() && steps.holds_floats() && keys.rows == num_rows &&
              steps.rows == num_rows && queries.holds_floats(num_rows, keys.width) &&
              (!strengths || strengths.holds_floats(num_rows, num_heads)) &&
              constants.holds_floats(strengths ? 2 : 3, num_heads),
          "the operands of a scan do not fit");
  require(key_dim > 0 && key_dim % 2 == 0 && keys.width % key_dim == 0 && num_heads % (keys.width / key_dim) == 0 &&
              values.width % num_heads == 0,
          "the heads of a scan do not fit");
  const Tensor out = Tensor::empty(num_rows, values.width);
  const Scan scan{
      queries, keys, values, steps, strengths, constants, links, out, *states, key_dim, values.width / num_heads};
  const int64_t num_strips = scan.num_strips();
  require(states->num_floats == double(num_heads) * num_strips * scan.strip_floats(), "the states do not fit the scan");
  const Tensor memory = scratch(pool.size(), scan.scratch_floats());
  // Each part of a head prepares the queries and keys again, so heads are cut only if threads would be idle.
  const int64_t num_parts = std::min(num_strips, ceil_div(2 * pool.size(), num_heads));
  const int64_t num_sequences = int64_t(starts.size()) - 1;
  pool.for_each(num_heads * num_parts * num_sequences, [&](int64_t task, int thread) {
    const int64_t sequence = task % num_sequences, part = task / num_sequences % num_parts;
    const int64_t head = task / num_sequences / num_parts;
    scan.run(starts[sequence], starts[sequence + 1], head, num_strips * part / num_parts,
             num_strips * (part + 1) / num_parts, memory[thread]);
  });
  return out;
}

}  // namespace whimbrel
