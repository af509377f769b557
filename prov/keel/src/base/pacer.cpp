#include "base/pacer.h"

#include <pthread.h>
#include <sched.h>
#include <sys/resource.h>

#include <algorithm>

#include "base/clock.h"

namespace keel {
namespace {

// A yield that takes less has let no other task run. On some machines a lone one takes longer, so
// the kernel's count of switches has the last word. Asking for it costs as much as a yield.
constexpr Nanos kLoneYield = 2 * kMicrosecond;
constexpr unsigned kYieldsPerCheck = 32;
// One that takes longer still went to a task that computes. Yielding to that at every message
// would cost a time slice each, whereas polling first costs it little.
constexpr Nanos kPollersYield = kMillisecond;
// Work elsewhere may be another thread's, on another core, so it cannot put a yield off for ever.
constexpr unsigned kMostSkips = 8;

// Who yielded last. Other threads overwrite these, which costs only a needless yield.
std::atomic<const Pacer*> last_pacer{nullptr};
std::atomic<pthread_t> last_thread{};

// A thread that polls several queues yields once a round, or some of its turns would go to
// looking at an unused queue alone.
bool has_just_yielded_elsewhere(const Pacer* pacer) {
  const Pacer* other = last_pacer.load(std::memory_order_relaxed);
  const bool has = other != nullptr && other != pacer &&
                   pthread_equal(last_thread.load(std::memory_order_relaxed), pthread_self()) != 0;
  last_pacer.store(has ? nullptr : pacer, std::memory_order_relaxed);
  last_thread.store(pthread_self(), std::memory_order_relaxed);
  return has;
}

long switches() {
  rusage usage{};
  getrusage(RUSAGE_THREAD, &usage);
  return usage.ru_nivcsw;
}

}  // namespace

void Pacer::yield() {
  unsigned patience = patience_.load(std::memory_order_relaxed);
  const unsigned skips = skips_.load(std::memory_order_relaxed);
  if (skips < kMostSkips && has_any_worked_.load(std::memory_order_relaxed)) {
    has_any_worked_.store(false, std::memory_order_relaxed);
    skips_.store(skips + 1, std::memory_order_relaxed);
  } else if (!has_just_yielded_elsewhere(this)) {
    skips_.store(0, std::memory_order_relaxed);
    patience = yield_and_judge(patience);
    patience_.store(patience, std::memory_order_relaxed);
  }
  set_polls_left(patience);
}

// Returns the new patience.
unsigned Pacer::yield_and_judge(unsigned patience) {
  const bool checks = is_check_due_.exchange(false, std::memory_order_relaxed);
  const long before = checks ? switches() : 0;
  // Far more switches than our own yields: the caller yields too, as Open MPI does in a crowd. Half
  // of its turns would then end without a poll.
  if (checks &&
      before - switches_at_check_.exchange(before, std::memory_order_relaxed) >
          kYieldsPerCheck * 3 / 2 &&
      patience == kLeastPatience)
    return kMostPatience;
  const Nanos start = now();
  sched_yield();
  const Nanos elapsed = now() - start;
  if (elapsed <= kLoneYield || (checks && switches() == before)) {
    trusted_.store(0, std::memory_order_relaxed);
    return std::min(2 * patience + 1, kMostPatience);
  }
  if (elapsed >= kPollersYield) return kMostPatience;
  const unsigned trusted = checks ? kYieldsPerCheck : trusted_.load(std::memory_order_relaxed);
  if (trusted == 0) {
    is_check_due_.store(true, std::memory_order_relaxed);
    return patience;
  }
  trusted_.store(trusted - 1, std::memory_order_relaxed);
  return kLeastPatience;
}

}  // namespace keel
