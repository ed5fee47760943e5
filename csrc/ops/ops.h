// The ops. Their meaning is in whimbrel/ops/interface.py.
#pragma once
#include <optional>
#include <span>
#include <vector>

#include "runtime/tensor.h"
#include "runtime/thread_pool.h"

namespace whimbrel {

enum class Precision { float32, float16, bfloat16, int8, int4 };
enum class Activation { none, silu, gelu, gelu_tanh, quick_gelu, relu, sigmoid, tanh };

// Floats row by row, as a checkpoint has them.
struct Table {
  Precision precision;
  int64_t rows, width;
  const uint8_t* data = nullptr;

  int64_t num_bytes() const { return rows * width * (precision == Precision::float32 ? 4 : 2); }
  void read(int64_t row, float* out) const;
};

// A matrix in tiles of 64 outputs, each of four strips (tile.h). whimbrel/ops/cpu/packing.py writes it.
// Quantized, it starts with a factor for each input, and each tile starts with a scale for each output.
// Gated, strips take turns: 16 gates, then their 16 values.
struct Weight {
  Precision precision;
  int64_t num_outputs, num_inputs;
  bool is_gated;
  const uint8_t* data = nullptr;

  bool is_quantized() const { return precision >= Precision::int8; }
  int64_t padded_inputs() const { return (num_inputs + 31) / 32 * 32; }
  int64_t outputs_per_tile() const { return is_gated ? 32 : 64; }
  int64_t num_tiles() const { return (num_outputs + outputs_per_tile() - 1) / outputs_per_tile(); }
  int64_t strip_bytes() const {
    constexpr int kBits[] = {32, 16, 16, 8, 4};
    return padded_inputs() * 2 * kBits[int(precision)];
  }
  int64_t scale_bytes() const { return is_quantized() ? 256 : 0; }
  int64_t tile_bytes() const { return scale_bytes() + 4 * strip_bytes(); }
  int64_t factor_bytes() const { return is_quantized() ? 4 * padded_inputs() : 0; }
  int64_t num_bytes() const { return factor_bytes() + num_tiles() * tile_bytes(); }
  const uint8_t* tile(int64_t index) const { return data + factor_bytes() + index * tile_bytes(); }
};

// One layer's keys and values: [block][head][page of 16 tokens][keys, values].
// A page of keys is a strip whose outputs are tokens. A page of values has a step for each token or pair of them.
struct Pages {
  Precision precision;  // float32 or bfloat16
  int64_t num_blocks, block_size, num_heads, head_dim;
  uint8_t* data = nullptr;

  int64_t padded_dim() const { return (head_dim + 15) / 16 * 16; }
  int64_t page_bytes() const { return 16 * padded_dim() * (precision == Precision::float32 ? 4 : 2); }
  int64_t num_bytes() const { return num_blocks * num_heads * (block_size / 16) * 2 * page_bytes(); }
  uint8_t* keys(int64_t block, int64_t head, int64_t page) const {
    return data + ((block * num_heads + head) * (block_size / 16) + page) * 2 * page_bytes();
  }
};

struct Draw {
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
Matrix linear(Team&, const Matrix& x, const Weight* weight, const Matrix& bias, Activation, const Matrix& norm_weight,
              const Matrix& norm_bias, float eps, const Matrix& residual);
Matrix rescore(Team&, const Matrix& logits, const Matrix& x, const Table* exact, int64_t count);

// experts.cpp
Matrix top_ids(Team&, const Matrix& logits, int64_t count);
Matrix softmax_shares(Team&, const Matrix& logits, const Matrix& ids, bool renormalize);
Matrix experts(Team&, const Matrix& x, const Matrix& ids, const Matrix& shares, const std::vector<const Weight*>& ups,
               const std::vector<const Weight*>& downs, Activation);

// quantize.cpp
void survey_columns(const Table& rows, float* sums_of_squares, float* largest_squares);
void quantize_rows(Team&, const Table& rows, const Weight& into, const float* factors, uint8_t* codes, float* scales);

// rows.cpp
Matrix embed(Team&, const Matrix& ids, const Table* table);
Matrix take_rows(Team&, const Matrix& x, const Matrix& indices);
Matrix put_rows(Team&, const Matrix& x, const Matrix& indices, const Matrix& rows);
Matrix columns(Team&, const Matrix& x, int64_t start, int64_t width);
Matrix join(Team&, const Matrix& left, const Matrix& right);
Matrix reshape(Team&, const Matrix& x, int64_t width);

// elementwise.cpp
Matrix add(Team&, const Matrix& a, const Matrix& b);
Matrix multiply(Team&, const Matrix& a, const Matrix& b);
Matrix activate(Team&, const Matrix& x, Activation);
Matrix clamp(Team&, const Matrix& x, float lowest, float highest);
Matrix norm(Team&, const Matrix& x, const Matrix& weight, const Matrix& bias, float eps);
Matrix rotation(Team&, const Matrix& positions, const Matrix& frequencies, float scale);
Matrix rotate(Team&, const Matrix& x, const Matrix& rotation, int64_t pair_distance, const Matrix& norm_weight,
              const Matrix& norm_bias, float eps);

// kv_pages.cpp
Matrix write_kv(Team&, const Pages* pages, const Matrix& keys, const Matrix& values, const Matrix& slots);

// attention.cpp
Matrix paged_attention(Team&, const Matrix& queries, const Pages* pages, const Matrix& table, const Matrix& views,
                       float scale);
Matrix attention(Team&, const Matrix& queries, const Matrix& keys, const Matrix& values, const Matrix& ranges,
                 int64_t head_dim, float scale, Precision);

// sampling.cpp
void find_largest(const float* values, int64_t size, int64_t count, std::vector<Candidate>& best_first);
std::vector<int32_t> sample(Team&, const Matrix& logits, std::span<const int32_t> rows, std::span<const Draw>);
// Each row has the chosen token's logprob and then the largest ones; `ids` is laid out alike.
Matrix score(Team&, const Matrix& logits, std::span<const int32_t> rows, const Matrix& ids, float floor);

// limits.cpp
double measure_bytes_per_second(Team&, const uint8_t* data, int64_t num_bytes);
double measure_ops_per_second(Team&, Precision);

}  // namespace whimbrel
