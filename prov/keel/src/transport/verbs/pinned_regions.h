// The regions that the application has registered under FI_MR_ALLOCATED, in memory of any kind.
//
// The application has promised that their pages stay in place. But an MPI that caches regions
// misses some changes, so each region is watched as a cached registration is. A change ends its
// registrations and its device's key. Its transfers then use the cache, and peers' RMA on it goes
// through this process. A region that cannot be watched is never kept: it has no such key, and each
// transfer registers its own bytes.
#pragma once

#include <mutex>
#include <unordered_map>

#include "base/list.h"
#include "base/settings.h"
#include "memory/cache.h"
#include "memory/monitor.h"
#include "memory/regions.h"
#include "transport/verbs/handles.h"

namespace keel::verbs {

class Device;

// A domain's workers share it, so any thread may call it.
class PinnedRegions {
 public:
  struct Pin {
    Range range;
    // For our own transfers. If the region has no key, it may be made at the first of them.
    Handle<ibv_mr> local;
    unsigned rights = 0;
    // The remote rights that transfers will lend to peers, going by the region's local access.
    unsigned lent_rights = 0;
    // Has the key of a region that is addressed by offset. Devices disagree on whether local
    // addresses follow suit, so our own transfers do not use it.
    Handle<ibv_mr> by_offset;
    // Further registrations, which peers may read or write, for where no window can grant a right
    // that `local` lacks. Each is made with `local` if its right is in `lent_rights`, or else at
    // first use.
    Handle<ibv_mr> readable;
    Handle<ibv_mr> writable;
    bool local_has_key = false;
    bool has_failed = false;
    // No new transfer may use a pin that `is_closed` or `is_losing_key`.
    bool is_closed = false;
    bool is_losing_key = false;
    memory::Desc desc{};
    bool is_subscribed = false;
    bool is_unwatchable = false;

    // The fields below need `watch_mutex_`, as does `by_offset`. While `users` is 0, so do the
    // other registrations.
    unsigned users = 0;
    bool is_stale = false;
    uintptr_t start = 0;
    SetHook in_watched;
    ListHook in_stale;
  };

  PinnedRegions(Device& device, const Settings& settings);

  // See Driver::pin and Driver::unpin.
  void pin(memory::Region& region, bool wants_key, bool is_device_in_use);
  bool unpin(memory::Desc desc, memory::Unpin what) noexcept;

  struct Lease {
    Pin* pin = nullptr;
    ibv_mr* registration = nullptr;
  };
  // Empty unless the region of `desc` covers the range with the pages that are there now, and can
  // have these rights. `may_register` allows a registration for this transfer alone.
  Lease acquire(memory::Desc desc, Range range, unsigned rights, bool may_register) noexcept;
  // A registration of any memory, which ends with its release. Empty if it cannot be made.
  Lease acquire_once(Range range, unsigned rights) noexcept;
  void release(Pin& pin) noexcept;
  // For Device::expect_strangers. A key that a transfer is using goes when the transfer ends.
  void take_back_keys() noexcept;

  // Called when the pages of `range` have changed. Takes only `watch_mutex_`.
  void invalidate(Range range) noexcept;
  // Any thread may ask.
  Stats counters() const {
    Stats stats;
    stats.mr_stale_regions = stale_count_.load(std::memory_order_relaxed);
    stats.mr_uncached = once_count_.load(std::memory_order_relaxed);
    return stats;
  }

 private:
  Handle<ibv_mr> register_pages(Range range, uint64_t address, unsigned access) noexcept;
  void deregister(Handle<ibv_mr>& registration, Range range) noexcept;
  void pin_locally(Pin& pin, unsigned remote_access, bool has_key) noexcept;
  bool withdraw_local_key(Pin& pin) noexcept;
  ibv_mr* registration_with(Pin& pin, unsigned rights) noexcept;
  Lease register_once(Range range, unsigned rights) noexcept;
  void destroy(Pin& pin) noexcept;

  Pin& make_pin(Range range);
  bool watch(Pin& pin) noexcept;
  void unwatch(Pin& pin) noexcept;
  void unwatch_stale() noexcept;
  bool begin_use(Pin& pin) noexcept;
  // Returns whether the pin has no user left.
  bool end_use(Pin& pin) noexcept;
  void deregister_all(Pin& pin) noexcept;

  Device& device_;
  const bool may_watch_;
  // It is taken before the cache's locks and the monitor's.
  std::mutex mutex_;
  // Notifications come from within any call to the monitor or the cache, so neither is called with
  // this held, except for Cache::give_back, which takes no lock.
  std::mutex watch_mutex_;
  std::unordered_map<memory::Desc, Pin> pins_;
  Index<Pin, &Pin::in_watched, KeyIn<Pin, uintptr_t, &Pin::start>> watched_;
  // No watched region is longer, which bounds the search for those that hold an address.
  size_t longest_ = 0;
  // Stale pins that have yet to end their subscriptions.
  List<Pin, &Pin::in_stale> stale_;
  std::atomic<uint64_t> stale_count_{0};
  std::atomic<uint64_t> once_count_{0};
  // Last, so that notifications end first.
  memory::Monitor monitor_{memory::Monitor::Client::own_cache, memory::Watchable::any};
};

}  // namespace keel::verbs
