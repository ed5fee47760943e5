// What this machine can do at best, for `whimbrel bench` to compare with.
#include <chrono>

#include "formats/integer_pages.h"
#include "ops/ops.h"

namespace whimbrel {
namespace {

constexpr int kRepeats = 5;

template <class Task> double best_seconds(ThreadPool& pool, const Task& task) {
  double best = 1e30;
  for (int repeat = 0; repeat < kRepeats; ++repeat) {
    const auto start = std::chrono::steady_clock::now();
    pool.for_each(pool.size(), task);
    best = std::min(best, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return best;
}

template <int kStreams> double read_rate(ThreadPool& pool, const uint8_t* data, int64_t num_bytes) {
  const int64_t stream_bytes = num_bytes / pool.size() / kStreams / kStepBytes * kStepBytes;
  return double(stream_bytes * kStreams * pool.size()) / best_seconds(pool, [&](int64_t share, int) {
           Vec tops[kStreams] = {};
           for (int64_t offset = 0; offset < stream_bytes; offset += kStepBytes) {
             UNROLLED(int s = 0; s < kStreams; ++s) {
               const uint8_t* line = data + (share * kStreams + s) * stream_bytes + offset;
               prefetch(line + (reg::kBytesAhead ? reg::kBytesAhead / kStreams : 2048));
               tops[s] = max(load(reinterpret_cast<const float*>(line)), tops[s]);
             }
           }
           for (Vec top : tops) [[maybe_unused]]
             volatile float kept = lane_max(top);
         });
}

// The products' own inner loop, on operands that stay in L1.
template <class Format> double product_rate(ThreadPool& pool) {
  constexpr int kRows = Format::kMaxRows, kStrips = strips_beside<Format>(kRows);
  constexpr int64_t kSteps = 64, kRounds = 20000 / kParts;
  const Tensor operands = scratch(1, kSteps * kStrips * kLanes);
  std::fill_n(operands[0], operands.width, 1.f);
  const uint8_t* bytes = reinterpret_cast<const uint8_t*>(operands[0]);
  const auto strip_at = [&](int s) INLINE_LAMBDA { return bytes + s * kSteps * kStepBytes; };
  const double ops = 2. * kRounds * kSteps * Format::kDepth * kRows * kStrips * kLanes * pool.size();
  return ops / best_seconds(pool, [&](int64_t, int) {
           typename Format::Sum sums[kRows][kStrips] = {};
           for (int64_t round = 0; round < kRounds; ++round)
             accumulate_runs<Format>(sums, bytes, 64, strip_at, kStepBytes, kSteps, [](int64_t) {});
           UNROLLED(int r = 0; r < kRows; ++r)
             UNROLLED(int s = 0; s < kStrips; ++s) {
               if constexpr (kIsInteger<Format>) [[maybe_unused]]
                 volatile float kept = lane_sum(to_float(sums[r][s]));
               else [[maybe_unused]]
                 volatile float kept = lane_sum(sums[r][s]);
             }
         });
}

}  // namespace

double measure_bytes_per_second(ThreadPool& pool, const uint8_t* data, int64_t num_bytes) {
  return std::max(
      {read_rate<1>(pool, data, num_bytes), read_rate<2>(pool, data, num_bytes), read_rate<4>(pool, data, num_bytes)});
}

double measure_ops_per_second(ThreadPool& pool, Precision precision) {
  if (precision == Precision::int4 || precision == Precision::grouped) return product_rate<Int4Levels>(pool);
  if (precision == Precision::int8) return product_rate<BoundedInt8>(pool);
  if (precision == Precision::int16) return product_rate<HalvesByHalves>(pool);
  return std::max(product_rate<Float32>(pool), precision == Precision::bfloat16 ? product_rate<BFloat16>(pool) : 0);
}

}  // namespace whimbrel
