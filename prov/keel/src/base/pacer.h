// Gives the core away during idle polling, but only as often as someone else wants it.
#pragma once

#include <atomic>

namespace keel {

// Each queue and counter has one, so that threads with their own write to no common cache line.
// Threads may also share one. Its numbers are only hints, so lost updates do no harm.
class Pacer {
 public:
  Pacer();
  Pacer(const Pacer&) = delete;
  Pacer& operator=(const Pacer&) = delete;
  ~Pacer();

  void busy() {
    set_polls_left(patience_.load(std::memory_order_relaxed));
    // Read first, so that the cache line stays shared.
    if (!has_any_worked_.load(std::memory_order_relaxed))
      has_any_worked_.store(true, std::memory_order_relaxed);
  }

  // The idle polls that may pass before the one that yields.
  unsigned polls_left() const { return polls_left_.load(std::memory_order_relaxed); }
  void idle(unsigned polls = 1) {
    const unsigned left = polls_left();
    polls > left ? yield() : set_polls_left(left - polls);
  }

 private:
  static constexpr unsigned kLeastPatience = 0;

  void set_polls_left(unsigned polls) { polls_left_.store(polls, std::memory_order_relaxed); }
  bool has_just_yielded_elsewhere();
  void yield();
  unsigned yield_and_judge(unsigned patience);

  // One thread often polls several queues in turn, and must not yield for those that are unused.
  alignas(128) static inline std::atomic<bool> has_any_worked_{false};

  std::atomic<unsigned> polls_left_{0};
  std::atomic<unsigned> patience_{0};
  std::atomic<unsigned> skips_{0};
  std::atomic<unsigned> yields_seen_{0};
  // How many more slow yields are assumed to have run another task, before the kernel is asked
  // again.
  std::atomic<unsigned> trusted_{0};
  std::atomic<bool> is_check_due_{false};
  std::atomic<long> switches_at_check_{0};
};

}  // namespace keel
