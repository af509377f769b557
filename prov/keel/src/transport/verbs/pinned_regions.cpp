#include "transport/verbs/pinned_regions.h"

#include <unistd.h>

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

PinnedRegions::PinnedRegions(Device& device, const Settings& settings)
    : device_(device), may_watch_(settings.cache_monitor != "disabled") {
  static fi_ops_mem_notify notifications = {
      sizeof(fi_ops_mem_notify), [](fid_mem_monitor* hooks, const void* data, size_t size) {
        static_cast<PinnedRegions*>(hooks->fid.context)->invalidate(Range::of(data, size));
      }};
  monitor_.hooks().fid.context = this;
  monitor_.hooks().import_ops = &notifications;
}

// Subscribing delivers the events of earlier memory at this address, so the pin enters `watched_`
// only afterwards. The pages are pinned only after both steps.
bool PinnedRegions::watch(Pin& pin) noexcept {
  if (pin.is_subscribed || pin.is_unwatchable) return pin.is_subscribed;
  constexpr int kAttempts = 3;
  fid_mem_monitor& hooks = monitor_.hooks();
  const bool has_started = may_watch_ && hooks.export_ops->start(&hooks) == 0;
  int failure = FI_EAGAIN;
  for (int attempt = 0; has_started && failure == FI_EAGAIN && attempt < kAttempts; ++attempt)
    failure = -hooks.export_ops->subscribe(&hooks, pin.range.pointer(), pin.range.size());
  pin.is_subscribed = failure == 0;
  pin.is_unwatchable = !pin.is_subscribed;
  if (pin.is_unwatchable) {
    explain_once(pin.range, !may_watch_           ? "FI_MR_CACHE_MONITOR is disabled"
                            : !has_started        ? monitor_.failure().what()
                            : failure == FI_EBUSY ? "another userfaultfd watches it"
                                                  : "this kernel cannot watch such memory");
    return false;
  }
  const std::lock_guard guard(watch_mutex_);
  watched_.insert(pin);
  longest_ = std::max(longest_, pin.range.size());
  return true;
}

void PinnedRegions::unwatch(Pin& pin) noexcept {
  if (!std::exchange(pin.is_subscribed, false)) return;
  {
    const std::lock_guard guard(watch_mutex_);
    pin.in_watched.unlink();
    pin.in_stale.unlink();
  }
  fid_mem_monitor& hooks = monitor_.hooks();
  hooks.export_ops->unsubscribe(&hooks, pin.range.pointer(), pin.range.size());
}

// An MPI may never close stale regions, and their subscriptions would keep the next memory there
// watched.
void PinnedRegions::unwatch_stale() noexcept {
  for (std::unique_lock guard(watch_mutex_); !stale_.empty(); guard.lock()) {
    Pin& pin = stale_.front();
    guard.unlock();
    unwatch(pin);
  }
}

// A registration that a transfer uses cannot end without ending that transfer's link.
void PinnedRegions::invalidate(Range range) noexcept {
  const Range pages = range.whole_pages();
  const std::lock_guard guard(watch_mutex_);
  for (auto each = watched_.lower_bound(pages.start - std::min(pages.start, longest_));
       each != watched_.end() && each->start < pages.end;) {
    Pin& pin = *each++;
    if (!pin.range.overlaps(pages)) continue;
    pin.is_stale = true;
    pin.in_watched.unlink();
    stale_.push_back(pin);
    stale_count_.fetch_add(1, std::memory_order_relaxed);
    pin.users == 0 ? deregister_all(pin) : deregister(pin.by_offset, pin.range);
  }
}

bool PinnedRegions::begin_use(Pin& pin) noexcept {
  const std::lock_guard guard(watch_mutex_);
  pin.users += pin.is_stale ? 0 : 1;
  return !pin.is_stale;
}

