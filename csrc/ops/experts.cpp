// Products with a weight for each expert, or for each head. Rows are sorted by weight, so each is read once a step.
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

// Turns `gates` into activation(min(gate, limit)) * (clamp(up, limit) + 1), with each row's expert's biases.
void apply_clamped_gate(ThreadPool& pool, const Tensor& gates, const Tensor& ups, const Tensor& biases,
                        const std::vector<int32_t>& experts, Activation activation, float limit) {
  const int64_t width = gates.width;
  with_activation(activation, [&](auto constant) {
    pool.for_each_row(gates.rows, 4 * width, [&](int64_t row, int) {
      const float* bias = biases[experts[row]];
      for (int64_t i = 0; i < width; i += kLanes) {
        const Vec gate = load(gates[row] + i, width - i) + load(bias + i, width - i);
        const Vec up = load(ups[row] + i, width - i) + load(bias + width + i, width - i);
        const Vec factor = min(splat(limit), max(splat(-limit), up)) + splat(1);
        store(gates[row] + i, activated<decltype(constant)::value>(min(splat(limit), gate)) * factor, width - i);
      }
    });
  });
}

}  // namespace

Tensor linear_by_head(ThreadPool& pool, const Tensor& x, const std::vector<const Weight*>& weights) {
  require(!weights.empty() && are_alike(weights), "the heads' weights differ in shape");
  const int64_t num_heads = std::ssize(weights), width = weights[0]->num_outputs;
  require(x.holds_floats(x.rows, num_heads * weights[0]->num_inputs), "the heads do not fit their input");
  if (x.rows == 0) return Tensor::empty(0, num_heads * width);
  std::vector<Product> products;
  std::vector<int32_t> sources;
  const Tensor places = Tensor::empty(x.rows, num_heads, true);
  for (int64_t head = 0; head < num_heads; ++head) {
    products.push_back({weights[head], head * x.rows, x.rows});
    for (int64_t row = 0; row < x.rows; ++row) {
      places.integers(row)[head] = int32_t(sources.size());
      sources.push_back(int32_t(row * num_heads + head));
    }
  }
  const Tensor none, heads = reshape(pool, x, weights[0]->num_inputs), results = Tensor::empty(heads.rows, width);
  run_products(pool, {products, heads, sources.data(), Norm{none, none, 0}, none, Activation::none, none, results});
  return take_rows(pool, results, places);
}

Tensor experts(ThreadPool& pool, const Tensor& x, const Tensor& ids, const Tensor& shares,
               const std::vector<const Weight*>& gates, const std::vector<const Weight*>& ups,
               const std::vector<const Weight*>& downs, Activation activation, const Tensor& inner_biases,
               const Tensor& down_biases, float limit) {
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
  require(!inner_biases || (!gates.empty() && inner_biases.holds_floats(std::ssize(ups), 2 * ups[0]->num_outputs)),
          "the biases do not fit the experts");
  require(!down_biases || down_biases.holds_floats(std::ssize(ups), width), "the biases do not fit the experts");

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
  std::vector<int32_t> sources(num_choices), places(num_choices), experts_at(num_choices);
  for (int64_t choice = 0; choice < num_choices; ++choice) {
    const int32_t expert = ids.integers(choice / top_k)[choice % top_k];
    places[choice] = int32_t(next_place[expert]++);
    experts_at[places[choice]] = expert;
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
  if (inner_biases) {
    const Tensor gated = product_with_x(gate_products, Activation::none);
    apply_clamped_gate(pool, gated, inner, inner_biases, experts_at, activation, limit);
    inner = gated;
  } else if (!gates.empty()) {
    inner = multiply(pool, product_with_x(gate_products, activation), inner);
  }
  run_products(pool, {down_products, inner, nullptr, no_norm, none, Activation::none, none, results});

  // Summed by rank, which is the row's own order whoever else chose the same experts.
  const Tensor out = Tensor::empty(x.rows, width);
  pool.for_each_row(x.rows, top_k * width, [&](int64_t row, int) {
    for (int64_t i = 0; i < width; i += kLanes) {
      Vec sum = splat(0);
      for (int64_t rank = 0; rank < top_k; ++rank) {
        Vec result = load(results[places[row * top_k + rank]] + i, width - i);
        if (down_biases) result = result + load(down_biases[ids.integers(row)[rank]] + i, width - i);
        sum = fma(splat(shares[row][rank]), result, sum);
      }
      store(out[row] + i, sum, width - i);
    }
  });
  return out;
}

}  // namespace whimbrel
