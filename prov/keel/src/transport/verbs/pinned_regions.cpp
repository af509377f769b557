#include "transport/verbs/pinned_regions.h"

#include "base/hash.h"
#include "base/log.h"
#include "transport/verbs/device.h"
#include "transport/verbs/region_key.h"

namespace keel::verbs {
namespace {

constexpr unsigned kRemoteAccess = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;

void explain_once(Range range, std::string_view cause) noexcept {
  static std::atomic<bool> has_explained{false};
  if (has_explained.exchange(true)) return;
  log::warn([&] {
    return format("a region of %zu bytes at %p is not pinned, so RMA on it needs this process: ",
                  range.size(), range.pointer())
        .append(cause);
  });
}

void explain_once(Range range, int failure) noexcept {
  explain_once(range,
               failure == ENOMEM
                   ? "there is no room; raise the memlock limit (ulimit -l) to twice all regions"
                   : Error(failure).what());
}

}  // namespace

// Leaves the cause of a failure in errno. The order on the bus stays strict, since a program may
// poll a region for the last of several puts.
Handle<ibv_mr> PinnedRegions::register_pages(Range range, uint64_t address,
                                             unsigned access) noexcept {
  const size_t size = range.whole_pages().size();
  if (!device_.cache().set_aside(size)) {
    errno = ENOMEM;
    return {};
  }
  Handle<ibv_mr> made(
      ibv_reg_mr_iova(device_.protection_domain(), range.pointer(), range.size(), address, access));
  const int failure = errno;
  if (!made) device_.cache().give_back(size);
  errno = failure;
  return made;
}

void PinnedRegions::deregister(Handle<ibv_mr>& registration, Range range) noexcept {
  if (!registration) return;
  registration.reset();
  device_.cache().give_back(range.whole_pages().size());
}

// With a key, peers must get exactly the region's rights. Without, a peer that we send to learns
// the rkey where no window can stand in for it, and must not be able to write with that.
void PinnedRegions::pin_locally(Pin& pin, unsigned remote_access, bool has_key) noexcept {
  const bool has_windows = device_.has_windows();
  unsigned access = IBV_ACCESS_LOCAL_WRITE | (has_windows ? IBV_ACCESS_MW_BIND : 0) |
                    (has_key       ? remote_access
                     : has_windows ? 0
                                   : IBV_ACCESS_REMOTE_READ);
  pin.local = register_pages(pin.range, pin.range.start, access);
  if (!pin.local && errno == EFAULT && (!has_key || remote_access == IBV_ACCESS_REMOTE_READ)) {
    access = IBV_ACCESS_REMOTE_READ;
    pin.local = register_pages(pin.range, pin.range.start, access);
  }
  if (!pin.local) explain_once(pin.range, errno);
  pin.has_failed = !pin.local;
  pin.local_has_key = has_key && pin.local;
  if ((access & IBV_ACCESS_MW_BIND) != 0) access |= kRemoteAccess;
  pin.rights = ((access & IBV_ACCESS_LOCAL_WRITE) != 0 ? memory::kLocalWrite : 0U) |
               ((access & IBV_ACCESS_REMOTE_READ) != 0 ? memory::kRemoteRead : 0U) |
               ((access & IBV_ACCESS_REMOTE_WRITE) != 0 ? memory::kRemoteWrite : 0U);
}

void PinnedRegions::pin(memory::Region& region, bool wants_key, bool is_device_in_use) {
  if (region.size == 0 || region.start == 0) return;
  if (const std::string_view obstacle = device_.obstacle(); !obstacle.empty())
    return explain_once(region.range(), obstacle);
  const unsigned remote_access =
      ((region.access & FI_REMOTE_READ) != 0 ? IBV_ACCESS_REMOTE_READ : 0) |
      ((region.access & FI_REMOTE_WRITE) != 0 ? IBV_ACCESS_REMOTE_WRITE : 0);
  const auto desc = static_cast<memory::Desc>(random_id() | 1);
  const std::lock_guard guard(mutex_);
  Pin& pin = pins_[desc];
  pin.desc = region.desc = desc;
  pin.range = region.range();

  const auto offset = static_cast<uint16_t>(region.start - pin.range.whole_pages().start);
  if (wants_key && region.remote_start == 0) {
    const bool writes = (remote_access & IBV_ACCESS_REMOTE_WRITE) != 0;
    pin.by_offset =
        register_pages(pin.range, offset, remote_access | (writes ? IBV_ACCESS_LOCAL_WRITE : 0));
    if (!pin.by_offset) explain_once(pin.range, errno);
  }
  // A job that may never leave its node pins only what needs a key.
  const bool needs_key = wants_key && region.remote_start == region.start;
  if (needs_key || is_device_in_use) pin_locally(pin, remote_access, needs_key);

  region.has_device_key = pin.by_offset || pin.local_has_key;
  if (pin.by_offset) region.key = RegionKey{pin.by_offset->rkey, offset}.word();
  if (pin.local_has_key) region.key = RegionKey{pin.local->rkey, 0}.word();
}

bool PinnedRegions::unpin(memory::Desc desc) noexcept {
  const std::lock_guard guard(mutex_);
  const auto found = pins_.find(desc);
  if (found == pins_.end()) return true;
  Pin& pin = found->second;
  pin.is_closed = true;
  deregister(pin.by_offset, pin.range);
  if (pin.users != 0) return !pin.local_has_key;
  destroy(pin);
  return true;
}

void PinnedRegions::destroy(Pin& pin) noexcept {
  deregister(pin.local, pin.range);
  pins_.erase(memory::Desc(pin.desc));
}

PinnedRegions::Pin* PinnedRegions::acquire(memory::Desc desc, Range range,
                                           unsigned rights) noexcept {
  if (!memory::may_be_pinned(desc)) return nullptr;
  const std::lock_guard guard(mutex_);
  const auto found = pins_.find(desc);
  if (found == pins_.end()) return nullptr;
  Pin& pin = found->second;
  if (pin.is_closed || pin.has_failed || !pin.range.contains(range)) return nullptr;
  if (!pin.local) pin_locally(pin, 0, false);
  if (!pin.local || (pin.rights & rights) != rights) return nullptr;
  ++pin.users;
  return &pin;
}

void PinnedRegions::release(Pin& pin) noexcept {
  const std::lock_guard guard(mutex_);
  if (--pin.users == 0 && pin.is_closed) destroy(pin);
}

}  // namespace keel::verbs