bool PinnedRegions::end_use(Pin& pin) noexcept {
  const std::lock_guard guard(watch_mutex_);
  if (--pin.users != 0) return false;
  if (pin.is_stale) deregister_all(pin);
  if ((pin.rights & kLentKey) != 0 && !device_.lends_keys()) deregister(pin.local, pin.range);
  return true;
}

void PinnedRegions::deregister_all(Pin& pin) noexcept {
  for (Handle<ibv_mr>* each : {&pin.by_offset, &pin.local, &pin.readable, &pin.writable})
    deregister(*each, pin.range);
}

PinnedRegions::Pin& PinnedRegions::make_pin(Range range) {
  const auto desc = static_cast<memory::Desc>(random_id() | 1);
  Pin& pin = pins_[desc];
  pin.desc = desc;
  pin.range = range;
  pin.start = range.start;
  return pin;
}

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
// the rkey where no window can stand in for it, and must not be able to write with that rkey.
void PinnedRegions::pin_locally(Pin& pin, unsigned remote_access, bool has_key) noexcept {
  const bool has_windows = device_.has_windows();
  const bool lends = !has_key && has_windows && device_.lends_keys() &&
                     (pin.lent_rights & memory::kRemoteRead) != 0;
  if (lends) remote_access = IBV_ACCESS_REMOTE_READ;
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
  pin.rights = (lends ? kLentKey : 0U) |
               ((access & IBV_ACCESS_LOCAL_WRITE) != 0 ? memory::kLocalWrite : 0U) |
               ((access & IBV_ACCESS_REMOTE_READ) != 0 ? memory::kRemoteRead : 0U) |
               ((access & IBV_ACCESS_REMOTE_WRITE) != 0 ? memory::kRemoteWrite : 0U);
  // Registering a large region takes long, and in a transfer it would hold up all other transfers.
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
  const std::lock_guard guard(mutex_);
  unwatch_stale();
  Pin& pin = make_pin(region.range());
  region.desc = pin.desc;
  pin.lent_rights = rights_lent_by(region.local_access);
  // A job that may never leave its node pins only regions that have a key.
  if (!wants_key && !is_device_in_use) return;
  try {
    device_.test_abilities();
  } catch (const Error& error) {
    return explain_once(pin.range, error.what());
  }
  if (!watch(pin) || !begin_use(pin)) return;

  std::optional<RegionKey> key;
  if (wants_key && region.remote_start == 0) {
    const bool writes = (remote_access & IBV_ACCESS_REMOTE_WRITE) != 0;
    const RegionKey place =
        RegionKey::by_offset(static_cast<uint16_t>(region.start - pin.range.whole_pages().start),
                             page_size(), random_id());
    Handle<ibv_mr> made = register_pages(pin.range, place.bias(),
                                         remote_access | (writes ? IBV_ACCESS_LOCAL_WRITE : 0));
    made ? void(key = place.with_rkey(made->rkey)) : explain_once(pin.range, errno);
    const std::lock_guard watch_guard(watch_mutex_);
    pin.by_offset = std::move(made);
  }
  const bool needs_key = wants_key && region.remote_start == region.start;
  pin_locally(pin, needs_key ? remote_access : 0, needs_key);
  if (pin.local_has_key) key = RegionKey::by_address(pin.local->rkey, random_id());
  region.has_device_key = key.has_value();
  if (key) region.key = key->word();
  end_use(pin);
}

bool PinnedRegions::unpin(memory::Desc desc, memory::Unpin what) noexcept {
  const std::lock_guard guard(mutex_);
  const auto found = pins_.find(desc);
  if (found == pins_.end()) return true;
  Pin& pin = found->second;
  std::unique_lock watch_guard(watch_mutex_);
  deregister(pin.by_offset, pin.range);
  // Only a holder of `mutex_` changes `users`.
  const bool is_in_use = pin.users != 0;
  watch_guard.unlock();
  if (what == memory::Unpin::key_only) return withdraw_local_key(pin);
  pin.is_closed = true;
  if (is_in_use) return !pin.local_has_key;
  destroy(pin);
  return true;
}

