// The ops. Their meaning is in whimbrel/ops/interface.py.
#pragma once
#include <optional>
#include <span>
#include <vector>

#include "formats/weight.h"
#include "runtime/tensor.h"
#include "runtime/thread_pool.h"

namespace whimbrel {

enum class Activation { none, silu, gelu, gelu_tanh, quick_gelu, relu, relu2, sigmoid, tanh };

// One layer's keys and values: [block][head][page of 16 tokens][keys, values].
// A page of keys is a strip whose outputs are tokens. A page of values has a step for each 1, 2 or 4 tokens.
// Latent pages have keys alone, whose first `latent_dim` elements are also the values.
struct Pages {
  Precision precision;  // float32, bfloat16, or int16 or int8 (formats/integer_pages.h)
  int64_t num_blocks, block_size, num_heads, head_dim, latent_dim = 0;
  uint8_t* data = nullptr;

  bool has_scales() const { return precision == Precision::int8; }  // after each page's elements
  int64_t padded_dim() const { return has_scales() ? (head_dim + 31) & -32 : (head_dim + 15) & -16; }
  int64_t page_bytes() const { return 2 * padded_dim() * bits_of(precision) + (has_scales() ? 64 : 0); }
  int64_t value_dim() const { return latent_dim ? latent_dim : head_dim; }
  int64_t page_stride() const { return (latent_dim ? 1 : 2) * page_bytes(); }
  int64_t num_bytes() const { return num_blocks * num_heads * (block_size / 16) * page_stride(); }
  uint8_t* keys(int64_t block, int64_t head, int64_t page) const {
    return data + ((block * num_heads + head) * (block_size / 16) + page) * page_stride();
  }
};

// One layer's recurrent states. What a slot holds is up to the op that uses it.
struct States {
  int64_t num_slots, num_floats;
  uint8_t* data = nullptr;

  int64_t num_bytes() const { return num_slots * num_floats * 4; }
  float* operator[](int64_t slot) const { return reinterpret_cast<float*>(data) + slot * num_floats; }
};

struct SamplingRow {
  double temperature;
  int64_t top_k;
  float top_p, min_p;
  double uniform;
  float repetition_penalty;
  std::span<const int32_t> repeated_ids, bias_ids;
  std::span<const float> biases;
  std::span<const int32_t> mask;
};

struct Candidate {
  float value;
  int32_t id;
};

// linear.cpp. The norm before a product (a layer norm if it has a bias) and the sum after it are optional,
// and give the bits that they give as ops of their own.
Tensor linear(ThreadPool&, const Tensor& x, const Weight* weight, const Tensor& bias, Activation,
              const Tensor& norm_weight, const Tensor& norm_bias, float eps, const Tensor& residual);
Tensor rescore(ThreadPool&, const Tensor& logits, const Tensor& x, const Table* exact, int64_t count);

// routing.cpp
Tensor top_ids(ThreadPool&, const Tensor& logits, int64_t count);
Tensor softmax_shares(ThreadPool&, const Tensor& logits, const Tensor& ids, bool renormalize);
Tensor sigmoid_ids(ThreadPool&, const Tensor& logits, const Tensor& bias, int64_t count, int64_t num_groups,
                   int64_t top_groups);
Tensor sigmoid_shares(ThreadPool&, const Tensor& logits, const Tensor& ids, bool renormalize, float eps, float scale);

// experts.cpp. `gates` is empty if they are part of `ups`, or if there are none. With biases (a row for each expert:
// the gate's and then up's, and down's) the gate is the clamped one, and `gates` stand apart.
Tensor experts(ThreadPool&, const Tensor& x, const Tensor& ids, const Tensor& shares,
               const std::vector<const Weight*>& gates, const std::vector<const Weight*>& ups,
               const std::vector<const Weight*>& downs, Activation, const Tensor& inner_biases,
               const Tensor& down_biases, float limit);
Tensor linear_by_head(ThreadPool&, const Tensor& x, const std::vector<const Weight*>& weights);

// quantize.cpp
void survey_columns(const Table& rows, float* sums_of_squares, float* largest_squares);
void quantize_rows(ThreadPool&, const Table& rows, const Weight& into, const float* factors, uint8_t* codes,
                   float* scales);

// rows.cpp
Tensor embed(ThreadPool&, const Tensor& ids, const Table* table);
Tensor embed_grouped(ThreadPool&, const Tensor& ids, const Weight* table);
Tensor take_rows(ThreadPool&, const Tensor& x, const Tensor& indices);
Tensor put_rows(ThreadPool&, const Tensor& x, const Tensor& indices, const Tensor& rows);
Tensor columns(ThreadPool&, const Tensor& x, int64_t start, int64_t width);
Tensor join(ThreadPool&, const Tensor& left, const Tensor& right);
Tensor reshape(ThreadPool&, const Tensor& x, int64_t width);

// elementwise.cpp
Tensor add(ThreadPool&, const Tensor& a, const Tensor& b);
Tensor multiply(ThreadPool&, const Tensor& a, const Tensor& b);
Tensor activate(ThreadPool&, const Tensor& x, Activation);
Tensor clamp(ThreadPool&, const Tensor& x, float lowest, float highest);
Tensor norm(ThreadPool&, const Tensor& x, const Tensor& weight, const Tensor& bias, float eps);
Tensor rotation(ThreadPool&, const Tensor& positions, const Tensor& frequencies, float scale);
Tensor rotate(ThreadPool&, const Tensor& x, const Tensor& rotation, int64_t pair_distance, int64_t head_dim,
              const Tensor& norm_weight, const Tensor& norm_bias, float eps);

// kv_pages.cpp
Tensor write_kv(ThreadPool&, const Pages* pages, const Tensor& keys, const Tensor& values, const Tensor& slots);

// attention.cpp
Tensor paged_attention(ThreadPool&, const Tensor& queries, const Pages* pages, const Tensor& table,
                       const Tensor& key_ranges, float scale, const Tensor& sinks, float soft_cap);
Tensor attention(ThreadPool&, const Tensor& queries, const Tensor& keys, const Tensor& values, const Tensor& ranges,
                 int64_t head_dim, float scale, Precision);

// recurrent.cpp. A scan follows the delta rule if it has strengths, else Mamba2's.
Tensor convolve(ThreadPool&, const Tensor& x, const Tensor& weight, const Tensor& bias, Activation, const States*,
                const Tensor& links);
Tensor scan(ThreadPool&, const Tensor& queries, const Tensor& keys, const Tensor& values, const Tensor& steps,
            const Tensor& strengths, const Tensor& constants, int64_t key_dim, const States*, const Tensor& links);

// sampling.cpp
void find_largest(const float* values, int64_t size, int64_t count, std::vector<Candidate>& best_first);
std::vector<int32_t> sample(ThreadPool&, const Tensor& logits, std::span<const int32_t> rows,
                            std::span<const SamplingRow>);
// Each row has the chosen token's logprob and then the largest ones; `ids` is laid out alike.
Tensor score(ThreadPool&, const Tensor& logits, std::span<const int32_t> rows, const Tensor& ids, float floor);

// bench/peaks.cpp
double measure_bytes_per_second(ThreadPool&, const uint8_t* data, int64_t num_bytes);
double measure_ops_per_second(ThreadPool&, Precision);

}  // namespace whimbrel
