// Mixtures of experts. Rows are sorted by expert, so each expert's weights are read once a step.
#include <numeric>

#include "matmul/job.h"

namespace whimbrel {
namespace {

bool are_alike(const std::vector<const Weight*>& weights) {
  return std::all_of(weights.begin(), weights.end(), [&](const Weight* weight) {
    const Weight& first = *weights[0];
    return weight && weight->data && weight->precision == first.precision && weight->encoding == first.encoding &&
           weight->is_gated == first.is_gated && weight->num_inputs == first.num_inputs &&
           weight->num_outputs == first.num_outputs;
  });
}

}  // namespace

Tensor top_ids(ThreadPool& pool, const Tensor& logits, int64_t count) {
  require(logits.holds_floats() && 0 < count && count <= logits.width, "more experts are asked for than there are");
  const Tensor ids = Tensor::empty(logits.rows, count, true);
  pool.for_each_row(logits.rows, 16 * logits.width, [&](int64_t row, int) {
    std::vector<Candidate> best;
    find_largest(logits[row], logits.width, count, best);
    for (int64_t rank = 0; rank < count; ++rank) ids.integers(row)[rank] = rank < std::ssize(best) ? best[rank].id : 0;
  });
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

Tensor experts(ThreadPool& pool, const Tensor& x, const Tensor& ids, const Tensor& shares,
               const std::vector<const Weight*>& gates, const std::vector<const Weight*>& ups,
               const std::vector<const Weight*>& downs, Activation activation) {
  require(!ups.empty() && ups.size() == downs.size() && are_alike(ups) && are_alike(downs),
          "the experts differ in shape");
  require(gates.empty() || (gates.size() == ups.size() && are_alike(gates) &&
                            gates[0]->num_inputs == ups[0]->num_inputs && gates[0]->num_outputs == ups[0]->num_outputs),
          "the gates do not fit the experts");
  require(x.holds_floats(ids.rows, ups[0]->num_inputs) && ups[0]->num_outputs == downs[0]->num_inputs,
          "the experts do not fit their input");
  require(ids.holds_indices(0, std::ssize(ups)) && shares.holds_floats(ids.rows, ids.width),
          "an expert's id is out of range");
  const int64_t top_k = ids.width, num_choices = x.rows * top_k, width = downs[0]->num_outputs;

  std::vector<int64_t> next_place(ups.size() + 1);
  for (int64_t choice = 0; choice < num_choices; ++choice)
    ++next_place[ids.integers(choice / top_k)[choice % top_k] + 1];
  std::vector<Product> gate_products, up_products, down_products;
  for (size_t expert = 0; expert < ups.size(); ++expert) {
    if (const int64_t count = next_place[expert + 1]) {
      if (!gates.empty()) gate_products.push_back({gates[expert], next_place[expert], count});
      up_products.push_back({ups[expert], next_place[expert], count});
      down_products.push_back({downs[expert], next_place[expert], count});
    }
    next_place[expert + 1] += next_place[expert];
  }
  std::vector<int32_t> sources(num_choices), places(num_choices);
  for (int64_t choice = 0; choice < num_choices; ++choice) {
    places[choice] = int32_t(next_place[ids.integers(choice / top_k)[choice % top_k]]++);
    sources[places[choice]] = int32_t(choice / top_k);
  }

  const Tensor none, results = Tensor::empty(num_choices, width);
  const Norm no_norm{none, none, 0};
  const auto product_with_x = [&](const std::vector<Product>& products, Activation applied) {
    const Tensor out = Tensor::empty(num_choices, ups[0]->num_outputs);
    run_products(pool, {products, x, sources.data(), no_norm, none, applied, none, out});
    return out;
  };
  Tensor inner = product_with_x(up_products, gates.empty() ? activation : Activation::none);
  if (!gates.empty()) inner = multiply(pool, product_with_x(gate_products, activation), inner);
  run_products(pool, {down_products, inner, nullptr, no_norm, none, Activation::none, none, results});

  // Summed by rank, which is the row's own order whoever else chose the same experts.
  const Tensor out = Tensor::empty(x.rows, width);
  pool.for_each_row(x.rows, top_k * width, [&](int64_t row, int) {
    for (int64_t i = 0; i < width; i += kLanes) {
      Vec sum = splat(0);
      for (int64_t rank = 0; rank < top_k; ++rank) {
        sum = fma(splat(shares[row][rank]), load(results[places[row * top_k + rank]] + i, width - i), sum);
      }
      store(out[row] + i, sum, width - i);
    }
  });
  return out;
}

}  // namespace whimbrel
