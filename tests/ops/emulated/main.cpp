// Runs products of every format and attention on seeded bytes, without Python. Prints a line of results for each case,
// and fails if a row's bits depend on the rows beside it.
#include <cstdio>
#include <numeric>
#include <random>

#include "ops/ops.h"
#include "simd/vec.h"

using namespace whimbrel;

namespace {

std::mt19937 rng(0);
const Tensor none;

Tensor random_rows(int64_t rows, int64_t width) {
  const Tensor x = Tensor::empty(rows, width);
  for (int64_t r = 0; r < rows; ++r)
    for (int64_t i = 0; i < width; ++i) x[r][i] = float(int(rng() % 129) - 64) / 32;
  return x;
}

Tensor first_rows(Tensor x, int64_t count) { return x.rows = count, x; }

template <class Run> void check(const char* name, Run run) {
  const Tensor whole = run(50);
  for (int64_t count : {1, 2, 3, 5, 7, 8, 13, 16, 17, 33}) {
    const Tensor part = run(count);
    for (int64_t r = 0; r < count; ++r) require(!std::memcmp(part[r], whole[r], 4 * whole.width), name);
  }
  std::printf("%s", name);
  for (int64_t r = 0; r < whole.rows; ++r)
    for (int64_t i = 0; i < whole.width; ++i) std::printf(" %g", whole[r][i]);
  std::puts("");
}

void check_product(ThreadPool& pool, const char* name, Weight weight) {
  const std::shared_ptr<uint8_t> memory = allocate(1, weight.num_bytes());
  uint8_t* bytes = memory.get();
  // Every other byte is such that floats of any size are near 1.
  for (int64_t i = 0; i < weight.num_bytes(); ++i) bytes[i] = uint8_t(i % 2 ? (rng() & 0x81) | 0x3E : rng());
  weight.data = bytes;
  const Tensor x = random_rows(50, weight.num_inputs);
  check(name, [&](int64_t count) {
    return linear(pool, first_rows(x, count), &weight, none, Activation::none, none, none, 0, none);
  });
}

void check_attention(ThreadPool& pool, const char* name, Precision precision) {
  Pages pages{precision, 1, 64, 1, 64};
  const std::shared_ptr<uint8_t> memory = allocate(1, pages.num_bytes());
  pages.data = memory.get();
  const Tensor slots = Tensor::empty(50, 1, true), ranges = Tensor::empty(50, 3, true), queries = random_rows(50, 128);
  for (int32_t row = 0; row < 50; ++row) {
    *slots.integers(row) = row;
    ranges.integers(row)[0] = 0, ranges.integers(row)[1] = row / 3, ranges.integers(row)[2] = row + 1;
  }
  const Tensor keys = random_rows(50, 64), values = random_rows(50, 64);
  write_kv(pool, &pages, keys, values, slots);
  check(name, [&](int64_t count) {
    const Tensor table = first_rows(slots, 1);
    return paged_attention(pool, first_rows(queries, count), &pages, table, first_rows(ranges, count), 0.1f, none, 0);
  });
}

}  // namespace

int main() {
  using enum Precision;
  ThreadPool pool(1);
  constexpr ScaleType kHalf = ScaleType::float16, kByte = ScaleType::int8, kNone = ScaleType::none;
  const auto stored = [](Encoding encoding) { return Weight{grouped, 70, 512, false, encoding}; };
  check_product(pool, "bfloat16", {bfloat16, 70, 96, false});
  check_product(pool, "float16", {float16, 70, 96, false});
  check_product(pool, "int8", {int8, 70, 192, false});
  check_product(pool, "int8-gated", {int8, 70, 96, true});
  check_product(pool, "int4", {int4, 70, 192, true});
  check_product(pool, "Q8_0", stored({{{8, 32}}, 32, kHalf, kNone, false, 128, {}, false, false}));
  check_product(pool, "Q4_0", stored({{{4, 16}}, 32, kHalf, kNone, false, 8, {}, false, false}));
  check_product(pool, "Q4_K", stored({{{4, 32}}, 32, kByte, kHalf, true, 0, {}, false, false}));
  check_product(pool, "Q5_K", stored({{{4, 32}, {1, 32}}, 32, kByte, kHalf, true, 0, {}, false, false}));
  check_product(pool, "Q6_K", stored({{{4, 64}, {2, 32}}, 16, kByte, kHalf, false, 32, {}, false, false}));
  check_attention(pool, "bfloat16-pages", bfloat16);
  check_attention(pool, "int16-pages", int16);
  check_attention(pool, "int8-pages", int8);
}
