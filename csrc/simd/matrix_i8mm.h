// Arm's i8mm, whose instruction multiplies 8 inputs of two rows with those of two outputs.
#pragma once

namespace whimbrel::reg {

struct MatrixUnit {
  static constexpr int kRows = 6, kMinRows = 12, kDepth = 8;  // 24 sums
  static constexpr bool kArranges = true;

  static void prepare() {}
  struct Session {};

  // Two steps of a strip become eight registers of two outputs each.
  static void arrange(const Int (&first)[4], const Int (&second)[4], uint8_t* out) {
    for (int i = 0; i < 4; ++i, out += 32) {
      vst1q_u8(out, vreinterpretq_u8_s32(vzip1q_s32(first[i], second[i])));
      vst1q_u8(out + 16, vreinterpretq_u8_s32(vzip2q_s32(first[i], second[i])));
    }
  }

  static void multiply(const uint8_t* inputs, int64_t input_stride, int64_t, const uint8_t* strips, int64_t size,
                       int32_t (*sums)[64]) {
    const int8_t *rows = reinterpret_cast<const int8_t*>(inputs), *weights = reinterpret_cast<const int8_t*>(strips);
    for (int lane = 0; lane < 64; lane += 16) {
      Int squares[kRows / 2][8] = {};  // each has two outputs of one row, then of the next
      for (int64_t i = 0; i < size; i += kDepth) {
        int8x16_t pairs[kRows / 2];
        UNROLLED(int p = 0; p < kRows / 2; ++p)
          pairs[p] =
              vcombine_s8(vld1_s8(rows + 2 * p * input_stride + i), vld1_s8(rows + (2 * p + 1) * input_stride + i));
        UNROLLED(int o = 0; o < 8; ++o, weights += 16) {
          const int8x16_t two_outputs = vld1q_s8(weights);
          UNROLLED(int p = 0; p < kRows / 2; ++p) squares[p][o] = vmmlaq_s32(squares[p][o], pairs[p], two_outputs);
        }
      }
      UNROLLED(int p = 0; p < kRows / 2; ++p) {
        UNROLLED(int o = 0; o < 8; ++o) {
          vst1_s32(sums[2 * p] + lane + 2 * o, vget_low_s32(squares[p][o]));
          vst1_s32(sums[2 * p + 1] + lane + 2 * o, vget_high_s32(squares[p][o]));
        }
      }
    }
  }
};

}  // namespace whimbrel::reg
