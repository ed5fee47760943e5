// The compute threads. The caller is one of them, and a job never waits for a thread that has not begun:
// whoever is free takes over the tasks of one that the system has set aside.
#pragma once
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <tuple>
#include <vector>

namespace whimbrel {

class ThreadPool {
 public:
  explicit ThreadPool(int num_threads);
  ~ThreadPool();
  int size() const { return int(ranges_.size()); }
  void keep_on(int thread, const std::vector<int>& cpus);  // thread 0 is the one that calls
  // Of the jobs that were shared out, of their tasks, and of the times that a thread looked into a range for one.
  std::tuple<int64_t, int64_t, int64_t> counts() const;

  // Calls task(index, thread) for every index. Neighbouring indices mostly go to one thread. Tasks may not throw.
  template <class Task> void for_each(int64_t num_tasks, const Task& task) {
    if (num_tasks == 1 || size() == 1) {
      for (int64_t index = 0; index < num_tasks; ++index) task(index, 0);
    } else if (num_tasks > 0) {
      run(num_tasks, &task,
          [](const void* f, int64_t index, int thread) { (*static_cast<const Task*>(f))(index, thread); });
    }
  }

  // For light work on rows of about `width` floats: too little of it is not worth handing to another core.
  template <class Task> void for_each_row(int64_t num_rows, int64_t width, const Task& task) {
    const int64_t rows_per_task = 1 + kFloatsPerTask / (width + 1);
    for_each((num_rows + rows_per_task - 1) / rows_per_task, [&](int64_t index, int thread) {
      const int64_t end = std::min(num_rows, (index + 1) * rows_per_task);
      for (int64_t row = index * rows_per_task; row < end; ++row) task(row, thread);
    });
  }

  std::mutex in_use;  // held by whoever gives the jobs

 private:
  using Call = void (*)(const void*, int64_t, int);
  static constexpr int64_t kFloatsPerTask = 4096;
  struct alignas(128) TaskRange {
    std::atomic<uint64_t> range{0};  // next task in the low half, end in the high half
    // Only the owner writes these.
    alignas(128) std::atomic<int64_t> num_looks{0};
    std::chrono::steady_clock::time_point last_yield;
  };

  void run(int64_t num_tasks, const void* task, Call call);
  void take_from(int owner, int thread);
  void work(int thread);
  void serve(int thread);
  void stop();

  std::vector<TaskRange> ranges_;
  std::vector<std::thread> threads_;
  int64_t num_tasks_ = 0;
  alignas(128) std::atomic<uint64_t> job_number_{0};
  const void* task_ = nullptr;
  Call call_ = nullptr;
  std::atomic<bool> stopping_{false};
  alignas(128) std::atomic<int64_t> num_unfinished_{0};
  alignas(128) std::atomic<int> num_asleep_{0};
  std::mutex sleep_mutex_;
  std::condition_variable wake_;
};

}  // namespace whimbrel