bool PinnedRegions::withdraw_local_key(Pin& pin) noexcept {
  if (!pin.local_has_key) return true;
  pin.is_losing_key = pin.users != 0;
  if (pin.is_losing_key) return false;
  if (!begin_use(pin)) return true;
  {
    // The old registration goes last, or the device might give its rkey to the new one. For that
    // moment, the budget counts only one of them.
    const Handle<ibv_mr> keyed = std::move(pin.local);
    device_.cache().give_back(pin.range.whole_pages().size());
    pin_locally(pin, 0, false);
  }
  end_use(pin);
  return true;
}

void PinnedRegions::destroy(Pin& pin) noexcept {
  unwatch(pin);
  deregister_all(pin);
  pins_.erase(memory::Desc(pin.desc));
}

// The application's key must grant no more than it asked for, so `local` cannot simply have all
// rights.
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

// A source is pinned for reading if it can be, since a pin for writing copies or dirties a file's
// pages. But a window needs a pin for writing.
PinnedRegions::Lease PinnedRegions::register_once(Range range, unsigned rights) noexcept {
  using namespace memory;
  try {
    Pin& pin = make_pin(range);
    pin.is_closed = true;
    pin.users = 1;
    const unsigned windowed = kRemoteWrite | (device_.lends_keys() ? 0U : kRemoteRead);
    if (device_.has_windows() && (rights & windowed) != 0)
      pin.local = register_pages(range, range.start, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND);
    pin.rights = rights | (pin.local ? kLocalWrite : 0U);
    if (!pin.local && !(device_.has_windows() && (rights & kRemoteWrite) != 0))
      pin.local = register_pages(range, range.start, access_for(rights));
    if (pin.local) {
      once_count_.fetch_add(1, std::memory_order_relaxed);
      return {&pin, pin.local.get()};
    }
    destroy(pin);
  } catch (const std::exception&) {
    // The transfer is copied.
  }
  return {};
}

PinnedRegions::Lease PinnedRegions::acquire_once(Range range, unsigned rights) noexcept {
  const std::lock_guard guard(mutex_);
  return register_once(range, rights);
}

void PinnedRegions::take_back_keys() noexcept {
  const std::lock_guard guard(mutex_);
  for (auto& [desc, pin] : pins_)
    if (begin_use(pin)) end_use(pin);
}

PinnedRegions::Lease PinnedRegions::acquire(memory::Desc desc, Range range, unsigned rights,
                                            bool may_register) noexcept {
  if (!memory::may_be_pinned(desc)) return {};
  const std::lock_guard guard(mutex_);
  const auto found = pins_.find(desc);
  if (found == pins_.end()) return {};
  Pin& pin = found->second;
  if (pin.is_closed || pin.is_losing_key || !pin.range.contains(range) || !begin_use(pin))
    return {};
  ibv_mr* registration = nullptr;
  if (watch(pin) && !pin.has_failed) {
    if (!pin.local) pin_locally(pin, 0, false);
    if (pin.local) registration = registration_with(pin, rights);
  }
  // `valid` may deliver the very notification that makes the pin stale, so `is_stale` is read
  // afterwards.
  fid_mem_monitor& hooks = monitor_.hooks();
  if (registration != nullptr &&
      hooks.export_ops->valid(&hooks, pin.range.pointer(), pin.range.size())) {
    const std::lock_guard watch_guard(watch_mutex_);
    if (!pin.is_stale) return {&pin, registration};
  }
  end_use(pin);
  return pin.is_unwatchable && may_register ? register_once(range, rights) : Lease();
}

void PinnedRegions::release(Pin& pin) noexcept {
  const std::lock_guard guard(mutex_);
  if (end_use(pin) && pin.is_closed) destroy(pin);
}

}  // namespace keel::verbs
