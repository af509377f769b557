// Where finished operations are recorded: completion queues and counters. Several workers may
// share one, so each has a lock. It is taken after a worker's lock, and no lock is taken under it.
#pragma once

#include <rdma/fi_eq.h>

#include <atomic>
#include <deque>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "base/assert.h"
#include "base/error.h"
#include "base/event_set.h"
#include "base/lock.h"

namespace keel::proto {

// Wakes the threads that sleep on a queue or counter.
class Wakeup {
 public:
  explicit Wakeup(bool threaded) : lock(threaded) {}

  int enable() { return event_.emplace().fd(); }

  // `signal`, `arm` and `signals` need the lock.
  void signal() {
    if (armed_) [[unlikely]]
      raise();
  }
  // Fails while a sleeper has yet to see the last signal, which clearing the event would lose.
  bool arm() {
    if (raised_ && sleepers != 0) return false;
    if (std::exchange(raised_, false)) event_->clear();
    return armed_ = true;
  }
  // Changes with each signal that comes while armed.
  unsigned signals() const { return count_; }

  // Also guards the queue or counter that owns this Wakeup.
  OptionalLock lock;
  unsigned sleepers = 0;

 private:
  [[gnu::noinline]] void raise() {
    armed_ = false;
    raised_ = true;
    ++count_;
    event_->raise();
  }

  bool armed_ = false;
  bool raised_ = false;
  unsigned count_ = 0;
  std::optional<EventFd> event_;
};

// A peek that finds nothing is reported as an error, but is too common to carry a Failure.
enum class Outcome : uint8_t { succeeded, failed, missed };

struct Completion {
  fi_cq_tagged_entry entry;
  fi_addr_t source;
  Outcome outcome;
};

struct Failure {
  Error error;
  // The bytes of a message that did not fit.
  size_t overflow;
};

// It grows as needed: MPIs pass a batch size as the queue's size.
class CompletionQueue {
 public:
  explicit CompletionQueue(bool threaded) : wakeup(threaded) {}

  // The pushes take the lock, unless they write to a lent array. They return false if there is no
  // memory to grow.
  bool push(const fi_cq_tagged_entry& entry, fi_addr_t source) noexcept {
    if (loan_room_ == 0) return push_to_ring({entry, source, Outcome::succeeded});
    *loan_next_ = entry;
    use_loan(1);
    return true;
  }
  bool push_miss(const fi_cq_tagged_entry& entry) noexcept {
    end_loan();
    return push_to_ring({entry, FI_ADDR_NOTAVAIL, Outcome::missed});
  }
  bool push_failure(const fi_cq_tagged_entry& entry, fi_addr_t source, Failure failure) noexcept;
  // Shrinks a ring that a burst has made large. Takes the lock.
  void trim() noexcept;

  // A reader that finds the queue empty may lend its array while it drives progress, and
  // successes then go straight there. Only for a queue that one thread reads and one worker
  // writes, under that worker's lock.
  void lend(fi_cq_tagged_entry* entries, size_t count) {
    KEEL_ASSERT(empty());
    loan_next_ = entries;
    loan_room_ = count;
  }
  // Returns the end of what was written.
  fi_cq_tagged_entry* reclaim() {
    loan_room_ = 0;
    return loan_next_;
  }
  // What is left of the lent array. A caller may write successes there itself, and then passes
  // their number to `use_loan`.
  std::span<fi_cq_tagged_entry> loan() const { return {loan_next_, loan_room_}; }
  void use_loan(size_t count) {
    loan_next_ += count;
    loan_room_ -= count;
  }

  // Without the lock, the answer is only a hint.
  bool empty() const { return size() == 0; }
  size_t size() const { return size_.load(std::memory_order_relaxed); }

  // From here on, the public functions need the lock.
  const Completion& front() const { return ring_[head_ & mask_]; }
  bool has_error() const { return !failures_.empty() || misses_ != 0; }
  // Each pop needs `front()` to have the outcome that the pop names.
  Failure pop_failure();
  void pop_miss() {
    KEEL_ASSERT(!empty() && front().outcome == Outcome::missed);
    drop(1);
    --misses_;
  }

  // Passes up to `limit` completions to `visit(number, completion)`, stopping at an error.
  template <class Visitor>
  size_t pop_successes(size_t limit, Visitor visit) {
    const Completion* ring = ring_.data();
    const size_t head = head_;
    const size_t mask = mask_;
    limit = std::min(limit, size());
    size_t taken = 0;
    for (; taken < limit && ring[(head + taken) & mask].outcome == Outcome::succeeded; ++taken)
      visit(taken, ring[(head + taken) & mask]);
    drop(taken);
    return taken;
  }

  Wakeup wakeup;

 private:
  // A debug build starts small, so that its tests make the queue grow.
  static constexpr size_t kFirstSize = kDebugBuild ? 2 : 128;

  // Later successes must not pass an error by going to the lent array. Several threads may get here
  // without the lock, but not during a loan, so the test avoids a data race.
  void end_loan() {
    if (loan_room_ != 0) loan_room_ = 0;
  }
  bool push_to_ring(const Completion& completion) noexcept {
    const std::lock_guard guard(wakeup.lock);
    if (size() > mask_ && !resize(2 * ring_.size())) [[unlikely]]
      return false;
    if (completion.outcome == Outcome::missed) ++misses_;
    append(completion);
    return true;
  }
  void append(const Completion& completion) {
    const size_t before = size();
    ring_[(head_ + before) & mask_] = completion;
    size_.store(before + 1, std::memory_order_relaxed);
    wakeup.signal();
  }
  void drop(size_t count) {
    head_ += count;
    size_.store(size() - count, std::memory_order_relaxed);
  }
  bool resize(size_t size) noexcept;

  fi_cq_tagged_entry* loan_next_ = nullptr;
  size_t loan_room_ = 0;
  std::vector<Completion> ring_ = std::vector<Completion>(kFirstSize);
  size_t mask_ = kFirstSize - 1;
  size_t head_ = 0;
  // Atomic only so that `size` can give a hint without the lock. The lock orders everything else.
  std::atomic<size_t> size_{0};
  // One for each failed completion in the ring, in the same order.
  std::deque<Failure> failures_;
  size_t misses_ = 0;
};

struct Counter {
  explicit Counter(bool threaded) : wakeup(threaded) {}

  // Takes the lock.
  void count(bool succeeded) noexcept {
    const std::lock_guard guard(wakeup.lock);
    ++(succeeded ? successes : errors);
    wakeup.signal();
  }

  uint64_t successes = 0;
  uint64_t errors = 0;
  Wakeup wakeup;
};

}  // namespace keel::proto
