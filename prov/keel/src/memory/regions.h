// The regions that an application has opened to RMA, by key.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <unordered_map>

#include "base/address.h"
#include "base/lock.h"
#include "base/range.h"

namespace keel::memory {

enum class Verdict : uint8_t { allowed, unknown_key, out_of_range, not_permitted };

// The `desc` argument of a data call. The application may pass anything, so it is only ever looked
// up. Descriptors of regions that a device pins are odd, and all others that keel gives out are
// even.
enum class Desc : uintptr_t { none };
inline Desc desc_of(void* desc) { return static_cast<Desc>(reinterpret_cast<uintptr_t>(desc)); }
inline bool may_be_pinned(Desc desc) { return (static_cast<uintptr_t>(desc) & 1) != 0; }

// A region may lose a device's key, and stay pinned for its own process's transfers.
enum class Unpin : uint8_t { all, key_only };

// A region's key never leads to a cached registration, which could widen the region or outlive it.
struct Region {
  uint64_t key = 0;
  uintptr_t start = 0;
  size_t size = 0;
  // The address by which peers name the first byte.
  uint64_t remote_start = 0;
  // FI_REMOTE_READ and FI_REMOTE_WRITE.
  uint64_t access = 0;
  // If present, only endpoints with this key serve it.
  AuthKey auth_key{};
  // The application has promised, by FI_MR_ALLOCATED, that the region's pages stay mapped.
  bool is_allocated = false;
  // FI_SEND, FI_RECV, FI_READ and FI_WRITE. They are not enforced, and only tell a device what to
  // prepare for.
  uint64_t local_access = 0;
  // Set if a device pins the region.
  Desc desc = Desc::none;
  // Whether that device also serves peers that have the key.
  bool has_device_key = false;
  // For the layer above: what counts remote writes to the region. It is bound while workers may
  // be using the region, so it is stored with release and loaded with acquire.
  std::atomic<void*> write_counter = nullptr;

  Verdict check(uint64_t address, uint64_t length, uint64_t wanted) const {
    if ((access & wanted) != wanted) return Verdict::not_permitted;
    const uint64_t offset = address - remote_start;
    const bool is_inside = address >= remote_start && offset <= size && length <= size - offset;
    return is_inside ? Verdict::allowed : Verdict::out_of_range;
  }
  Range range() const { return {start, start + size}; }
  std::byte* at(uint64_t address) const {
    return reinterpret_cast<std::byte*>(start + (address - remote_start));
  }
};

// A worker may go on using a region that it has found. Whoever removes a region that has been found
// must therefore take each worker's lock and revoke the region there.
class RegionTable {
 public:
  // False if the key is taken.
  bool add(Region& region) {
    const std::lock_guard guard(lock_);
    return regions_.try_emplace(region.key, Entry{&region}).second;
  }
  // Returns whether `find` has ever returned the region.
  bool remove(const Region& region) {
    const std::lock_guard guard(lock_);
    return regions_.extract(region.key).mapped().was_found;
  }
  Region* find(uint64_t key) {
    const std::lock_guard guard(lock_);
    const auto found = regions_.find(key);
    if (found == regions_.end()) return nullptr;
    found->second.was_found = true;
    return found->second.region;
  }

 private:
  struct Entry {
    Region* region;
    bool was_found = false;
  };

  // Always on, so that any thread can register without disturbing the workers. Each worker
  // remembers its latest region, and so seldom takes this lock.
  OptionalLock lock_{true};
  std::unordered_map<uint64_t, Entry> regions_;
};

}  // namespace keel::memory
