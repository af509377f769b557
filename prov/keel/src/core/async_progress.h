// A domain's one thread. Under FI_PROGRESS_AUTO it drives every worker, and all traffic wakes it.
// Otherwise it stands in for an application that has stopped polling.
//
// In that mode it sleeps without a timeout. A peer that has waited wakes it by one of a worker's
// urgent events, and an unfinished operation of our own by the wakeup timer. If the application
// turns out to be polling, the thread takes no lock of the worker's. Otherwise it serves that
// worker, and sleeps on all its descriptors, until the application is back or nothing has happened
// for a while.
#pragma once

#include <list>
#include <thread>

#include "core/worker.h"
#include "core/worker_set.h"

namespace keel::core {

class AsyncProgress {
 public:
  // Throws if the thread cannot be started. The domain must have no other object yet.
  AsyncProgress(Resources& resources, bool is_automatic);
  AsyncProgress(const AsyncProgress&) = delete;
  AsyncProgress& operator=(const AsyncProgress&) = delete;
  ~AsyncProgress();

  bool is_automatic() const { return driven_.has_value(); }

  // The caller of `attach` or `detach` must hold no worker's lock.
  void attach(Worker& worker);
  void detach(Worker& worker) noexcept;
  // For a process that exits. It waits only briefly, since the exiting thread may hold a lock that
  // the progress thread needs.
  void stop() noexcept;

 private:
  struct Entry {
    Worker& worker;
    // The entry's epoll tag. It is never reused, so an event for a worker that has gone cannot
    // reach a later one.
    uint64_t number;
    // The worker's poll count when the thread last examined or served it.
    unsigned poll_count = 0;
    // When to look again, or to wake while serving.
    std::optional<Nanos> due{};
    Nanos grace = 0;
    bool had_urgent_event = false;
    bool has_event = false;
    bool is_served = false;
    // The worker's `event_fd` is in `events_`.
    bool hears_all_events = false;
    std::optional<Nanos> last_work{};
    Nanos served_since = 0;
  };

  void run() noexcept;
  std::optional<Nanos> take_turn() noexcept;
  std::optional<Nanos> drive_all() noexcept;
  bool read_events(Nanos time) noexcept;
  void examine(Entry& entry, Nanos time) noexcept;
  void serve(Entry& entry) noexcept;
  bool serve_locked(Entry& entry) noexcept;
  void leave(Entry& entry) noexcept;

  Resources& resources_;
  WakeupTimer wakeup_timer_;
  EventSet events_;
  // These serve FI_PROGRESS_AUTO, which has no entries.
  proto::Wakeup wakeup_{true};
  std::optional<WorkerSet> driven_;
  // Guards `entries_` and each entry. It is taken after the domain's mutex and before a worker's
  // lock.
  OptionalLock lock_{true};
  // When to look again at the workers whose only work is their associations' periodic checks.
  std::optional<Nanos> checks_due_;
  std::list<Entry> entries_;
  uint64_t entries_made_ = 0;
  std::atomic<bool> is_stopping_{false};
  std::atomic<bool> has_stopped_{false};
  std::thread thread_;
};

}  // namespace keel::core
