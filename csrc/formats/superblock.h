// A chunk (weight.h) of one of GGUF's K types, with its layout known to the compiler.
#pragma once
#include "formats/grouped.h"

namespace whimbrel {

constexpr int kSuperblockInputs = Encoding::kChunkInputs;

// Codes have either a zero or an offset for each group. A run's sum fits in 16 bits.
template <int kGroupSize, bool kOffsets, int kRun> struct GroupShape {
  static constexpr int kSize = kGroupSize, kCount = kSuperblockInputs / kSize, kRunInputs = kRun;
  static constexpr bool kHasOffsets = kOffsets;
};

// Adds up runs, each times its group's integer scale. Narrow sums are widened by a multiplication anyway.
template <class Narrow> struct ScaledSumsOf {
  using Total = Words;
  static INLINE Words factor(Words scale) { EACH_PART(Words, Narrow::in_both_halves(scale.part[i])); }
  static INLINE Words add(Words total, Words run, Words factor) {
    EACH_PART(Words, Narrow::add_scaled(total.part[i], run.part[i], factor.part[i]));
  }
  static INLINE Vec floats(Words total) { return to_float(total); }
};
template <> struct ScaledSumsOf<void> {
  using Total = Vec;
  static INLINE Words factor(Words scale) { return as_words(to_float(scale)); }
  static INLINE Vec add(Vec total, Words run, Words factor) { return fma(to_float(run), as_floats(factor), total); }
  static INLINE Vec floats(Vec total) { return total; }
};
using ScaledSums = ScaledSumsOf<reg::NarrowSums>;

// Keeps the compiler from holding what one run has loaded in registers for a later one.
INLINE const uint8_t* opaque(const uint8_t* pointer) {
  asm volatile("" : "+r"(pointer));
  return pointer;
}

template <int kLowBits, int kLowSpan, int kHighBits, ScaleType kScaleType, int kCodeZero,
          class Shape> struct PackedSuperblock {
  using Groups = Shape;
  static constexpr int kZero = kCodeZero, kHighSpan = kHighBits ? 32 : 0;
  static constexpr int kUnit = std::max(kLowSpan * 8 / kLowBits, kHighBits ? kHighSpan * 8 / kHighBits : 0);
  static constexpr int kStepsPerPrefetch = 1;
  static constexpr bool kHasOffsets = Groups::kHasOffsets, kHasNibbles = kScaleType == ScaleType::nibbles;
  // Where the fields start.
  static constexpr int kScales = 2 * kTileLanes * (1 + kHasOffsets);
  static constexpr int kOffsets = kScales + (kHasOffsets && !kHasNibbles) * Groups::kCount * kTileLanes;
  static constexpr int kLow = kOffsets + Groups::kCount * kTileLanes;
  static constexpr int kHigh = kLow + kSuperblockInputs * kLowBits / 8 * kTileLanes;
  static constexpr int kBytes = kHigh + kSuperblockInputs * kHighBits / 8 * kTileLanes;

  static bool reads(const Encoding& encoding) {
    return encoding.low == Encoding::Plane{kLowBits, kLowSpan} &&
           encoding.high == Encoding::Plane{kHighBits, kHighSpan} && encoding.group_size == Groups::kSize &&
           encoding.scale_type == kScaleType && encoding.block_scale_type == ScaleType::float16 &&
           encoding.has_offsets == kHasOffsets && encoding.bias == kZero && !encoding.has_levels;
  }

  INLINE Vec scale(int64_t strip) const { return load_f16(bytes + 2 * kLanes * strip); }
  INLINE Vec offset(int64_t strip) const { return scale(kTileStrips + strip); }
  INLINE Words group_scale(int64_t g, int64_t strip) const {
    const Words items = load_i8(bytes + kScales + g * kTileLanes + strip * kLanes);
    return ScaledSums::factor(kHasNibbles ? items & 15 : items);
  }
  INLINE Vec group_offset(int64_t g, int64_t strip) const {
    const Words items = load_i8(bytes + kOffsets + g * kTileLanes + strip * kLanes);
    return to_float(kHasNibbles ? items >> 4 & 15 : items);
  }

