// Activations, and the memory that they take turns in.
#pragma once
#include <cstdint>
#include <memory>
#include <stdexcept>

namespace whimbrel {

// Ops check shapes and indices before they start, so that no input reaches memory it does not own.
inline void require(bool holds, const char* otherwise) {
  if (!holds) throw std::invalid_argument(otherwise);
}

// Sizes are held far below the point where they would wrap around, which a double shows without wrapping itself.
inline void require_size(double num_bytes) { require(num_bytes >= 0 && num_bytes < 0x1p48, "a size is out of range"); }

// Aligned to 64 bytes and not cleared. The block freed last is given out first, while it is still in the cache.
std::shared_ptr<uint8_t> allocate(int64_t num_rows, int64_t row_bytes);

struct Tensor {
  std::shared_ptr<uint8_t> owner;  // empty if Python owns the data
  void* data = nullptr;
  int64_t rows = 0, width = 0, stride = 0;  // an absent operand has width 0
  bool is_integer = false;

  static Tensor empty(int64_t rows, int64_t width, bool is_integer = false);
  Tensor owned() const;  // itself, or a copy if Python owns the data
  explicit operator bool() const { return width > 0; }
  float* operator[](int64_t row) const { return static_cast<float*>(data) + row * stride; }
  int32_t* integers(int64_t row) const { return static_cast<int32_t*>(data) + row * stride; }
  bool holds_floats(int64_t num_rows, int64_t num_columns) const {
    return !is_integer && rows == num_rows && width == num_columns;
  }
  bool holds_floats() const { return !is_integer && width > 0; }
  bool holds_indices(int64_t lowest, int64_t end) const;
};

// A row of floats for each thread.
inline Tensor scratch(int num_threads, int64_t width) { return Tensor::empty(num_threads, (width + 63) / 32 * 32); }

}  // namespace whimbrel
