// Where finished operations are recorded: completion queues and counters.
#pragma once

#include <rdma/fi_eq.h>

#include <deque>
#include <optional>
#include <vector>

#include "base/error.h"
#include "base/event_set.h"

namespace keel::proto {

// Wakes the threads that sleep on a queue or counter. Used under the domain's lock.
class Alarm {
 public:
  int enable() { return signal_.emplace().fd(); }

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

  unsigned sleepers = 0;

 private:
  [[gnu::noinline]] void raise() {
    armed_ = false;
    raised_ = true;
    signal_->raise();
  }

  bool armed_ = false;
  bool raised_ = false;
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
  bool empty() const { return head_ == tail_; }
  size_t size() const { return tail_ - head_; }
  const Completion& front() const { return ring_[head_ & mask_]; }
  void pop() { ++head_; }

  // Passes up to `limit` completions to `visit(number, completion)`, stopping at a failure.
  template <class Visitor>
  size_t pop_successes(size_t limit, Visitor visit) {
    const Completion* ring = ring_.data();
    const size_t head = head_;
    const size_t mask = mask_;
    limit = std::min(limit, size());
    size_t taken = 0;
    for (; taken < limit && !ring[(head + taken) & mask].failed; ++taken)
      visit(taken, ring[(head + taken) & mask]);
    head_ = head + taken;
    return taken;
  }

  Completion& push() {
    if (size() > mask_) [[unlikely]]
      grow();
    alarm.ring();
    return ring_[tail_++ & mask_];
  }

  // One for each failed completion in the ring, in the same order.
  std::deque<Failure> failures;
  Alarm alarm;

 private:
  static constexpr size_t kFirstSize = 128;

  [[gnu::noinline]] void grow() {
    std::vector<Completion> larger(2 * ring_.size());
    for (size_t at = head_; at != tail_; ++at) larger[at & (larger.size() - 1)] = ring_[at & mask_];
    ring_.swap(larger);
    mask_ = ring_.size() - 1;
  }

  std::vector<Completion> ring_ = std::vector<Completion>(kFirstSize);
  size_t mask_ = kFirstSize - 1;
  size_t head_ = 0;
  size_t tail_ = 0;
};

struct Counter {
  uint64_t successes = 0;
  uint64_t errors = 0;
  Alarm alarm;

  void count(bool succeeded) {
    ++(succeeded ? successes : errors);
    alarm.ring();
  }
};

}  // namespace keel::proto
