// Where finished operations are recorded: completion queues and counters. Several workers may
// share one, so each has a lock, which is taken after a worker's and with no other inside it.
#pragma once

#include <rdma/fi_eq.h>

#include <atomic>
#include <deque>
#include <mutex>
#include <optional>
#include <vector>

#include "base/assert.h"
#include "base/error.h"
#include "base/event_set.h"
#include "base/threads.h"

namespace keel::proto {

// Wakes the threads that sleep on a queue or counter.
class Alarm {
 public:
  explicit Alarm(bool threaded) : lock(threaded) {}

  int enable() { return signal_.emplace().fd(); }

  // The rest need the lock.
  void ring() {
    if (armed_) [[unlikely]]
      raise();
  }
  // Fails while a sleeper has yet to see the last ring, which clearing it would lose.
  bool arm() {
    if (raised_ && sleepers != 0) return false;
    if (std::exchange(raised_, false)) signal_->clear();
    return armed_ = true;
  }
  // Changes with each ring that finds it armed.
  unsigned rings() const { return rings_; }

  // It also guards the queue or counter.
  OptionalLock lock;
  unsigned sleepers = 0;

 private:
  [[gnu::noinline]] void raise() {
    armed_ = false;
    raised_ = true;
    ++rings_;
    signal_->raise();
  }

  bool armed_ = false;
  bool raised_ = false;
  unsigned rings_ = 0;
  std::optional<Signal> signal_;
};

struct Completion {
  fi_cq_tagged_entry entry;
  fi_addr_t source;
  bool failed;
};

struct Failure {
  Error error;
  // The bytes of a message that did not fit.
  size_t overflow;
};

// It grows as needed: MPIs pass a batch size as the queue's size.
class CompletionQueue {
 public:
  explicit CompletionQueue(bool threaded) : alarm(threaded) {}

  // These three take the lock. The first two return false if there is no memory to grow.
  bool push(const fi_cq_tagged_entry& entry, fi_addr_t source) noexcept {
    const std::lock_guard guard(alarm.lock);
    if (size() > mask_ && !resize(2 * ring_.size())) [[unlikely]]
      return false;
    append({entry, source, false});
    return true;
  }
  bool push_failure(const fi_cq_tagged_entry& entry, fi_addr_t source, Failure failure) noexcept;
  // Frees what a burst has left.
  void trim() noexcept;

  // Without the lock, the answer is only a hint.
  bool empty() const { return size() == 0; }
  size_t size() const {
    return tail_.load(std::memory_order_relaxed) - head_.load(std::memory_order_relaxed);
  }

  // The rest need the lock.
  const Completion& front() const { return ring_[head_.load(std::memory_order_relaxed) & mask_]; }
  bool has_failure() const { return !failures_.empty(); }
  // For a front that has failed.
  Failure pop_failure();

  // Passes up to `limit` completions to `visit(number, completion)`, stopping at a failure.
  template <class Visitor>
  size_t pop_successes(size_t limit, Visitor visit) {
    const Completion* ring = ring_.data();
    const size_t head = head_.load(std::memory_order_relaxed);
    const size_t mask = mask_;
    limit = std::min(limit, size());
    size_t taken = 0;
    for (; taken < limit && !ring[(head + taken) & mask].failed; ++taken)
      visit(taken, ring[(head + taken) & mask]);
    head_.store(head + taken, std::memory_order_relaxed);
    return taken;
  }

  Alarm alarm;

 private:
  // A debug build starts small, so that its tests make the queue grow.
  static constexpr size_t kFirstSize = kDebugBuild ? 2 : 128;

  void append(const Completion& completion) {
    const size_t tail = tail_.load(std::memory_order_relaxed);
    ring_[tail & mask_] = completion;
    tail_.store(tail + 1, std::memory_order_relaxed);
    alarm.ring();
  }
  bool resize(size_t size) noexcept;

  std::vector<Completion> ring_ = std::vector<Completion>(kFirstSize);
  size_t mask_ = kFirstSize - 1;
  // Atomic only for the hint. The lock orders everything else.
  std::atomic<size_t> head_{0};
  std::atomic<size_t> tail_{0};
  // One for each failed completion in the ring, in the same order.
  std::deque<Failure> failures_;
};

struct Counter {
  explicit Counter(bool threaded) : alarm(threaded) {}

  // Takes the lock.
  void count(bool succeeded) noexcept {
    const std::lock_guard guard(alarm.lock);
    ++(succeeded ? successes : errors);
    alarm.ring();
  }

  uint64_t successes = 0;
  uint64_t errors = 0;
  Alarm alarm;
};

}  // namespace keel::proto
