#include "formats/grouped.h"

#include <bit>

#include "runtime/tensor.h"

namespace whimbrel {
namespace {

int item_bytes(ScaleType type) {
  using enum ScaleType;
  return type == none ? 0 : type == float32 ? 4 : type == float16 || type == bfloat16 ? 2 : 1;
}

int unit_of(Encoding::Plane plane) { return plane.first ? plane.second * 8 / plane.first : 1; }

// Calls f(read), where read(items, lane) gives 16 of these scales as floats. Nibbles are shifted down first.
template <class F> INLINE void with_reader(ScaleType type, int nibble_shift, F f) {
  using Items = const uint8_t*;
  switch (type) {
    case ScaleType::float32:
      return f([](Items items, int64_t i) INLINE_LAMBDA { return as_floats(load_words(items + 4 * i)); });
    case ScaleType::float16:
      return f([](Items items, int64_t i) INLINE_LAMBDA { return load_f16(items + 2 * i); });
    case ScaleType::bfloat16:
      return f([](Items items, int64_t i) INLINE_LAMBDA { return as_floats(load_u16(items + 2 * i) << 16); });
    case ScaleType::float8:
      return f([](Items items, int64_t i) INLINE_LAMBDA { return Float8::of_top_byte(load_i8(items + i) << 24); });
    case ScaleType::int8:
      return f([](Items items, int64_t i) INLINE_LAMBDA { return to_float(load_i8(items + i)); });
    case ScaleType::nibbles:
      return f([=](Items items, int64_t i) INLINE_LAMBDA { return to_float(load_i8(items + i) >> nibble_shift & 15); });
    case ScaleType::none:
      return f([](Items, int64_t) INLINE_LAMBDA { return splat(1); });
  }
}

void unpack_scales(const Encoding& encoding, const uint8_t* of_block, const uint8_t* of_groups, int nibble_shift,
                   int64_t num_inputs, float (*out)[kTileLanes]) {
  Vec factors[kTileStrips];
  with_reader(encoding.block_scale_type, 0, [&](auto read) INLINE_LAMBDA {
    UNROLLED(int s = 0; s < kTileStrips; ++s) factors[s] = read(of_block, s * kLanes);
  });
  const int group_log = std::countr_zero(unsigned(encoding.group_size)), run_log = std::min(group_log, 5);
  with_reader(encoding.scale_type, nibble_shift, [&](auto read) INLINE_LAMBDA {
    for (int64_t run = 0; run < num_inputs >> run_log; ++run) {
      const int64_t first = (run << run_log >> group_log) * kTileLanes;
      UNROLLED(int s = 0; s < kTileStrips; ++s)
        store(out[run] + s * kLanes, read(of_groups, first + s * kLanes) * factors[s]);
    }
  });
}

}  // namespace

Encoding::Encoding(std::vector<Plane> planes, int group_size, ScaleType scale_type, ScaleType block_scale_type,
                   bool has_offsets, int zero, std::vector<int8_t> levels, bool is_float8, bool has_input_order)
    : group_size(group_size),
      scale_type(scale_type),
      block_scale_type(block_scale_type),
      has_offsets(has_offsets),
      has_levels(!levels.empty()),
      is_float8(is_float8),
      has_input_order(has_input_order),
      bias(zero) {
  require(planes.size() == 1 || planes.size() == 2, "codes have one plane or two");
  for (const auto& [plane_bits, span] : planes) {
    require(std::has_single_bit(unsigned(plane_bits)) && plane_bits <= 8 && std::has_single_bit(unsigned(span)) &&
                4 <= span && span <= 32 * plane_bits,
            "a plane has a wrong shape");
  }
  require(std::has_single_bit(unsigned(group_size)) && 16 <= group_size && group_size <= kChunkInputs,
          "a group has 16, 32, 64, 128 or 256 inputs");
  low = planes[0];
  high = planes.size() == 2 ? planes[1] : Plane{};
  unit = std::max({32, group_size, unit_of(low), unit_of(high)});
  require(low.second >= 16, "the low bits span at least 16 bytes");
  require(scale_type != ScaleType::none && (scale_type != ScaleType::nibbles || has_offsets), "scales are missing");
  // A narrow sum takes half a group: 16 levels of up to 16, or 8 of up to 32, each times 127.
  require(bits() <= 5 || (bits() == 6 && group_size == 16) || (low.first == 8 && !high.first),
          "codes of this width have no kernel");
  if (has_levels) {
    require(levels.size() == 16 && bits() == 4 && !high.first && !is_float8, "levels are for codes of 4 bits");
    bias = std::ranges::all_of(levels, [](int level) { return -16 <= level && level <= 16; }) ? 16 : 128;
    for (int code = 0; code < 16; ++code) biased_levels[code] = uint8_t(levels[code] + bias);
  } else if (is_float8) {
    require(bits() == 8 && !has_offsets && group_size >= 32, "float codes are bytes, in groups of 32 or more");
  } else {
    require(zero == 1 << (bits() - 1) || (zero == 0 && (bits() <= 4 || (has_offsets && bits() < 8))),
            "codes have a wrong zero");
  }
}

int64_t Encoding::chunk_bytes(int64_t num_inputs) const {
  const int64_t num_groups = num_inputs >> std::countr_zero(unsigned(group_size));
  const int64_t of_block = item_bytes(block_scale_type) * (1 + has_offsets);
  const int64_t of_group = item_bytes(scale_type) * (1 + (has_offsets && scale_type != ScaleType::nibbles));
  return kTileLanes * (of_block + num_groups * of_group + num_inputs * bits() / 8);
}

Chunk::Chunk(const Encoding& encoding, const uint8_t* packed, int64_t num_inputs)
    : encoding(encoding), num_inputs(num_inputs) {
  const int64_t block_bytes = kTileLanes * item_bytes(encoding.block_scale_type);
  const int64_t num_groups = num_inputs >> std::countr_zero(unsigned(encoding.group_size));
  const int64_t group_bytes = kTileLanes * item_bytes(encoding.scale_type) * num_groups;
  const uint8_t* of_groups = packed + block_bytes * (1 + encoding.has_offsets);
  unpack_scales(encoding, packed, of_groups, 0, num_inputs, scales);
  if (encoding.has_offsets) {
    if (encoding.scale_type != ScaleType::nibbles) of_groups += group_bytes;
    unpack_scales(encoding, packed + block_bytes, of_groups, 4, num_inputs, offsets);
  }
  planes = of_groups + group_bytes;
}

const uint8_t* unpack_codes(const Chunk& chunk, CodeBytes& buffer, ReadAhead& ahead) {
  if (chunk.encoding.bits() == 8) return chunk.planes;
  ReadAhead reader = ahead;  // a copy stays in registers
  with_code_reader<1>(chunk, [&](auto codes) INLINE_LAMBDA {
    for (int64_t step = 0, num_steps = chunk.num_inputs / 4; step < num_steps; ++step) {
      reader.step<kTileStrips>();
      codes.next([&](int, int strip, Words bytes) INLINE_LAMBDA { store(buffer[step] + strip * kStepBytes, bytes); });
    }
  });
  ahead = reader;
  return buffer[0];
}

void read_grouped_row(const Weight& weight, int64_t row, float* out) {
  const Encoding& encoding = weight.encoding;
  const int64_t lane = row % kTileLanes, group_size = std::min(encoding.group_size, 32);
  const uint8_t* packed = weight.tile(row / kTileLanes);
  alignas(64) CodeBytes buffer;
  for (int64_t first = 0; first < weight.num_inputs; first += Encoding::kChunkInputs) {
    const int64_t size = std::min<int64_t>(Encoding::kChunkInputs, weight.padded_inputs() - first);
    ReadAhead ahead{packed, 0};
    const Chunk chunk(encoding, packed, size);
    const uint8_t* codes = unpack_codes(chunk, buffer, ahead) + 4 * lane;
    packed += encoding.chunk_bytes(size);
    for (int64_t i = 0; i < std::min(size, weight.num_inputs - first); ++i) {
      const int code = codes[i / 4 * kChunkStepBytes + i % 4], group = int(i) / int(group_size);
      const float level =
          encoding.is_float8 ? first_lane(Float8::of_top_byte(splat_words(code) << 24)) : float(code - encoding.bias);
      const float value = level * chunk.scales[group][lane];
      out[first + i] = encoding.has_offsets ? value + chunk.offsets[group][lane] : value;
    }
  }
}

}  // namespace whimbrel
