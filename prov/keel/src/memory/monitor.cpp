#include "memory/monitor.h"

#include <poll.h>

#include <mutex>
#include <vector>

#include "base/per_process.h"
#include "base/threads.h"
#include "memory/watch_table.h"

namespace keel::memory {

// Turns logged events into notifications. There is one per process, because an area can belong
// to only one userfaultfd.
class MonitorService {
 public:
  static MonitorService& join(Monitor& monitor);
  void leave(Monitor& monitor);
  static void deliver_pending();

  const Userfault& userfault() const { return userfault_; }

  Range watched_around(Range range) { return table_.watched_around(range); }

  int subscribe(Monitor& monitor, Range range) {
    const int failure = table_.subscribe(&monitor, range, monitor.kind_);
    dispatch_events(monitor);
    return -failure;
  }

  void unsubscribe(Monitor& monitor, Range range) {
    table_.unsubscribe(&monitor, range);
    dispatch_events(monitor);
  }

  bool valid(Monitor& monitor, Range range) {
    if (!table_.intact(&monitor, range, monitor.kind_)) return false;
    if (monitor.client_ == Monitor::Client::foreign_cache)
      return !userfault_.log_touches(range) && table_.is_subscribed(&monitor, range);
    if (userfault_.has_events()) deliver();
    return true;
  }

 private:
  struct Registry {
    // Serialises starting and stopping.
    std::mutex mutex;
    MonitorService* service = nullptr;
  };

  MonitorService() : notifier_(start_thread("keel-notify", [this] { notify_until_stopped(); })) {}
  ~MonitorService() {
    stopping_ = true;
    userfault_.logged().raise();
    notifier_.join();
  }

  void deliver();
  void notify_until_stopped();
  void dispatch_events(const Monitor& monitor) {
    if (monitor.client_ == Monitor::Client::own_cache) {
      deliver();
    } else {
      userfault_.logged().raise();
    }
  }

