// Unpack a chunk of a grouped weight (weight.h), so that one kernel serves every encoding.
#pragma once
#include "formats/weight.h"
#include "matmul/tile.h"

namespace whimbrel {

// Up to 256 inputs of 64 outputs. A group here has 16 or 32 inputs, so larger ones are repeated.
struct alignas(64) Chunk {
  static constexpr int kStepStride = kTileStrips * kStepBytes;
  uint8_t codes[Encoding::kChunkInputs / 4][kStepStride];  // a byte each, four inputs a step
  float scales[16][kTileLanes], offsets[16][kTileLanes];
  int64_t num_inputs;
};

void unpack_chunk(const Encoding& encoding, const uint8_t* packed, int64_t num_inputs, Chunk& chunk, ReadAhead& ahead);

void read_grouped_row(const Weight& weight, int64_t row, float* out);

}  // namespace whimbrel
