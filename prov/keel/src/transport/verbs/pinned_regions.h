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
    // For our own transfers. Unless it has the key, it may be made at the first of them.
    Handle<ibv_mr> local;
    unsigned rights = 0;
    // Has the key of a region that is addressed by offset. Devices disagree on whether local
    // addresses follow suit, so it is not used for those.
    Handle<ibv_mr> by_offset;
    bool local_has_key = false;
    bool has_failed = false;
    bool is_closed = false;
    unsigned users = 0;
    memory::Desc desc{};
  };

  explicit PinnedRegions(Device& device) : device_(device) {}

  // As Driver's.
  void pin(memory::Region& region, bool wants_key, bool is_device_in_use);
  bool unpin(memory::Desc desc) noexcept;

  // Null unless that region covers the range with these rights.
  Pin* acquire(memory::Desc desc, Range range, unsigned rights) noexcept;
  void release(Pin& pin) noexcept;

 private:
  Handle<ibv_mr> register_pages(Range range, uint64_t address, unsigned access) noexcept;
  void deregister(Handle<ibv_mr>& registration, Range range) noexcept;
  void pin_locally(Pin& pin, unsigned remote_access, bool has_key) noexcept;
  void destroy(Pin& pin) noexcept;

  Device& device_;
  // It is taken before the cache's locks.
  std::mutex mutex_;
  std::unordered_map<memory::Desc, Pin> pins_;
};

}  // namespace keel::verbs
