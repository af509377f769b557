// keel's implementation of libfabric's fid_mem_monitor hooks.
#pragma once

#include <rdma/fi_ext.h>

#include <atomic>

#include "base/error.h"
#include "base/range.h"
#include "memory/userfault.h"

namespace keel::memory {

class MonitorService;

// One cache's handle on the process's userfaultfd, which runs while any handle is started.
class Monitor {
 public:
  enum class Client {
    // Holds no lock when it calls a hook, so hooks may deliver notifications on its thread.
    own_cache,
    // libfabric's core calls the hooks under the lock that its notify takes, and version 1.17
    // never unsubscribes.
    foreign_cache,
  };

  explicit Monitor(Client client, Watchable kind = Watchable::anonymous);
  Monitor(const Monitor&) = delete;
  Monitor& operator=(const Monitor&) = delete;
  ~Monitor() { stop(); }

  fid_mem_monitor& hooks() { return handle_.hooks; }
  // The monitor behind `hooks`, or null if they are not keel's.
  static Monitor* of(fid_mem_monitor* hooks);
  // Needs a started monitor. While the epoch keeps its value, no watched memory has been unmapped.
  const std::atomic<uint64_t>& epoch() const;
  // Needs a started monitor. See WatchTable::watched_around.
  Range watched_around(Range range) const;
  // A device serves a key without calling us, so a change to memory must have revoked the key
  // before a peer hears from the thread that made the change. Every send therefore calls
  // `catch_up`, or checks that `events_behind` is 0. Relaxed is enough: that thread's own system
  // call has returned since the count rose.
  static uint64_t events_behind() { return pending_events.load(std::memory_order_relaxed); }
  static void catch_up() noexcept {
    if (events_behind() != 0) [[unlikely]]
      deliver_pending();
  }

  // Why `start` failed.
  const Error& failure() const { return failure_; }

 private:
  friend class MonitorService;
  struct Handle {
    fid_mem_monitor hooks;
    Monitor* monitor;
  };
  static fi_ops_mem_monitor hook_table;

  int start();
  void stop();
  [[gnu::cold]] static void deliver_pending() noexcept;

  Handle handle_{};
  const Client client_;
  const Watchable kind_;
  MonitorService* service_ = nullptr;
  Error failure_;
};

}  // namespace keel::memory
