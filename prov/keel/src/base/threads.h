// Starting threads and waiting for them.
#pragma once

#include <atomic>
#include <functional>
#include <thread>

namespace keel {

// The thread blocks every signal, so the application's handlers never run on it.
std::thread start_thread(const char* name, std::function<void()> body);

// Waits ever more politely: it spins, then yields, then sleeps, since a yield does not let a
// thread of lower priority run.
class Backoff {
 public:
  void pause();

 private:
  unsigned rounds_ = 0;
};

// A lock for short sections that costs one predictable branch when it is switched off.
class OptionalLock {
 public:
  constexpr explicit OptionalLock(bool enabled) : enabled_(enabled) {}

  bool enabled() const { return enabled_; }
  void lock() {
    if (enabled_ && held_.exchange(true, std::memory_order_acquire)) wait();
  }
  void unlock() {
    if (enabled_) held_.store(false, std::memory_order_release);
  }

 private:
  void wait();

  const bool enabled_;
  std::atomic<bool> held_{false};
};

}  // namespace keel
