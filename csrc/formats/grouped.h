// Unpack a chunk of a grouped weight (weight.h), so that one kernel serves every encoding.
#pragma once
#include "formats/weight.h"
#include "matmul/tile.h"

namespace whimbrel {

constexpr int kChunkStepBytes = kTileStrips * kStepBytes;

// Up to 256 inputs of 64 outputs. A group here has 16 or 32 inputs, so larger ones have their scales repeated.
struct alignas(64) Chunk {
  Chunk(const Encoding& encoding, const uint8_t* packed, int64_t num_inputs);

  float scales[16][kTileLanes], offsets[16][kTileLanes];
  const Encoding& encoding;
  const uint8_t* planes;
  int64_t num_inputs;
};

// A byte for each code, and four inputs a step.
using CodeBytes = uint8_t[Encoding::kChunkInputs / 4][kChunkStepBytes];

// The chunk's codes as CodeBytes: in `buffer`, unless that is how they are stored.
const uint8_t* unpack_codes(const Chunk& chunk, CodeBytes& buffer, ReadAhead& ahead);

// Where a plane has the bits of each step.
class PlaneCursor {
 public:
  PlaneCursor(Encoding::Plane plane, const uint8_t* words)
      : bits_(plane.first), span_bytes_(plane.second / 4 * kChunkStepBytes), first_(words), now_(words) {}

  // Calls f(read), where read(offset) gives the bits that lie so many bytes on, moved up to bit `place` of each byte.
  // Many cores shift in only one pipe, so each way of shifting has code of its own.
  template <bool kMayShiftLeft, class F> INLINE void with_bits(int place, F f) const {
    const int32_t mask = int32_t(0x01010101u * ((1 << bits_) - 1) << place);
    const auto words = [&](int offset) INLINE_LAMBDA { return load_words(now_ + offset); };
    if (kMayShiftLeft && shift_ < place)
      return f([&](int at) INLINE_LAMBDA { return words(at) << (place - shift_) & mask; });
    if (!kMayShiftLeft && shift_ == place) return f([&](int at) INLINE_LAMBDA { return words(at) & mask; });
    f([&](int at) INLINE_LAMBDA { return words(at) >> (shift_ - place) & mask; });
  }
  INLINE void advance(int num_steps) {
    if ((now_ += num_steps * kChunkStepBytes) != first_ + span_bytes_) return;
    if ((shift_ += bits_) == 8) shift_ = 0, first_ = now_;
    now_ = first_;
  }

 private:
  int bits_, shift_ = 0;
  int64_t span_bytes_;
  const uint8_t *first_, *now_;
};

// Goes through a chunk's codes, some steps at a time. No plane may have a shorter span than those cover.
template <bool kHasLevels, bool kHasHighBits, int kStepsAtOnce> class CodeReader {
 public:
  static constexpr int kSteps = kStepsAtOnce;

  explicit CodeReader(const Chunk& chunk)
      : low_bits_(chunk.encoding.low.first),
        levels_(chunk.encoding.biased_levels),
        low_(chunk.encoding.low, chunk.planes),
        high_(chunk.encoding.high, chunk.planes + chunk.num_inputs * low_bits_ / 8 * kTileLanes) {}

  // Calls take(step, strip, codes) for each strip of the next steps.
  template <class Take> INLINE void next(Take take) {
    const auto take_all = [&](auto codes) INLINE_LAMBDA {
      UNROLLED(int step = 0; step < kSteps; ++step)
        UNROLLED(int s = 0; s < kTileStrips; ++s) take(step, s, codes(step * kChunkStepBytes + s * kStepBytes));
    };
    low_.with_bits<false>(0, [&](auto low) INLINE_LAMBDA {
      if constexpr (kHasHighBits) {
        high_.with_bits<true>(low_bits_, [&](auto high) INLINE_LAMBDA {
          take_all([&](int at) INLINE_LAMBDA { return low(at) | high(at); });
        });
      } else if constexpr (kHasLevels) {
        take_all([&](int at) INLINE_LAMBDA { return look_up_bytes(low(at), levels_.data()); });
      } else {
        take_all(low);
      }
    });
    low_.advance(kSteps);
    if constexpr (kHasHighBits) high_.advance(kSteps);
  }

 private:
  int low_bits_;
  std::array<uint8_t, 16> levels_;
  PlaneCursor low_, high_;
};

template <int kSteps, class F> INLINE void with_code_reader(const Chunk& chunk, F f) {
  const Encoding& encoding = chunk.encoding;
  if (encoding.has_levels) return f(CodeReader<true, false, kSteps>(chunk));
  if (!encoding.high.first) return f(CodeReader<false, false, kSteps>(chunk));
  if (encoding.high.second < 4 * kSteps) return f(CodeReader<false, true, 1>(chunk));
  f(CodeReader<false, true, kSteps>(chunk));
}

void read_grouped_row(const Weight& weight, int64_t row, float* out);

}  // namespace whimbrel
