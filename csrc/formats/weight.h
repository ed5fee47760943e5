// The layouts of weights. whimbrel/ops/cpu/packing.py writes them.
#pragma once
#include <array>
#include <cstdint>
#include <utility>
#include <vector>

namespace whimbrel {

// int8 and int4 are our own rounding, after a rotation (hadamard.h). "grouped" is a checkpoint's. int16 is for KV
// pages.
enum class Precision { float32, float16, bfloat16, int8, int4, grouped, int16 };

constexpr bool is_float(Precision precision) {
  return precision == Precision::float32 || precision == Precision::float16 || precision == Precision::bfloat16;
}

constexpr int bits_of(Precision precision) {
  return precision == Precision::float32 ? 32
         : precision == Precision::int8  ? 8
         : precision == Precision::int4  ? 4
                                         : 16;
}

// Floats row by row, as a checkpoint has them.
struct Table {
  Precision precision;
  int64_t rows, width;
  const uint8_t* data = nullptr;

  int64_t num_bytes() const { return rows * width * (bits_of(precision) / 8); }
  void read(int64_t row, float* out) const;
};

enum class ScaleType : uint8_t { none, float32, float16, bfloat16, float8, int8, nibbles };

// How a checkpoint quantized a matrix; whimbrel/checkpoints/encodings/blocks.py says what the fields mean.
//
// A tile is a run of chunks of 256 inputs, of which the last may be shorter. A chunk has its block scale and block
// offset, its groups' scales, their offsets, and the words of each plane: each item once for each of the 64 outputs.
struct Encoding {
  static constexpr int kChunkInputs = 256;
  using Plane = std::pair<int, int>;  // bits and span

  Encoding() = default;
  Encoding(std::vector<Plane> planes, int group_size, ScaleType scale_type, ScaleType block_scale_type,
           bool has_offsets, int zero, std::vector<int8_t> levels, bool is_float8, bool has_input_order);
  bool operator==(const Encoding&) const = default;

  int bits() const { return low.first + high.first; }
  int64_t chunk_bytes(int64_t num_inputs) const;
  // Whether codes are multiplied as SmallInt (tile.h), and what they then have added to their levels.
  bool is_small() const { return has_levels ? bias < 128 : bits() < 8; }

  Plane low, high;
  int group_size = 0, unit = 32;
  ScaleType scale_type = ScaleType::none, block_scale_type = ScaleType::none;
  bool has_offsets = false, has_levels = false, is_float8 = false, has_input_order = false;
  int bias = 0;                             // an unpacked code is its level plus this
  std::array<uint8_t, 16> biased_levels{};  // if has_levels
};

// A matrix in tiles of 64 outputs, each of four strips (tile.h).
// Rotated, it starts with a factor for each input, and each tile starts with a scale for each output.
// Grouped, it may start with the input that each column meets.
// Gated, strips take turns: 16 gates, then their 16 values.
struct Weight {
  Precision precision;
  int64_t num_outputs, num_inputs;
  bool is_gated;
  Encoding encoding = {};  // if grouped
  const uint8_t* data = nullptr;

  bool is_rotated() const { return precision == Precision::int8 || precision == Precision::int4; }
  int64_t padded_inputs() const { return (num_inputs + encoding.unit - 1) & -int64_t(encoding.unit); }
  int64_t outputs_per_tile() const { return is_gated ? 32 : 64; }
  int64_t num_tiles() const { return (num_outputs + outputs_per_tile() - 1) / outputs_per_tile(); }
  int64_t strip_bytes() const { return padded_inputs() * 2 * bits_of(precision); }
  int64_t scale_bytes() const { return is_rotated() ? 256 : 0; }
  int64_t tile_bytes() const {
    if (precision != Precision::grouped) return scale_bytes() + 4 * strip_bytes();
    const int64_t size = padded_inputs(), whole = Encoding::kChunkInputs;
    return size / whole * encoding.chunk_bytes(whole) + (size % whole ? encoding.chunk_bytes(size % whole) : 0);
  }
  int64_t prefix_bytes() const { return is_rotated() || encoding.has_input_order ? 4 * padded_inputs() : 0; }
  int64_t num_bytes() const { return prefix_bytes() + num_tiles() * tile_bytes(); }
  const uint8_t* tile(int64_t index) const { return data + prefix_bytes() + index * tile_bytes(); }
};

}  // namespace whimbrel
