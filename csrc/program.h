// A recorded step: ops over numbered registers, replayed for any number of rows.
#pragma once
#include <chrono>
#include <functional>
#include <map>
#include <string>

#include "ops.h"

namespace whimbrel {

class Program {
 public:
  // How an op's argument is kept: a matrix as its register (-1 if absent), anything else as it is.
  template <class T> using Kept = std::conditional_t<std::is_same_v<T, const Matrix&>, int, std::decay_t<T>>;

  explicit Program(int num_registers) : registers_(num_registers + 1) {}

  Matrix& operator[](int number) { return registers_.at(number + 1); }

  template <class... Args> void append(const char* name, Matrix (*op)(Team&, Args...), int out, Kept<Args>... args) {
    require(out >= 0, "an op needs a register for its result");
    steps_.push_back({name, [=, this](Team& team) { (*this)[out] = op(team, fetch<Args>(args)...); }});
  }

  // The last op is the last to read this register, so its memory can serve the next.
  void release(int number) { steps_.at(steps_.size() - 1).released.push_back(number); }

  void run(Team& team) {
    for (Step& step : steps_) {
      const Clock::time_point start = is_profiling ? Clock::now() : Clock::time_point{};
      step.run(team);
      for (int number : step.released) (*this)[number] = {};
      if (is_profiling) seconds_by_op[step.name] += std::chrono::duration<double>(Clock::now() - start).count();
    }
  }

  static inline bool is_profiling = false;
  static inline std::map<std::string, double> seconds_by_op;

 private:
  using Clock = std::chrono::steady_clock;
  struct Step {
    const char* name;
    std::function<void(Team&)> run;
    std::vector<int> released = {};
  };

  template <class T> T fetch(const Kept<T>& kept) {
    if constexpr (std::is_same_v<T, const Matrix&>)
      return (*this)[kept];
    else
      return kept;
  }

  std::vector<Matrix> registers_;
  std::vector<Step> steps_;
};

}  // namespace whimbrel
