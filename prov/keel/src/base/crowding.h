// Whether a polling thread has to share its core with several others, as in an oversubscribed job.
#pragma once

#include <pthread.h>

#include <atomic>

#include "base/clock.h"

namespace keel {

class Crowding {
 public:
  // On an oversubscribed core, a process that is silent for less than this is probably descheduled.
  static constexpr Nanos kLongestTurn = 50 * kMillisecond;

  // What the calling thread has had of its core so far.
  struct Usage {
    static Usage of_this_thread() noexcept;

    pthread_t thread{};
    Nanos running = 0;
    long sleeps = 0;
    long preemptions = 0;
  };

  // Whether it is time to call `judge`.
  bool is_due(Nanos time) const noexcept;
  // Updates `is_crowded` from the change in `usage` since the previous call.
  void judge(Nanos time, const Usage& usage) noexcept;

  // Any thread may ask. It is only a hint.
  bool is_crowded() const noexcept { return is_crowded_.load(std::memory_order_relaxed); }

 private:
  Nanos sampled_at_ = 0;
  Usage last_;
  std::atomic<bool> is_crowded_{false};
};

}  // namespace keel
