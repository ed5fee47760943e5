// A recorded step: ops over numbered registers, replayed for any number of rows.
#pragma once
#include <algorithm>
#include <functional>

#include "ops/ops.h"

namespace whimbrel {

class Program {
 public:
  // How an op's argument is kept: a matrix as its register (-1 if absent), anything else as it is.
  template <class T> using Kept = std::conditional_t<std::is_same_v<T, const Tensor&>, int, std::decay_t<T>>;

  explicit Program(int num_registers) : registers_(int64_t(num_registers) + 1) {}

  Tensor& operator[](int number) { return registers_.at(int64_t(number) + 1); }

  template <class... Args> void append(Tensor (*op)(ThreadPool&, Args...), int out, Kept<Args>... args) {
    require(0 <= out && out + size_t(1) < registers_.size(), "an op needs a register for its result");
    steps_.push_back({out, [=, this](ThreadPool& pool) { (*this)[out] = op(pool, fetch<Args>(args)...); }});
  }

  // The last op is the last to read this register, so its memory can serve the next.
  void release(int number) { steps_.at(steps_.size() - 1).released.push_back(number); }

  // The inputs take the first registers. They are the caller's memory, so no register points into it afterwards.
  Tensor run(ThreadPool& pool, std::span<const Tensor> inputs, int out) {
    require(inputs.size() < registers_.size(), "a program has more inputs than registers");
    std::copy(inputs.begin(), inputs.end(), registers_.begin() + 1);
    try {
      for (Step& step : steps_) {
        step.run(pool);
        for (int number : step.released) (*this)[number] = {};
      }
      const Tensor result = (*this)[out];
      clear(inputs.size());
      return result;
    } catch (...) {
      clear(inputs.size());
      throw;
    }
  }

 private:
  struct Step {
    int out;
    std::function<void(ThreadPool&)> run;
    std::vector<int> released = {};
  };

  template <class T> T fetch(const Kept<T>& kept) {
    if constexpr (std::is_same_v<T, const Tensor&>)
      return (*this)[kept];
    else
      return kept;
  }

  void clear(size_t num_inputs) {
    std::fill_n(registers_.begin() + 1, num_inputs, Tensor{});
    for (const Step& step : steps_) (*this)[step.out] = {};
  }

  std::vector<Tensor> registers_;
  std::vector<Step> steps_;
};

}  // namespace whimbrel
