// The regions that the application has registered under FI_MR_ALLOCATED. Their pages stay in place,
// so they need no monitor, and may be of any kind.
//
// A transfer finds one by its `desc`, and never by address: an MPI that caches regions closes one
// only some time after its memory has been freed, and other pages may be there by then.
#pragma once

#include <mutex>
#include <unordered_map>

#include "memory/cache.h"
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
    // addresses follow suit, so it is not used for those.
    Handle<ibv_mr> by_offset;
    // Where no window can grant a right that `local` lacks: one that peers may read, and one that
    // they may write. Each is made with `local` if it is in `lent_rights`, or else at first use.
    Handle<ibv_mr> readable;
    Handle<ibv_mr> writable;
    bool local_has_key = false;
    bool has_failed = false;
    // In both cases no new transfer may use it.
    bool is_closed = false;
    bool is_losing_key = false;
    unsigned users = 0;
    memory::Desc desc{};
  };

  explicit PinnedRegions(Device& device) : device_(device) {}

  // As Driver's.
  void pin(memory::Region& region, bool wants_key, bool is_device_in_use);
  bool unpin(memory::Desc desc, memory::Unpin what) noexcept;

  struct Hold {
    Pin* pin = nullptr;
    ibv_mr* registration = nullptr;
  };
  // Empty unless that region covers the range, and can have these rights.
  Hold acquire(memory::Desc desc, Range range, unsigned rights) noexcept;
  void release(Pin& pin) noexcept;

 private:
  Handle<ibv_mr> register_pages(Range range, uint64_t address, unsigned access) noexcept;
  void deregister(Handle<ibv_mr>& registration, Range range) noexcept;
  void pin_locally(Pin& pin, unsigned remote_access, bool has_key) noexcept;
  bool withdraw_local_key(Pin& pin) noexcept;
  ibv_mr* registration_with(Pin& pin, unsigned rights) noexcept;
  void destroy(Pin& pin) noexcept;

  Device& device_;
  // It is taken before the cache's locks.
  std::mutex mutex_;
  std::unordered_map<memory::Desc, Pin> pins_;
};

}  // namespace keel::verbs