  // Gives codes(step, offset): those of a step from this input on, that lie `offset` bytes past this strip's.
  static constexpr int64_t strip_distance() { return kStepBytes; }
  INLINE auto codes(int64_t first_input, int64_t first_strip) const {
    const uint8_t* low = opaque(bytes + kLow + first_input * (kLowBits * kTileLanes / 8) + first_strip * kStepBytes);
    const uint8_t* high = bytes + kHigh + first_input * (kHighBits * kTileLanes / 8) + first_strip * kStepBytes;
    if constexpr (kHighBits) high = opaque(high);
    return [=](int step, int64_t offset) INLINE_LAMBDA {
      const Words low_bits = bits_at<kLowBits, kLowSpan, 0>(low + offset, step);
      if constexpr (kHighBits)
        return low_bits | bits_at<kHighBits, kHighSpan, kLowBits>(high + offset, step);
      else
        return low_bits;
    };
  }

  const uint8_t* bytes;

 private:
  // A step's bits in a plane, moved to bit kPlace of each byte.
  template <int kBits, int kSpan, int kPlace> static INLINE Words bits_at(const uint8_t* plane, int step) {
    constexpr int kSpanSteps = kSpan / 4, kTurns = 8 / kBits;
    const int span = step / kSpanSteps / kTurns, shift = step / kSpanSteps % kTurns * kBits - kPlace;
    const Words words = load_words(plane + (span * kSpanSteps + step % kSpanSteps) * kChunkStepBytes);
    return (shift > 0   ? words >> shift
            : shift < 0 ? words << -shift
                        : words) &
           int32_t(0x01010101u * ((1 << kBits) - 1) << kPlace);
  }
};

using Q2K = PackedSuperblock<2, 32, 0, ScaleType::nibbles, 0, GroupShape<16, true, 16>>;
using Q3K = PackedSuperblock<2, 32, 1, ScaleType::int8, 4, GroupShape<16, false, 16>>;
using Q4K = PackedSuperblock<4, 32, 0, ScaleType::int8, 0, GroupShape<32, true, 32>>;
using Q5K = PackedSuperblock<4, 32, 1, ScaleType::int8, 0, GroupShape<32, true, reg::kHasNarrowSums ? 16 : 32>>;
using Q6K = PackedSuperblock<4, 64, 2, ScaleType::int8, 32, GroupShape<16, false, 16>>;

// The same with a byte for each code, for many rows to pass over.
template <class Shape> class UnpackedSuperblock {
 public:
  using Groups = Shape;
  static constexpr int kUnit = Groups::kSize, kStepsPerPrefetch = 2;

  template <class Packed> NOINLINE UnpackedSuperblock(const Packed& packed, ReadAhead& ahead) {
    ReadAhead reader = ahead;
    ROLLED(int strip = 0; strip < kTileStrips; ++strip) {
      Strip& out = strips_[strip];
      store(out.scale, packed.scale(strip));
      if constexpr (Groups::kHasOffsets) store(out.offset, packed.offset(strip));
      ROLLED(int g = 0; g < Groups::kCount; ++g) {
        store(out.group_scales[g], packed.group_scale(g, strip));
        if constexpr (Groups::kHasOffsets) store(out.group_offsets[g], packed.group_offset(g, strip));
      }
      ROLLED(int64_t unit = 0; unit < kSuperblockInputs; unit += Packed::kUnit) {
        const auto codes = packed.codes(unit, strip);
        uint8_t* first = out.codes + unit * kLanes;
        ROLLED(int64_t step = 0; step < 8; ++step) {  // the steps that share a span's bytes go together
          UNROLLED(int run = 0; run < Packed::kUnit / 32; ++run) {
            if (run % kStepsPerPrefetch == 0) reader.step_one();
            store(first + (8 * run + step) * kStepBytes, codes(8 * run, step * kChunkStepBytes));
          }
        }
      }
    }
    ahead = reader;
  }

  INLINE Vec scale(int64_t strip) const { return load(strips_[strip].scale); }
  INLINE Vec offset(int64_t strip) const { return load(strips_[strip].offset); }
  INLINE Words group_scale(int64_t g, int64_t strip) const { return load_words(strips_[strip].group_scales[g]); }
  INLINE Vec group_offset(int64_t g, int64_t strip) const { return load(strips_[strip].group_offsets[g]); }
  static constexpr int64_t strip_distance() { return sizeof(Strip); }
  INLINE auto codes(int64_t first_input, int64_t first_strip) const {
    const uint8_t* first = strips_[first_strip].codes + first_input * kLanes;
    return [=](int step, int64_t offset) INLINE_LAMBDA { return load_words(first + step * kStepBytes + offset); };
  }

 private:
  struct alignas(64) Strip {
    uint8_t codes[kSuperblockInputs * kLanes], group_scales[Groups::kCount][kStepBytes];
    float group_offsets[Groups::kCount][kLanes], scale[kLanes], offset[kLanes];
  };
  Strip strips_[kTileStrips];
};

}  // namespace whimbrel
