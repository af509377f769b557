#include "base/pacer.h"

#include <sched.h>

#include <algorithm>

#include "base/clock.h"

namespace keel {
namespace {

// A yield that takes longer has let another task run.
constexpr Nanos kLoneYield = 2 * kMicrosecond;
// One that takes longer still went to a task that computes. Yielding to that at every message
// would cost a time slice each, whereas polling first costs it little.
constexpr Nanos kPollersYield = kMillisecond;

}  // namespace

void Pacer::yield() {
  unsigned patience = patience_.load(std::memory_order_relaxed);
  if (group_.has_worked.load(std::memory_order_relaxed)) {
    group_.has_worked.store(false, std::memory_order_relaxed);
    return set_polls_left(patience);
  }
  const Nanos start = now();
  sched_yield();
  const Nanos elapsed = now() - start;
  patience = std::min(2 * patience + 1, kMostPatience);
  if (elapsed > kLoneYield) patience = elapsed < kPollersYield ? kLeastPatience : kMostPatience;
  patience_.store(patience, std::memory_order_relaxed);
  set_polls_left(patience);
}

}  // namespace keel
