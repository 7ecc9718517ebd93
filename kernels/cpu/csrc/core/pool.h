// A persistent thread pool. The caller works too, and waits for tasks, never for threads: one that
// is asleep or descheduled simply has its share taken by the others.
#pragma once

#include <pthread.h>
#include <sched.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "simd.h"

// Waits for a condition on atomics by spinning briefly, and then by giving up the core.
class Signal {
 public:
  template <class Ready>
  void await(Ready ready) {
    if (ready()) return;
    auto deadline = std::chrono::steady_clock::now() + SPIN;
    for (int spins = 1; spins % 64 || std::chrono::steady_clock::now() < deadline; spins++) {
      if (ready()) return;
      relax();
    }
    std::unique_lock lock(mutex_);
    sleepers_++;
    wake_.wait(lock, ready);
    sleepers_--;
  }

  void notify() {
    if (!sleepers_) return;
    { std::lock_guard lock(mutex_); }  // a sleeper is now either waiting or yet to test `ready`
    wake_.notify_all();
  }

  static void relax() {
#if defined(__x86_64__)
    _mm_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

 private:
  static constexpr std::chrono::microseconds SPIN{100};

  std::atomic<int> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable wake_;
};

class Pool {
 public:
  explicit Pool(int threads) : ranges_(threads) {
    for (int self = 1; self < threads; self++) helpers_.emplace_back([this, self] { serve(self); });
  }

  ~Pool() {
    closing_ = true;
    post();
    for (auto& helper : helpers_) helper.join();
  }

  Int threads() const { return ranges_.size(); }

  // Runs body(0) to body(tasks - 1). Each thread starts with its own consecutive share.
  template <class Body>
  void run(Int tasks, const Body& body) {
    dispatch(tasks, &body, [](const void* erased, Int task) { (*(const Body*)erased)(task); });
  }

  // Runs body(row) for rows of `width` values each, in tasks large enough to be worth sharing.
  template <class Body>
  void run_rows(Int rows, Int width, const Body& body) {
    Int rows_per_task = ceil_div(TASK_VALUES, width + 1);
    run(ceil_div(rows, rows_per_task), [&](Int task) {
      Int first = task * rows_per_task;
      for (Int row = first; row < std::min(rows, first + rows_per_task); row++) body(row);
    });
  }

  std::mutex in_use;  // held while a program runs

 private:
  using Call = void (*)(const void*, Int);
  static constexpr Int TASK_VALUES = 4096;

  // One thread's remaining tasks, as first << 32 | end. Their owner takes from the front, and
  // other threads steal from the back.
  struct alignas(2 * CACHE_LINE) TaskRange {
    std::atomic<uint64_t> range{0};

    // Returns a task's number, or -1 if none is left.
    Int take(bool owner) {
      uint64_t seen = range;
      while (seen >> 32 < uint32_t(seen))
        if (range.compare_exchange_weak(seen, owner ? seen + (1ull << 32) : seen - 1))
          return owner ? seen >> 32 : uint32_t(seen) - 1;
      return -1;
    }
  };

  void dispatch(Int tasks, const void* body, Call call) {
    if (tasks <= 1 || threads() == 1) {
      for (Int task = 0; task < tasks; task++) call(body, task);
      return;
    }
    body_ = body;
    call_ = call;
    unfinished_.store(tasks, std::memory_order_relaxed);
    for (Int i = 0; i < threads(); i++) {
      Int first = ceil_div(tasks * i, threads()), end = ceil_div(tasks * (i + 1), threads());
      ranges_[i].range.store(first << 32 | end, std::memory_order_release);
    }
    keep_helpers_away();
    post();
    work(0);
    finished_.await([&] { return unfinished_ == 0; });
  }

  // Linux may wake a helper on the caller's core and leave it there for many milliseconds.
  void keep_helpers_away() {
#if defined(__linux__)
    int core = sched_getcpu();
    if (core == callers_core_) return;
    callers_core_ = core;
    cpu_set_t cores;
    if (sched_getaffinity(0, sizeof cores, &cores)) return;
    if (CPU_COUNT(&cores) >= threads()) CPU_CLR(core, &cores);
    for (auto& helper : helpers_)
      pthread_setaffinity_np(helper.native_handle(), sizeof cores, &cores);
#endif
  }

  void post() {
    jobs_++;
    posted_.notify();
  }

  void serve(int self) {
    for (uint64_t seen = 0; !closing_; work(self)) {
      posted_.await([&] { return jobs_ != seen; });
      seen = jobs_;
    }
  }

  // A late thread may arrive during any later job, so it reads the job only after it has taken a
  // task, which keeps that job from ending.
  void work(int self) {
    Int done = 0;
    for (Int i = 0; i < threads(); i++) {
      TaskRange& tasks = ranges_[(self + i) % threads()];
      for (Int task; (task = tasks.take(i == 0)) >= 0; done++) call_(body_, task);
    }
    if (done && (unfinished_ -= done) == 0) finished_.notify();
  }

  std::vector<TaskRange> ranges_;
  std::vector<std::thread> helpers_;
  int callers_core_ = -1;
  Signal posted_, finished_;
  alignas(2 * CACHE_LINE) std::atomic<uint64_t> jobs_{0};
  std::atomic<bool> closing_{false};
  const void* body_ = nullptr;
  Call call_ = nullptr;
  alignas(2 * CACHE_LINE) std::atomic<Int> unfinished_{0};
};
