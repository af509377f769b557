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

// A spin lock for short sections. Where the application promises one thread at a time, it is
// switched off, and only records with plain stores that a thread is inside.
class OptionalLock {
 public:
  constexpr explicit OptionalLock(bool enabled) : enabled_(enabled) {}

  bool enabled() const { return enabled_.load(std::memory_order_relaxed); }
  void lock() {
    if (!enabled()) return held_.store(true, std::memory_order_relaxed);
    if (held_.exchange(true, std::memory_order_acquire)) wait();
  }
  // For a fast path, which has another way to go if this fails.
  bool try_enter() {
    if (enabled()) [[unlikely]]
      return try_lock();
    return enter_alone();
  }
  // The same, but it fails whenever the lock is switched on.
  bool try_enter_alone() { return !enabled() && enter_alone(); }
  bool try_lock() { return !held_.exchange(true, std::memory_order_acquire); }
  void unlock() { held_.store(false, std::memory_order_release); }

  // For a thread that the application's promise does not cover. A thread that has just entered
  // may not be visible yet, so the caller must let some time pass before it takes the lock.
  void enable() { enabled_.store(true); }

 private:
  bool enter_alone() {
    held_.store(true, std::memory_order_relaxed);
    return true;
  }
  void wait();

  std::atomic<bool> enabled_;
  std::atomic<bool> held_{false};
};

}  // namespace keel
