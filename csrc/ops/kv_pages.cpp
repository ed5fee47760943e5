// Write keys and values into their pages.
#include <bit>

#include "formats/integer_pages.h"
#include "ops/ops.h"

namespace whimbrel {
namespace {

INLINE uint32_t to_bf16(float x) {
  const uint32_t bits = std::bit_cast<uint32_t>(x);
  return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

void write_floats(const Pages& pages, uint8_t* page, int64_t token, const float* key, const float* value) {
  float *keys = reinterpret_cast<float*>(page), *values = reinterpret_cast<float*>(page + pages.page_bytes());
  for (int64_t i = 0; i < pages.padded_dim(); ++i) {
    keys[i * kLanes + token] = i < pages.head_dim ? key[i] : 0;
    if (value) values[token * pages.padded_dim() + i] = i < pages.head_dim ? value[i] : 0;
  }
}

void write_key_pairs(const Pages& pages, uint8_t* page, int64_t token, const float* key) {
  uint32_t* column = reinterpret_cast<uint32_t*>(page) + token;
  for (int64_t first = 0; first < pages.head_dim; first += kLanes) {
    float floats[kLanes];
    uint16_t halves[kLanes];
    store(floats, load(key + first, pages.head_dim - first));
    for (int i = 0; i < kLanes; ++i) halves[i] = uint16_t(to_bf16(floats[i]));
    for (int i = 0; i < kLanes; i += 2) std::memcpy(column + (first + i) / 2 * kLanes, halves + i, 4);
  }
}

// Two tokens share each word. An even token clears its partner, which attention multiplies by zero:
// a NaN that another request left there would get through.
void write_value_pairs(const Pages& pages, uint8_t* page, int64_t token, const float* value) {
  uint32_t* words = reinterpret_cast<uint32_t*>(page + pages.page_bytes()) + token / 2 * pages.padded_dim();
  const int64_t size = pages.head_dim;
  if (token % 2 == 0) {
    for (int64_t i = 0; i < size; ++i) words[i] = to_bf16(value[i]);
  } else {
    for (int64_t i = 0; i < size; ++i) words[i] = (words[i] & 0xFFFF) | to_bf16(value[i]) << 16;
  }
  std::fill(words + size, words + pages.padded_dim(), 0);
}

// As above, where the keys are the values.
void clear_partner_key(const Pages& pages, uint8_t* page, int64_t token) {
  if (token % 2) return;
  uint32_t* column = reinterpret_cast<uint32_t*>(page) + token + 1;
  for (int64_t pair = 0; pair < pages.padded_dim() / 2; ++pair) column[pair * kLanes] = 0;
}

void write_halves(const Pages& pages, uint8_t* page, int64_t token, const float* key, const float* value) {
  const int64_t size = pages.padded_dim();
  uint16_t keys[kMaxIntegerHeadDim], values[kMaxIntegerHeadDim];
  HalvesByHalves::round_token(key, value, pages.head_dim, size, keys, values);
  for (int64_t i = 0; i < size; i += 2) std::memcpy(page + 2 * kLanes * i + 4 * token, keys + i, 4);
  uint32_t* words = reinterpret_cast<uint32_t*>(page + pages.page_bytes()) + token / 2 * size;
  const int shift = 16 * int(token % 2);
  for (int64_t i = 0; i < size; ++i) words[i] = (words[i] & ~(0xFFFFu << shift)) | uint32_t(values[i]) << shift;
}

void write_bytes(const Pages& pages, uint8_t* page, int64_t token, const float* key, const float* value) {
  const int64_t size = pages.padded_dim();
  using Head = BytesByHalves::Head;
  int8_t rounded[kMaxIntegerHeadDim];
  const auto round = [&](const Head& head, uint8_t* into) {
    reinterpret_cast<float*>(into + kLanes * size)[token] = round_row(head.values, head.largest, rounded, size);
  };
  round(Head(key, pages.head_dim, size, true), page);
  for (int64_t i = 0; i < size; i += 4) {
    int8_t word[4];
    UNROLLED(int byte = 0; byte < 4; ++byte) word[BytesByHalves::byte_of(byte)] = rounded[i + byte];
    std::memcpy(page + kLanes * i + 4 * token, word, 4);
  }
  page += pages.page_bytes();
  round(Head(value, pages.head_dim, size, false), page);
  uint32_t* words = reinterpret_cast<uint32_t*>(page) + token / 4 * size;
  const int shift = 8 * BytesByHalves::byte_of(token);
  for (int64_t i = 0; i < size; ++i) words[i] = (words[i] & ~(255u << shift)) | uint32_t(uint8_t(rounded[i])) << shift;
}

}  // namespace

Tensor write_kv(ThreadPool& pool, const Pages* pages, const Tensor& keys, const Tensor& values, const Tensor& slots) {
  const int64_t num_rows = slots.rows, head_dim = pages->head_dim, width = pages->num_heads * head_dim;
  require(pages->data && keys.holds_floats(num_rows, width) &&
              (pages->latent_dim ? !values : values.holds_floats(num_rows, width)),
          "keys or values do not fit their pages");
  require(slots.width == 1 && slots.holds_indices(0, pages->num_blocks * pages->block_size),
          "a KV slot is out of range");
  // A task takes all the rows that share a page, since they share its cache lines and words.
  std::vector<std::pair<int64_t, int64_t>> slots_and_rows;
  for (int64_t row = 0; row < num_rows; ++row) slots_and_rows.emplace_back(*slots.integers(row), row);
  std::sort(slots_and_rows.begin(), slots_and_rows.end());
  std::vector<int64_t> starts;
  for (int64_t i = 0; i < num_rows; ++i) {
    if (i == 0 || slots_and_rows[i].first / kLanes != slots_and_rows[i - 1].first / kLanes) starts.push_back(i);
  }
  const int64_t num_runs = std::ssize(starts);
  starts.push_back(num_rows);
  pool.for_each_row(num_runs, 4 * width * num_rows / std::max<int64_t>(num_runs, 1), [&](int64_t run, int) {
    const int64_t first_slot = slots_and_rows[starts[run]].first;
    for (int64_t head = 0; head < pages->num_heads; ++head) {
      uint8_t* page = pages->keys(first_slot / pages->block_size, head, first_slot % pages->block_size / kLanes);
      for (int64_t i = starts[run]; i < starts[run + 1]; ++i) {
        const int64_t token = slots_and_rows[i].first % kLanes, row = slots_and_rows[i].second;
        const float *key = keys[row] + head * head_dim, *value = values ? values[row] + head * head_dim : nullptr;
        if (value && head + 1 < pages->num_heads)
          prefetch(key + head_dim, head_dim), prefetch(value + head_dim, head_dim);
        if (pages->precision == Precision::float32) {
          write_floats(*pages, page, token, key, value);
        } else if (pages->precision == Precision::int16) {
          write_halves(*pages, page, token, key, value);
        } else if (pages->precision == Precision::int8) {
          write_bytes(*pages, page, token, key, value);
        } else {
          write_key_pairs(*pages, page, token, key);
          if (value)
            write_value_pairs(*pages, page, token, value);
          else
            clear_partner_key(*pages, page, token);
        }
      }
    }
  });
  return {};
}

}  // namespace whimbrel
