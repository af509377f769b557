#include "base/pacer.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>

#include "base/clock.h"
#include "base/crowding.h"

namespace keel {
namespace {

// A yield that takes less than this has let no other task run. On some machines such a yield takes
// longer, so the kernel's count of context switches decides. Reading that count costs as much as a
// yield.
constexpr Nanos kLoneYield = 2 * kMicrosecond;
constexpr unsigned kYieldsPerCheck = 32;
// A yield that takes longer than this went to a task that computes. Yielding to that task at every
// message would cost a time slice each, whereas polling first costs the task little.
constexpr Nanos kPollersYield = kMillisecond;
// The most yields in a row that are skipped because some pacer has seen work. That work may be
// another thread's, on another core, so it must not put a yield off for ever.
constexpr unsigned kMostSkips = 8;

// A thread polls its queues in turn, so they share this many idle polls between two yields.
constexpr unsigned kMostPolls = 4096;
constexpr unsigned kLeastShare = 64;
std::atomic<unsigned> pacers{0};

unsigned most_patience() {
  return std::max(kMostPolls / pacers.load(std::memory_order_relaxed), kLeastShare) - 1;
}

// The number of yields by all pacers, and the thread that yielded last. Races cost only a needless
// yield.
std::atomic<unsigned> yields{0};
std::atomic<pthread_t> last_thread{};

// Beside one task that computes, a yield gives the core away for a whole time slice, in which the
// awaited message goes unread. It is then better to poll on, if messages come meanwhile. None come
// if that task is their sender, so this class tries polling on, and scores the outcome.
//
// All pacers share it. Its numbers are only hints, so races do no harm.
class Neighbour {
 public:
  void note_yield(Nanos start, Nanos elapsed) {
    // Among many ranks on one core a yield is shorter, since they yield too, or much longer.
    if (elapsed < kPollersYield || elapsed > kLongestSlice) return void(slices_ = 0);
    if (++slices_ < kSlicesToTry || score_ > 0 || start < next_try_) return;
    score_ = 1;
    waiting_since_ = start + elapsed;
    next_try_ = start + pause_;
    pause_ = std::min<Nanos>(2 * pause_, kLongestPause);
  }

  // For a thread that would yield now. `has_worked` says that a message has come since it last
  // asked.
  bool is_worth_polling(bool has_worked) {
    if (score_ <= 0) return false;
    const Nanos time = now();
    if (has_worked) {
      waiting_since_ = time;
      score_ < kBestScore ? void(++score_) : void(pause_ = kShortestPause);
    }
    if (time - waiting_since_ < kLongestPoll) return true;
    waiting_since_ = time;
    score_ -= kCostOfFailure;
    return false;
  }

 private:
  static constexpr Nanos kLongestSlice = 12 * kMillisecond;
  static constexpr Nanos kLongestPoll = 2 * kMillisecond;
  static constexpr unsigned kSlicesToTry = 4;
  static constexpr int kBestScore = 32;
  static constexpr int kCostOfFailure = 4;
  static constexpr Nanos kShortestPause = 25 * kMillisecond;
  static constexpr Nanos kLongestPause = 1600 * kMillisecond;

  std::atomic<unsigned> slices_{0};
  std::atomic<int> score_{0};
  std::atomic<Nanos> waiting_since_{0};
  std::atomic<Nanos> next_try_{0};
  std::atomic<Nanos> pause_{kShortestPause};
};
Neighbour neighbour;

long switches() { return Crowding::Usage::of_this_thread().preemptions; }

}  // namespace

Pacer::Pacer() {
  ++pacers;
  polls_left_ = patience_ = most_patience();
}

Pacer::~Pacer() { --pacers; }

// A thread that polls several queues yields once a round, or some of its time slices would go to
// polling only an unused queue.
bool Pacer::has_just_yielded_elsewhere() {
  const unsigned count = yields.load(std::memory_order_relaxed);
  if (yields_seen_.exchange(count, std::memory_order_relaxed) != count &&
      pthread_equal(last_thread.load(std::memory_order_relaxed), pthread_self()) != 0)
    return true;
  yields.store(count + 1, std::memory_order_relaxed);
  yields_seen_.store(count + 1, std::memory_order_relaxed);
  last_thread.store(pthread_self(), std::memory_order_relaxed);
  return false;
}

void Pacer::yield() {
  unsigned patience = std::min(patience_.load(std::memory_order_relaxed), most_patience());
  const unsigned skips = skips_.load(std::memory_order_relaxed);
  const bool has_worked = has_any_worked_.load(std::memory_order_relaxed);
  if (neighbour.is_worth_polling(has_worked) || (skips < kMostSkips && has_worked)) {
    if (has_worked) has_any_worked_.store(false, std::memory_order_relaxed);
    skips_.store(std::min(skips + 1, kMostSkips), std::memory_order_relaxed);
  } else if (!has_just_yielded_elsewhere()) {
    skips_.store(0, std::memory_order_relaxed);
    patience = yield_and_judge(patience);
  }
  patience_.store(patience, std::memory_order_relaxed);
  set_polls_left(patience);
}

// Returns the new patience: the number of idle polls before the next yield.
unsigned Pacer::yield_and_judge(unsigned patience) {
  const bool checks = is_check_due_.exchange(false, std::memory_order_relaxed);
  const long before = checks ? switches() : 0;
  // Far more context switches than our own yields mean that the caller yields too, as Open MPI does
  // when oversubscribed. Half of its time slices would then end without a poll.
  if (checks &&
      before - switches_at_check_.exchange(before, std::memory_order_relaxed) >
          kYieldsPerCheck * 3 / 2 &&
      patience == kLeastPatience)
    return most_patience();
  const Nanos start = now();
  sched_yield();
  const Nanos elapsed = now() - start;
  if (elapsed <= kLoneYield || (checks && switches() == before)) {
    trusted_.store(0, std::memory_order_relaxed);
    return std::min(2 * patience + 1, most_patience());
  }
  neighbour.note_yield(start, elapsed);
  if (elapsed >= kPollersYield) return most_patience();
  const unsigned trusted = checks ? kYieldsPerCheck : trusted_.load(std::memory_order_relaxed);
  if (trusted == 0) {
    is_check_due_.store(true, std::memory_order_relaxed);
    return patience;
  }
  trusted_.store(trusted - 1, std::memory_order_relaxed);
  return kLeastPatience;
}

}  // namespace keel
