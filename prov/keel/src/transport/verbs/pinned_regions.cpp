#include "transport/verbs/pinned_regions.h"

#include "base/hash.h"
#include "base/log.h"
#include "transport/verbs/device.h"
#include "transport/verbs/region_key.h"

namespace keel::verbs {
namespace {

constexpr unsigned kRemoteAccess = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;

// A peer reads what we send or write, and may write what we receive or read.
unsigned rights_lent_by(uint64_t local_access) {
  return ((local_access & (FI_SEND | FI_WRITE)) != 0 ? memory::kRemoteRead : 0U) |
         ((local_access & (FI_RECV | FI_READ)) != 0 ? memory::kRemoteWrite : 0U);
}

void explain_once(Range range, std::string_view cause) noexcept {
  static std::atomic<bool> has_explained{false};
  if (has_explained.exchange(true)) return;
  log::warn([&] {
    return format("a region of %zu bytes is not pinned, so RMA on it needs this process: ",
                  range.size())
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
  if (!has_key && !has_windows)
    remote_access =
        pin.lent_rights == memory::kRemoteWrite ? IBV_ACCESS_REMOTE_WRITE : IBV_ACCESS_REMOTE_READ;
  unsigned access = IBV_ACCESS_LOCAL_WRITE | (has_windows ? IBV_ACCESS_MW_BIND : 0) | remote_access;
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
  // Registering a large region takes long, and in a transfer it would hold up all others.
  for (const unsigned right : {memory::kRemoteRead, memory::kRemoteWrite})
    if (pin.local && (pin.lent_rights & right) != 0) registration_with(pin, right);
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
  pin.lent_rights = rights_lent_by(region.local_access);

  const auto offset = static_cast<uint16_t>(region.start - pin.range.whole_pages().start);
  if (wants_key && region.remote_start == 0) {
    const bool writes = (remote_access & IBV_ACCESS_REMOTE_WRITE) != 0;
    pin.by_offset =
        register_pages(pin.range, offset, remote_access | (writes ? IBV_ACCESS_LOCAL_WRITE : 0));
    if (!pin.by_offset) explain_once(pin.range, errno);
  }
  // A job that may never leave its node pins only regions that have a key.
  const bool needs_key = wants_key && region.remote_start == region.start;
  if (wants_key || is_device_in_use) pin_locally(pin, needs_key ? remote_access : 0, needs_key);

  region.has_device_key = pin.by_offset || pin.local_has_key;
  if (pin.by_offset) region.key = RegionKey{pin.by_offset->rkey, offset}.word();
  if (pin.local_has_key) region.key = RegionKey{pin.local->rkey, 0}.word();
}

bool PinnedRegions::unpin(memory::Desc desc, memory::Unpin what) noexcept {
  const std::lock_guard guard(mutex_);
  const auto found = pins_.find(desc);
  if (found == pins_.end()) return true;
  Pin& pin = found->second;
  deregister(pin.by_offset, pin.range);
  if (what == memory::Unpin::key_only) return withdraw_local_key(pin);
  pin.is_closed = true;
  if (pin.users != 0) return !pin.local_has_key;
  destroy(pin);
  return true;
}

bool PinnedRegions::withdraw_local_key(Pin& pin) noexcept {
  if (!pin.local_has_key) return true;
  pin.is_losing_key = pin.users != 0;
  if (pin.is_losing_key) return false;
  // The old one goes last, or the device might give its rkey to the new one. For that moment, the
  // budget counts only one of them.
  const Handle<ibv_mr> keyed = std::move(pin.local);
  device_.cache().give_back(pin.range.whole_pages().size());
  pin_locally(pin, 0, false);
  return true;
}

void PinnedRegions::destroy(Pin& pin) noexcept {
  for (Handle<ibv_mr>* each : {&pin.local, &pin.readable, &pin.writable})
    deregister(*each, pin.range);
  pins_.erase(memory::Desc(pin.desc));
}

// The application's key must grant no more than it asked for, so `local` cannot simply have all.
ibv_mr* PinnedRegions::registration_with(Pin& pin, unsigned rights) noexcept {
  if ((pin.rights & rights) == rights) return pin.local.get();
  if ((pin.rights & memory::kLocalWrite) == 0) return nullptr;
  const bool writes = (rights & memory::kRemoteWrite) != 0;
  Handle<ibv_mr>& further = writes ? pin.writable : pin.readable;
  if (further) return further.get();
  further = register_pages(
      pin.range, pin.range.start,
      IBV_ACCESS_LOCAL_WRITE | (writes ? IBV_ACCESS_REMOTE_WRITE : IBV_ACCESS_REMOTE_READ));
  if (!further) explain_once(pin.range, errno);
  return further.get();
}

PinnedRegions::Hold PinnedRegions::acquire(memory::Desc desc, Range range,
                                           unsigned rights) noexcept {
  if (!memory::may_be_pinned(desc)) return {};
  const std::lock_guard guard(mutex_);
  const auto found = pins_.find(desc);
  if (found == pins_.end()) return {};
  Pin& pin = found->second;
  if (pin.is_closed || pin.is_losing_key || pin.has_failed || !pin.range.contains(range)) return {};
  if (!pin.local) pin_locally(pin, 0, false);
  ibv_mr* registration = pin.local ? registration_with(pin, rights) : nullptr;
  if (registration == nullptr) return {};
  ++pin.users;
  return {&pin, registration};
}

void PinnedRegions::release(Pin& pin) noexcept {
  const std::lock_guard guard(mutex_);
  if (--pin.users == 0 && pin.is_closed) destroy(pin);
}

}  // namespace keel::verbs
