// The workers that one queue, counter or progress thread drives, and sleeps on.
#pragma once

#include "core/worker.h"

namespace keel::core {

// It takes the locks that it needs, so the caller must hold no worker's.
class WorkerSet {
 public:
  // `wakeup` is signalled for whatever a sleeper waits for.
  WorkerSet(proto::Wakeup& wakeup, bool can_sleep, Poller poller = Poller::application);
  WorkerSet(const WorkerSet&) = delete;
  WorkerSet& operator=(const WorkerSet&) = delete;
  ~WorkerSet();

  void attach(Worker& worker);
  void detach(Worker& worker) noexcept;
  void detach_all() noexcept;

  // Returns whether anything happened.
  bool progress() noexcept {
    const std::lock_guard guard(lock_);
    // Locking a returned gate switches it off again.
    if (gate.is_returned()) const std::lock_guard gate_guard(gate);
    bool worked = false;
    unsigned cost = 1;
    for (Worker* worker : workers_) {
      const std::lock_guard worker_guard(worker->lock);
      worked |= as_poller(*worker, &Worker::progress);
      if (!worked) cost += worker->extra_poll_cost();
    }
    idle_cost_.store(cost, std::memory_order_relaxed);
    return worked;
  }
  // What the last `progress` cost if it found nothing, counted in quick polls.
  unsigned idle_cost() const { return idle_cost_.load(std::memory_order_relaxed); }

  // The set's worker if it has exactly one, or null. Only for a thread that has entered `gate`
  // alone: `attach` and `detach` need a LockBias::Visit, which waits for that thread to leave.
  Worker* sole() const { return sole_; }
  OptionalLock gate;

  // If the caller may sleep, it gets the wakeup's lock. It must then check once more that it has
  // nothing to return, and may pass the lock to `sleep`.
  std::unique_lock<OptionalLock> prepare_to_sleep() noexcept;
  // A negative timeout waits for ever. Returns false if a signal handler has run.
  bool sleep(std::unique_lock<OptionalLock> wakeup_guard, int timeout_ms) noexcept;

  void also_wake_for(int fd) { events_->add(fd); }
  // Negative if the set was made without `can_sleep`.
  int wait_fd() const { return events_ ? events_->fd() : -1; }

 private:
  bool as_poller(Worker& worker, bool (Worker::*step)() noexcept) const noexcept {
    if (poller_ == Poller::application) [[likely]]
      return (worker.*step)();
    worker.protocols().poller = poller_;
    const bool result = (worker.*step)();
    worker.protocols().poller = Poller::application;
    return result;
  }
  void find_sole() { sole_ = workers_.size() == 1 ? workers_.front() : nullptr; }

  // Guards `workers_`, so that a worker cannot close while it is being driven. It is always on,
  // since its holder may wait for the background thread to return a worker's lock.
  OptionalLock lock_{true};
  std::vector<Worker*> workers_;
  Worker* sole_ = nullptr;
  // It is read without the lock, and is only a hint.
  std::atomic<unsigned> idle_cost_{1};
  proto::Wakeup& wakeup_;
  const Poller poller_;
  std::optional<EventSet> events_;
};

}  // namespace keel::core