  const unsigned generation_ = fork_generation();
  Userfault userfault_;
  WatchTable table_{userfault_};
  // Held while clients are notified; it also guards `monitors_`.
  std::mutex delivery_mutex_;
  std::vector<Monitor*> monitors_;
  std::atomic<bool> stopping_{false};
  std::thread notifier_;
};

MonitorService& MonitorService::join(Monitor& monitor) {
  auto& shared = per_process<Registry>();
  const std::lock_guard lock(shared.mutex);
  if (shared.service == nullptr) shared.service = new MonitorService;
  const std::lock_guard delivery(shared.service->delivery_mutex_);
  shared.service->monitors_.push_back(&monitor);
  return *shared.service;
}

void MonitorService::leave(Monitor& monitor) {
  if (generation_ != fork_generation()) return;
  auto& shared = per_process<Registry>();
  const std::lock_guard lock(shared.mutex);
  table_.unsubscribe_overlapping(&monitor, {0, UINTPTR_MAX}, UINT64_MAX);
  {
    const std::lock_guard delivery(delivery_mutex_);
    std::erase(monitors_, &monitor);
  }
  if (monitors_.empty()) {
    delete std::exchange(shared.service, nullptr);
  } else {
    dispatch_events(monitor);
  }
}

void MonitorService::deliver_pending() {
  auto& shared = per_process<Registry>();
  const std::lock_guard lock(shared.mutex);
  // With no service, `pending_events` is left over from one that has stopped, or from our parent's.
  if (shared.service == nullptr) return pending_events.store(0);
  shared.service->userfault_.await_reader();
  shared.service->deliver();
}

void MonitorService::deliver() {
  const std::lock_guard lock(delivery_mutex_);
  while (const std::optional<MemoryEvent> event = userfault_.oldest_event()) {
    for (Monitor* monitor : monitors_) {
      const bool foreign = monitor->client_ == Monitor::Client::foreign_cache;
      const uint64_t serial = foreign ? table_.next_serial() : 0;
      fid_mem_monitor& hooks = monitor->hooks();
      if (hooks.import_ops != nullptr)
        hooks.import_ops->notify(&hooks, event->range.pointer(), event->range.size());
      if (foreign) table_.unsubscribe_overlapping(monitor, event->range, serial);
    }
    table_.apply(*event);
    userfault_.drop_oldest_event();
  }
  if (table_.release_unused()) userfault_.logged().raise();
}

void MonitorService::notify_until_stopped() {
  pollfd logged{userfault_.logged().fd(), POLLIN, 0};
  for (int timeout_ms = -1; !stopping_;) {
    poll(&logged, 1, timeout_ms);
    userfault_.logged().clear();
    try {
      deliver();
      const std::optional<Nanos> wait = table_.release_overdue();
      timeout_ms = wait ? static_cast<int>(*wait / kMillisecond) + 1 : -1;
    } catch (const std::bad_alloc&) {
      // The event stays in the log, where it keeps its range from being valid.
    }
  }
}

namespace {

template <class Result, class Hook>
Result without_throwing(Result on_failure, Hook hook) noexcept {
  try {
    return hook();
  } catch (const std::bad_alloc&) {
    return on_failure;
  }
}

}  // namespace

fi_ops_mem_monitor Monitor::hook_table = {
    .size = sizeof(fi_ops_mem_monitor),
    .start =
        [](fid_mem_monitor* hooks) {
          return without_throwing(-FI_ENOMEM, [&] { return of(hooks)->start(); });
        },
    .stop =
        [](fid_mem_monitor* hooks) {
          without_throwing(0, [&] {
            of(hooks)->stop();
            return 0;
          });
        },
    .subscribe =
        [](fid_mem_monitor* hooks, const void* data, size_t size) {
          Monitor& monitor = *of(hooks);
          if (monitor.service_ == nullptr) return -FI_EOPBADSTATE;
          if (size == 0) return -FI_EINVAL;
          return without_throwing(-FI_ENOMEM, [&] {
            return monitor.service_->subscribe(monitor, Range::of(data, size));
          });
        },
    .unsubscribe =
        [](fid_mem_monitor* hooks, const void* data, size_t size) {
          Monitor& monitor = *of(hooks);
          if (monitor.service_ == nullptr) return;
          without_throwing(0, [&] {
            monitor.service_->unsubscribe(monitor, Range::of(data, size));
            return 0;
          });
        },
    .valid =
        [](fid_mem_monitor* hooks, const void* data, size_t size) {
          Monitor& monitor = *of(hooks);
          return monitor.service_ != nullptr && without_throwing(false, [&] {
                   return monitor.service_->valid(monitor, Range::of(data, size));
                 });
        },
};

void Monitor::deliver_pending() noexcept {
  without_throwing(0, [] {
    MonitorService::deliver_pending();
    return 0;
  });
}

Monitor::Monitor(Client client, Watchable kind) : client_(client), kind_(kind) {
  handle_.hooks.fid.fclass = FI_CLASS_MEM_MONITOR;
  handle_.hooks.export_ops = &hook_table;
  handle_.monitor = this;
}

Monitor* Monitor::of(fid_mem_monitor* hooks) {
  return hooks->export_ops == &hook_table ? reinterpret_cast<Handle*>(hooks)->monitor : nullptr;
}

const std::atomic<uint64_t>& Monitor::epoch() const { return service_->userfault().reads(); }

Range Monitor::watched_around(Range range) const { return service_->watched_around(range); }

int Monitor::start() {
  try {
    if (service_ == nullptr) service_ = &MonitorService::join(*this);
    return 0;
  } catch (const Error& error) {
    failure_ = error;
    return -error.code();
  }
}

void Monitor::stop() {
  if (service_ != nullptr) std::exchange(service_, nullptr)->leave(*this);
}

}  // namespace keel::memory
