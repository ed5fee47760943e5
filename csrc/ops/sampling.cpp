// Choose tokens and score them, without ever sorting the vocabulary.
#include <bit>
#include <cmath>

#include "ops/ops.h"
#include "simd/vec.h"

namespace whimbrel {
namespace {

constexpr float kMinusInfinity = -INFINITY;
constexpr int64_t kRun = 256;  // weights are summed a run at a time, which keeps float sums accurate

float largest_of(const float* x, int64_t size) {
  Vec top = splat(kMinusInfinity);
  for (int64_t i = 0; i < size; i += kLanes) top = max(load(x + i, size - i, kMinusInfinity), top);
  return lane_max(top);
}

// weights = exp((x - top) / temperature), so the likeliest token has weight 1.
void weigh(const float* x, int64_t size, float top, double temperature, float* weights) {
  const Vec factor = splat(float(std::min(kLog2E / temperature, 1e38)));
  for (int64_t i = 0; i < size; i += kLanes)
    store(weights + i, exp2((load(x + i, size - i) - splat(top)) * factor), size - i);
}

double mass_from(const float* weights, int64_t size, float floor) {
  double mass = 0;
  for (int64_t run = 0; run < size; run += kRun) {
    Vec sum = splat(0);
    for (int64_t i = run; i < std::min(size, run + kRun); i += kLanes) {
      const Vec weight = load(weights + i, size - i);
      sum = sum + if_less(weight, splat(floor), splat(0), weight);
    }
    mass += lane_sum(sum);
  }
  return mass;
}

// The weight of the last token that top_p keeps, by bisection on the bits of a float.
float nucleus_floor(const float* weights, int64_t size, float top_p, float* heavy) {
  const double total = mass_from(weights, size, 0), wanted = top_p * total;
  // Tokens lighter than this cannot add up to what top_p leaves out, and there are usually few others.
  const float light = float(0.5 * (total - wanted) / double(size));
  int64_t num_heavy = 0;
  for (int64_t i = 0; i < size; i += kLanes) {
    for (uint32_t bits = greater(load(weights + i, size - i), splat(light)); bits; bits &= bits - 1) {
      heavy[num_heavy++] = weights[i + std::countr_zero(bits)];
    }
  }
  uint32_t low = std::bit_cast<uint32_t>(light), high = std::bit_cast<uint32_t>(1.f);
  while (low < high) {
    const uint32_t middle = low + (high - low + 1) / 2;
    if (mass_from(heavy, num_heavy, std::bit_cast<float>(middle)) >= wanted)
      low = middle;
    else
      high = middle - 1;
  }
  return std::bit_cast<float>(low);
}

// Walks the weights that reach `floor`, in order, to the given share of their mass.
int64_t pick(const float* weights, int64_t size, float floor, double uniform) {
  double left = uniform * mass_from(weights, size, floor);
  int64_t run = 0;
  for (int64_t next = 0; next < size; next += kRun) {
    const double mass = mass_from(weights + next, std::min(kRun, size - next), floor);
    if (mass > 0) run = next;
    if (left < mass) break;
    left -= mass;
  }
  int64_t chosen = -1;
  for (int64_t i = run; i < std::min(size, run + kRun) && left >= 0; ++i) {
    if (weights[i] >= floor && weights[i] > 0) chosen = i, left -= weights[i];
  }
  return chosen;
}

const float* edited(const float* logits, int64_t size, const SamplingRow& draw, float* copy) {
  if (draw.repeated_ids.empty() && draw.bias_ids.empty() && draw.mask.empty()) return logits;
  std::copy_n(logits, size, copy);
  for (int32_t id : draw.repeated_ids)
    copy[id] = copy[id] > 0 ? copy[id] / draw.repetition_penalty : copy[id] * draw.repetition_penalty;
  for (size_t i = 0; i < draw.bias_ids.size(); ++i) copy[draw.bias_ids[i]] += draw.biases[i];
  for (int64_t first = 0; first < size && !draw.mask.empty(); first += 32) {
    const uint32_t allowed = draw.mask[first / 32];
    if (allowed == 0)
      std::fill_n(copy + first, 32, kMinusInfinity);  // the scratch row has room past its end
    else
      for (uint32_t bits = ~allowed; bits; bits &= bits - 1) copy[first + std::countr_zero(bits)] = kMinusInfinity;
  }
  return copy;
}

int32_t choose(const float* logits, int64_t size, const SamplingRow& draw, float* weights, float* spare) {
  logits = edited(logits, size, draw, weights);
  const int64_t top_k = draw.temperature == 0 || draw.top_p == 0 ? 1 : draw.top_k < size ? draw.top_k : 0;
  std::vector<Candidate> best;
  if (top_k) {
    find_largest(logits, size, top_k, best);
    std::sort(best.begin(), best.end(), [](Candidate a, Candidate b) { return a.id < b.id; });
    for (size_t i = 0; i < best.size(); ++i) weights[i] = best[i].value;
    logits = weights, size = std::ssize(best);
  }
  const float top = largest_of(logits, size);
  if (!std::isfinite(top)) return -1;
  if (top_k == 1) return best[0].id;
  weigh(logits, size, top, draw.temperature, weights);
  const float floor = std::max(draw.min_p, draw.top_p < 1 ? nucleus_floor(weights, size, draw.top_p, spare) : 0);
  const int64_t chosen = pick(weights, size, floor, draw.uniform);
  return top_k && chosen >= 0 ? best[chosen].id : int32_t(chosen);
}

bool all_below(std::span<const int32_t> ids, int64_t end) {
  return std::all_of(ids.begin(), ids.end(), [&](int32_t id) { return 0 <= id && id < end; });
}

}  // namespace

// One pass, in which the bar rises as candidates are found. Of equal values the first wins; NaN never does.
void find_largest(const float* values, int64_t size, int64_t count, std::vector<Candidate>& best) {
  const auto is_better = [](Candidate a, Candidate b) {
    return a.value > b.value || (a.value == b.value && a.id < b.id);
  };
  Vec bar = splat(kMinusInfinity);
  best.clear();
  count = std::min(count, size);
  if (count <= 0) return;
  best.reserve(2 * count + kLanes);
  for (int64_t i = 0; i < size; i += kLanes) {
    uint32_t bits = greater(load(values + i, size - i, kMinusInfinity), bar);
    if (!bits) [[likely]]
      continue;
    for (; bits; bits &= bits - 1)
      best.push_back({values[i + std::countr_zero(bits)], int32_t(i + std::countr_zero(bits))});
    if (std::ssize(best) < 2 * count) continue;
    std::nth_element(best.begin(), best.begin() + count - 1, best.end(), is_better);
    best.resize(count);
    bar = splat(best.back().value);
  }
  std::sort(best.begin(), best.end(), is_better);
  best.resize(std::min(count, int64_t(best.size())));
}

std::vector<int32_t> sample(ThreadPool& pool, const Tensor& logits, std::span<const int32_t> rows,
                            std::span<const SamplingRow> draws) {
  const int64_t size = logits.width;
  require(logits.holds_floats() && rows.size() == draws.size() && all_below(rows, logits.rows),
          "a row to sample is out of range");
  for (const SamplingRow& draw : draws) {
    require(draw.temperature >= 0 && draw.top_k >= 0 && draw.top_p >= 0 && draw.min_p <= 1,
            "a sampling value is out of range");
    require(all_below(draw.repeated_ids, size) && all_below(draw.bias_ids, size) &&
                draw.bias_ids.size() == draw.biases.size(),
            "a token to penalize is outside the vocabulary");
    require(draw.mask.empty() || 32 * std::ssize(draw.mask) >= size, "a mask is shorter than the vocabulary");
  }
  const Tensor buffers = scratch(2 * pool.size(), size);
  std::vector<int32_t> tokens(rows.size());
  pool.for_each(std::ssize(rows), [&](int64_t i, int thread) {
    tokens[i] = choose(logits[rows[i]], size, draws[i], buffers[2 * thread], buffers[2 * thread + 1]);
  });
  return tokens;
}

Tensor score(ThreadPool& pool, const Tensor& logits, std::span<const int32_t> rows, const Tensor& ids, float floor) {
  const int64_t size = logits.width;
  require(logits.holds_floats() && ids.rows == std::ssize(rows) && all_below(rows, logits.rows),
          "a row to score is out of range");
  require(ids && ids.holds_indices(0, size), "a token to score is outside the vocabulary");
  const Tensor buffers = scratch(pool.size(), size), logprobs = Tensor::empty(ids.rows, ids.width);
  pool.for_each(ids.rows, [&](int64_t i, int thread) {
    const float* x = logits[rows[i]];
    const float top = largest_of(x, size);
    weigh(x, size, top, 1, buffers[thread]);
    const float log_total = float(std::log(mass_from(buffers[thread], size, 0)));
    std::vector<Candidate> best;
    find_largest(x, size, ids.width - 1, best);
    for (size_t rank = 0; rank < best.size(); ++rank) ids.integers(i)[rank + 1] = best[rank].id;
    for (int64_t j = 0; j < ids.width; ++j) {
      const float logprob = x[ids.integers(i)[j]] - top - log_total;
      logprobs[i][j] = j <= std::ssize(best) && logprob > floor && logprob <= 0 ? logprob : floor;
    }
  });
  return logprobs;
}

}  // namespace whimbrel
