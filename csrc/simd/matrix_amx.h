// Intel's AMX. Sixteen steps of a strip are already one of its tiles.
#pragma once
#include <stdexcept>

#include <simd/amx_tiles.h>

namespace whimbrel::reg {

struct MatrixUnit {
  static constexpr int kRows = 32, kMinRows = 7, kDepth = 64;
  static constexpr bool kArranges = false;

  static void prepare() {
    if (!amx::ask_permission()) throw std::runtime_error("the system does not allow this process to use AMX");
  }

  struct Session {
    Session() {
      static constexpr struct alignas(64) {
        uint8_t palette = 1, start_row = 0, reserved[14] = {};
        uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
        uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
      } kConfig;
      amx::configure(&kConfig);
    }
    ~Session() { amx::release(); }  // or each switch of threads would save 8 KiB
  };

  // Tiles 0 to 3 are sums, 4 and 5 inputs, and 6 and 7 weights.
  static void multiply(const uint8_t* inputs, int64_t input_stride, int64_t num_rows, const uint8_t* strips,
                       int64_t size, int32_t (*sums)[64]) {
    const int64_t strip_bytes = 16 * size;
    for (int lane = 0; lane < 64; lane += 32, strips += 2 * strip_bytes) {
      amx::zero<0>(), amx::zero<1>(), amx::zero<2>(), amx::zero<3>();
      for (int64_t i = 0; i < size; i += kDepth) {
        amx::load<4>(inputs + i, input_stride);
        amx::load<6>(strips + 16 * i, 64);
        amx::dot<0, 4, 6>();
        amx::load<7>(strips + strip_bytes + 16 * i, 64);
        amx::dot<1, 4, 7>();
        if (num_rows <= 16) continue;
        amx::load<5>(inputs + 16 * input_stride + i, input_stride);
        amx::dot<2, 5, 6>(), amx::dot<3, 5, 7>();
      }
      amx::store<0>(sums[0] + lane, sizeof *sums), amx::store<1>(sums[0] + lane + 16, sizeof *sums);
      if (num_rows <= 16) continue;
      amx::store<2>(sums[16] + lane, sizeof *sums), amx::store<3>(sums[16] + lane + 16, sizeof *sums);
    }
  }
};

}  // namespace whimbrel::reg
