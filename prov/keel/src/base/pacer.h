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

  [[gnu::noinline]] void yield() {
    const Nanos start = now();
    sched_yield();
    const unsigned longer = std::min(2 * patience_.load(std::memory_order_relaxed), kMostPatience);
    patience_.store(now() - start > kLoneYield ? kLeastPatience : longer,
                    std::memory_order_relaxed);
    busy();
  }

  std::atomic<unsigned> idle_polls_{0};
  std::atomic<unsigned> patience_{kMostPatience};
};

}  // namespace keel
