// Choose each row's experts, and their shares.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "ops/ops.h"

namespace whimbrel {
namespace {

float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

void write_top_ids(const float* scores, int64_t size, int64_t count, int32_t* ids) {
  std::vector<Candidate> best;
  find_largest(scores, size, count, best);
  for (int64_t rank = 0; rank < count; ++rank) ids[rank] = rank < std::ssize(best) ? best[rank].id : 0;
}

// A group counts for the sum of its two best scores. Those of all but the best groups become -infinity.
void keep_best_groups(std::vector<float>& scores, int64_t num_groups, int64_t top_groups) {
  const int64_t size = std::ssize(scores) / num_groups;
  std::vector<float> sums(num_groups), kept(scores.size(), -INFINITY);
  std::vector<Candidate> best;
  for (int64_t group = 0; group < num_groups; ++group) {
    best.clear();
    find_largest(&scores[group * size], size, std::min<int64_t>(size, 2), best);
    for (const Candidate& expert : best) sums[group] += expert.value;
  }
  best.clear();
  find_largest(sums.data(), num_groups, top_groups, best);
  for (const Candidate& group : best) std::copy_n(&scores[group.id * size], size, &kept[group.id * size]);
  scores = std::move(kept);
}

}  // namespace

Tensor top_ids(ThreadPool& pool, const Tensor& logits, int64_t count) {
  require(logits.holds_floats() && 0 < count && count <= logits.width, "more experts are asked for than there are");
  const Tensor ids = Tensor::empty(logits.rows, count, true);
  pool.for_each_row(logits.rows, 16 * logits.width,
                    [&](int64_t row, int) { write_top_ids(logits[row], logits.width, count, ids.integers(row)); });
  return ids;
}

Tensor softmax_shares(ThreadPool& pool, const Tensor& logits, const Tensor& ids, bool renormalize) {
  require(logits.holds_floats() && ids && ids.rows == logits.rows && ids.holds_indices(0, logits.width),
          "an expert's id is out of range");
  const Tensor shares = Tensor::empty(ids.rows, ids.width);
  pool.for_each_row(ids.rows, 4 * logits.width, [&](int64_t row, int) {
    const float* x = logits[row];
    const float largest = *std::max_element(x, x + logits.width);
    float total = 0;
    for (int64_t rank = 0; rank < ids.width; ++rank)
      total += shares[row][rank] = std::exp(x[ids.integers(row)[rank]] - largest);
    if (!renormalize)
      total = std::accumulate(x, x + logits.width, 0.f,
                              [&](float sum, float logit) { return sum + std::exp(logit - largest); });
    for (int64_t rank = 0; rank < ids.width; ++rank) shares[row][rank] /= total;
  });
  return shares;
}

Tensor sigmoid_ids(ThreadPool& pool, const Tensor& logits, const Tensor& bias, int64_t count, int64_t num_groups,
                   int64_t top_groups) {
  require(logits.holds_floats() && bias.holds_floats(1, logits.width), "a router's bias does not fit its logits");
  require(0 < top_groups && top_groups <= num_groups && logits.width % num_groups == 0,
          "the experts do not fill their groups");
  require(0 < count && count <= logits.width / num_groups * top_groups, "more experts are asked for than there are");
  const Tensor ids = Tensor::empty(logits.rows, count, true);
  pool.for_each_row(logits.rows, 32 * logits.width, [&](int64_t row, int) {
    std::vector<float> scores(logits.width);
    for (int64_t i = 0; i < logits.width; ++i) scores[i] = sigmoid(logits[row][i]) + bias[0][i];
    if (top_groups < num_groups) keep_best_groups(scores, num_groups, top_groups);
    write_top_ids(scores.data(), logits.width, count, ids.integers(row));
  });
  return ids;
}

Tensor sigmoid_shares(ThreadPool& pool, const Tensor& logits, const Tensor& ids, bool renormalize, float eps,
                      float scale) {
  require(logits.holds_floats() && ids && ids.rows == logits.rows && ids.holds_indices(0, logits.width),
          "an expert's id is out of range");
  const Tensor shares = Tensor::empty(ids.rows, ids.width);
  pool.for_each_row(ids.rows, 16 * ids.width, [&](int64_t row, int) {
    float total = 0;
    for (int64_t rank = 0; rank < ids.width; ++rank)
      total += shares[row][rank] = sigmoid(logits[row][ids.integers(row)[rank]]);
    const float divisor = renormalize ? total + eps : 1;
    for (int64_t rank = 0; rank < ids.width; ++rank) shares[row][rank] = shares[row][rank] / divisor * scale;
  });
  return shares;
}

}  // namespace whimbrel
