#include "runtime/tensor.h"

#include <algorithm>
#include <bit>
#include <mutex>
#include <new>
#include <vector>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace whimbrel {
namespace {

constexpr uint64_t kHugePageBytes = 2 << 20;
constexpr uint64_t kMaxIdleBytes = 256 << 20;  // fresh pages cost more to touch than to compute on, so some are kept

struct FreeBlocks {
  std::mutex mutex;
  std::vector<uint8_t*> by_log_size[64];
  uint64_t num_bytes = 0;
};
FreeBlocks& free_blocks = *new FreeBlocks;  // never destroyed: Python may hold arrays until after exit begins

std::align_val_t alignment(uint64_t size) { return std::align_val_t(size >= kHugePageBytes ? kHugePageBytes : 128); }

uint8_t* take(uint64_t size) {
  {
    std::lock_guard lock(free_blocks.mutex);
    if (auto& blocks = free_blocks.by_log_size[std::countr_zero(size)]; !blocks.empty()) {
      uint8_t* block = blocks.back();
      blocks.pop_back();
      free_blocks.num_bytes -= size;
      return block;
    }
  }
  void* block = operator new(size, alignment(size));
#ifdef __linux__
  if (size >= kHugePageBytes) madvise(block, size, MADV_HUGEPAGE);
#endif
  return static_cast<uint8_t*>(block);
}

void give_back(uint8_t* block, uint64_t size) {
  std::lock_guard lock(free_blocks.mutex);
  if (free_blocks.num_bytes + size > kMaxIdleBytes) return operator delete(block, alignment(size));
  free_blocks.by_log_size[std::countr_zero(size)].push_back(block);
  free_blocks.num_bytes += size;
}

}  // namespace

std::shared_ptr<uint8_t> allocate(int64_t num_rows, int64_t row_bytes) {
  require_size(double(num_rows) * double(row_bytes));
#ifdef __SANITIZE_ADDRESS__  // spare room and reuse would hide faults
  return {static_cast<uint8_t*>(operator new(num_rows * row_bytes, alignment(0))),
          [](uint8_t* block) { operator delete(block, alignment(0)); }};
#endif
  const uint64_t size = std::bit_ceil(uint64_t(std::max<int64_t>(num_rows * row_bytes, 256)));
  return {take(size), [size](uint8_t* block) { give_back(block, size); }};
}

Tensor Tensor::empty(int64_t rows, int64_t width, bool is_integer) {
  require(rows <= INT32_MAX && width <= INT32_MAX, "a tensor has too many rows or columns");
  // Rows a multiple of 4 KiB apart would all fall into the same cache sets.
  const int64_t stride = width % 1024 ? width : width + 16;
  std::shared_ptr<uint8_t> owner = allocate(rows, 4 * stride);
  return {owner, owner.get(), rows, width, stride, is_integer};
}

Tensor Tensor::owned() const {
  if (owner) return *this;
  const Tensor copy = empty(rows, width, is_integer);
  for (int64_t row = 0; row < rows; ++row) std::copy_n(integers(row), width, copy.integers(row));
  return copy;
}

bool Tensor::holds_indices(int64_t lowest, int64_t end) const {
  bool holds = is_integer;
  for (int64_t row = 0; holds && row < rows; ++row) {
    holds = std::all_of(integers(row), integers(row) + width,
                        [&](int32_t index) { return lowest <= index && index < end; });
  }
  return holds;
}

}  // namespace whimbrel
