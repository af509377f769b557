// Gives the core away during idle polling, but only as often as someone else wants it.
#pragma once

#include <sched.h>

#include <algorithm>
#include <atomic>

#include "base/clock.h"

namespace keel {

// Threads may share one. Its numbers are only hints, so lost updates do no harm.
class Pacer {
 public:
  void busy() { idle_polls_.store(0, std::memory_order_relaxed); }

  void idle() {
    const unsigned polls = idle_polls_.load(std::memory_order_relaxed) + 1;
    idle_polls_.store(polls, std::memory_order_relaxed);
    if (polls >= patience_.load(std::memory_order_relaxed)) [[unlikely]]
      yield();
  }

 private:
  static constexpr unsigned kLeastPatience = 4;
  static constexpr unsigned kMostPatience = 2048;
  // A yield that takes longer has let another task run.
  static constexpr Nanos kLoneYield = 2 * kMicrosecond;
  // One that takes longer still went to a task that computes. Yielding to that at every message
  // would cost a time slice each, whereas polling first costs it little.
  static constexpr Nanos kPollersYield = kMillisecond;

  [[gnu::noinline]] void yield() {
    const Nanos start = now();
    sched_yield();
    const Nanos elapsed = now() - start;
    unsigned patience = std::min(2 * patience_.load(std::memory_order_relaxed), kMostPatience);
    if (elapsed > kLoneYield) patience = elapsed < kPollersYield ? kLeastPatience : kMostPatience;
    patience_.store(patience, std::memory_order_relaxed);
    busy();
  }

  std::atomic<unsigned> idle_polls_{0};
  std::atomic<unsigned> patience_{kMostPatience};
};

}  // namespace keel
