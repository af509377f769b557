// Wakes a sleeping thread after a delay: once, however many ask meanwhile.
#pragma once

#include <atomic>

#include "base/event_set.h"

namespace keel {

// Any thread may call it, under any lock. A thread that leaves work publishes the work and then
// calls `set`. The sleeper calls `clear` and then looks for work. All four steps are sequentially
// consistent, so the sleeper either sees the work or is woken again.
class WakeupTimer {
 public:
  explicit WakeupTimer(Nanos first_delay) : delay(first_delay) {}

  void set() noexcept {
    if (!is_set_.exchange(true)) timer_.set(delay.load(std::memory_order_relaxed));
  }
  void clear() noexcept { is_set_.store(false); }
  void fire_now() const noexcept { timer_.set(1); }
  int fd() const { return timer_.fd(); }

  std::atomic<Nanos> delay;

 private:
  Timer timer_;
  std::atomic<bool> is_set_{false};
};

}  // namespace keel
