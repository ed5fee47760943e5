#include "runtime/thread_pool.h"

#include <chrono>
#include <stdexcept>
#include <utility>

#ifdef __linux__
#include <pthread.h>
#endif

#if defined(__x86_64__) || defined(_M_X64)
#include <immintrin.h>
#endif

namespace whimbrel {
namespace {

// Long enough to outlast the Python between two steps, and short enough that an idle server uses no CPU.
constexpr std::chrono::microseconds kSpinTime{1000};
constexpr int kSpinsPerYield = 512;
// A thread that shares its core offers it between tasks, before the system takes it in the middle of one, which the
// whole job would wait for. Linux lets a thread run for at least 0.75 ms.
constexpr std::chrono::microseconds kTimeBetweenYields{300};

void relax(int num_spins) {
  if (num_spins % kSpinsPerYield == 0) return std::this_thread::yield();  // the thread we wait for may need this core
#if defined(__x86_64__) || defined(_M_X64)
  _mm_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

ThreadPool::ThreadPool(int num_threads) : ranges_(std::max(num_threads, 1)) {
  try {
    for (int thread = 1; thread < size(); ++thread) threads_.emplace_back([this, thread] { serve(thread); });
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  {
    std::lock_guard lock(sleep_mutex_);
    stopping_ = true;
    ++job_number_;
  }
  wake_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void ThreadPool::keep_on([[maybe_unused]] int thread, [[maybe_unused]] const std::vector<int>& cpus) {
#ifdef __linux__
  cpu_set_t sets[8] = {};  // 1,024 CPUs each
  for (int cpu : cpus) CPU_SET_S(cpu, sizeof sets, sets);
  const pthread_t handle = thread ? threads_.at(thread - 1).native_handle() : pthread_self();
  if (pthread_setaffinity_np(handle, sizeof sets, sets)) throw std::invalid_argument("a thread may not use these CPUs");
#endif
}

std::tuple<int64_t, int64_t, int64_t> ThreadPool::counts() const {
  int64_t num_looks = 0;
  for (const TaskRange& each : ranges_) num_looks += each.num_looks;
  return {int64_t(job_number_), num_tasks_, num_looks};
}

void ThreadPool::run(int64_t num_tasks, const void* task, Call call) {
  if (num_tasks > INT32_MAX) throw std::length_error("too many tasks for one job");
  task_ = task, call_ = call, num_tasks_ += num_tasks;
  num_unfinished_.store(num_tasks, std::memory_order_relaxed);
  const auto first_of = [&](int thread) { return uint64_t((num_tasks * thread + size() - 1) / size()); };
  for (int thread = 0; thread < size(); ++thread) {
    ranges_[thread].range.store(first_of(thread) | first_of(thread + 1) << 32, std::memory_order_release);
  }
  ++job_number_;
  if (num_asleep_ > 0) {
    {
      std::lock_guard lock(sleep_mutex_);
    }
    wake_.notify_all();
  }
  // The caller looks everywhere, so the job ends even if no other thread runs.
  for (int owner = 0; owner < size(); ++owner) take_from(owner, 0);
  for (int spins = 1; num_unfinished_.load(std::memory_order_acquire) > 0; ++spins) relax(spins);
}

void ThreadPool::take_from(int owner, int thread) {
  std::atomic<uint64_t>& range = ranges_[owner].range;
  TaskRange& own = ranges_[thread];
  own.num_looks.store(own.num_looks.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
  int64_t num_done = 0;
  for (uint64_t seen = range.load(std::memory_order_relaxed); uint32_t(seen) < seen >> 32;) {
    // The owner reads its weights front to back, so others take from the back.
    const uint64_t left = owner == thread ? seen + 1 : seen - (uint64_t(1) << 32);
    if (!range.compare_exchange_weak(seen, left, std::memory_order_acquire, std::memory_order_relaxed)) continue;
    // The job is read only now: it cannot end, and so cannot change, before this task is counted.
    call_(task_, owner == thread ? uint32_t(seen) : left >> 32, thread);
    ++num_done;
    seen = left;
    if (thread == 0) continue;
    if (const auto now = std::chrono::steady_clock::now(); now - own.last_yield > kTimeBetweenYields) {
      num_unfinished_.fetch_sub(std::exchange(num_done, 0), std::memory_order_release);
      std::this_thread::yield();
      own.last_yield = std::chrono::steady_clock::now();
      seen = range.load(std::memory_order_relaxed);
    }
  }
  if (num_done) num_unfinished_.fetch_sub(num_done, std::memory_order_release);
}

// Its own tasks, then those of the threads 1, 2, 4 and so on further. If all looked everywhere, a job would cost the
// square of their number.
void ThreadPool::work(int thread) {
  take_from(thread, thread);
  for (int distance = 1; distance < size(); distance *= 2) take_from((thread + distance) % size(), thread);
}

void ThreadPool::serve(int thread) {
  for (uint64_t last_job = 0; !stopping_;) {
    std::chrono::steady_clock::time_point deadline;
    for (int spins = 1; job_number_.load(std::memory_order_acquire) == last_job; ++spins) {
      relax(spins);
      if (spins == kSpinsPerYield) deadline = std::chrono::steady_clock::now() + kSpinTime;
      if (spins % kSpinsPerYield || std::chrono::steady_clock::now() < deadline) continue;
      std::unique_lock lock(sleep_mutex_);
      ++num_asleep_;
      wake_.wait(lock, [&] { return job_number_ != last_job; });
      --num_asleep_;
    }
    last_job = job_number_;
    work(thread);
  }
}

}  // namespace whimbrel
