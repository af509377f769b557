#include "memory/cache.h"

#include <bit>

#include "base/log.h"
#include "base/threads.h"
#include "memory/memlock.h"

namespace keel::memory {
namespace {

// Merging re-registers the whole union, so a small buffer must not drag in a huge one.
constexpr size_t kLargestMergeGrowth = 64;
// kSlicesOfAnArray buffers that fill 1/kWidening of an aligned block are taken for slices of one
// array, and the whole block is registered. That faults its pages in, so kWidestBlock bounds it.
constexpr unsigned kSlicesOfAnArray = 8;
constexpr size_t kWidening = 4;
constexpr size_t kWidestBlock = size_t{256} << 20;
constexpr unsigned kMostNeighboursSeen = 64;
// Where `may_widen` forbids such a block, slices that touch are joined into a run. Each join pins
// their pages again, which pays only while entries are small enough for their count to be the
// cache's limit.
constexpr size_t kLongestRun = size_t{8} << 20;
constexpr unsigned kRemoteRights = kRemoteRead | kRemoteWrite;
// A stale refusal costs only a copy, whereas asking again costs many system calls.
constexpr Nanos kRefusalLifetime = 250 * kMillisecond;

}  // namespace

Cache::Cache(Registrar& registrar, const Settings& settings)
    : registrar_(registrar),
      settings_(settings),
      budget_(registrar.pin_budget()),
      max_size_(settings.cache_max_size.value_or(physical_memory() / 4)) {}

std::string Cache::why_off() const {
  if (settings_.cache_monitor == "disabled")
    return "FI_MR_CACHE_MONITOR is disabled; unset it to turn the cache on";
  if (settings_.cache_max_count == 0 || max_size_ == 0)
    return format("FI_MR_CACHE_MAX_%s is 0; unset it to turn the cache on",
                  settings_.cache_max_count == 0 ? "COUNT" : "SIZE");
  return std::string(registrar_.obstacle());
}

Cache::~Cache() {
  detach();
  destroy_dead();
}

bool Cache::is_on() {
  if (state_ == State::unstarted) start();
  return state_ == State::on;
}

// An imported monitor is the application's code.
bool Cache::may_call_monitor() {
  return monitor_ == &own_monitor_.hooks() || !is_background_thread();
}

bool Cache::enabled() {
  const std::lock_guard call(calls_);
  return is_on();
}

bool Cache::has_started() {
  const std::lock_guard call(calls_);
  return state_ != State::unstarted;
}

std::string Cache::status() {
  const std::lock_guard call(calls_);
  is_on();
  return status_;
}

Stats Cache::counters() {
  const std::lock_guard call(calls_);
  destroy_dead();
  stats_.mr_entries = pinned_entries_;
  stats_.mr_bytes = pinned_bytes_;
  stats_.mr_region_bytes = set_aside_;
  return stats_;
}

void Cache::collect() noexcept {
  if (!has_dead_.load()) return;
  const std::lock_guard call(calls_);
  destroy_dead();
}

void Cache::wake_by(WakeupTimer* wakeup_timer) {
  const std::lock_guard lock(mutex_);
  wakeup_timer_ = wakeup_timer;
}

void Cache::start() {
  status_ = why_off();
  if (status_.empty() && attach(own_monitor_.hooks()) != 0)
    status_ = own_monitor_.failure() ? own_monitor_.failure().text() : "out of memory";
  if (state_ != State::on) {
    state_ = State::off;
    log::warn(
        "the registration cache is off, so large verbs transfers are copied or registered anew: " +
        status_);
    return;
  }
  status_ = "userfaultfd monitor";
  if (settings_.cache_monitor == "memhooks" || settings_.cache_monitor == "kdreg2")
    log::warn(format("FI_MR_CACHE_MONITOR=%s: keel uses its own userfaultfd monitor instead",
                     settings_.cache_monitor.c_str()));
}

int Cache::attach(fid_mem_monitor& monitor) {
  static fi_ops_mem_notify notifications = {sizeof(fi_ops_mem_notify), notify};
  monitor.fid.context = this;
  monitor.import_ops = &notifications;
  if (const int failure = monitor.export_ops->start(&monitor)) {
    monitor.fid.context = nullptr;
    return failure;
  }
  monitor_ = &monitor;
  state_ = State::on;
  return 0;
}

void Cache::detach() {
  if (monitor_ == nullptr) return;
  {
    const std::lock_guard lock(mutex_);
    retire_over({0, UINTPTR_MAX});
  }
  // Stopping ends every subscription, including those of entries that are still in use.
  fid_mem_monitor& monitor = *std::exchange(monitor_, nullptr);
  ++monitor_serial_;
  monitor.export_ops->stop(&monitor);
  monitor.fid.context = nullptr;
  destroy_dead();
  state_ = State::unstarted;
  status_.clear();
}

void Cache::import_monitor(fid_mem_monitor& monitor) {
  const std::lock_guard call(calls_);
  const fi_ops_mem_monitor* hooks = monitor.export_ops;
  if (hooks == nullptr || hooks->size < sizeof *hooks || hooks->start == nullptr ||
      hooks->stop == nullptr || hooks->subscribe == nullptr || hooks->unsubscribe == nullptr ||
      hooks->valid == nullptr)
    throw Error(FI_EINVAL, "the imported monitor must provide all five export_ops");
  static fi_ops fid_ops = {sizeof(fi_ops), close_imported, unsupported, unsupported,
                           unsupported,    unsupported,    unsupported};
  if (monitor.fid.ops == &fid_ops && monitor.fid.context != nullptr)
    throw Error(FI_EBUSY, "the monitor already drives a domain");
  if (monitor_ != nullptr && monitor_ != &own_monitor_.hooks())
    throw Error(FI_EBUSY, "the domain already has an imported monitor");
  if (const std::string reason = why_off(); !reason.empty() || budget_ == 0)
    throw Error(FI_ENOSYS,
                "the registration cache is off: " +
                    (reason.empty() ? "the memlock limit is 0; raise it with ulimit -l" : reason));

  detach();
  if (const int failure = attach(monitor))
    throw Error(std::abs(failure), "the imported monitor did not start");
  // As with libfabric's own "mr_cache", closing the monitor's fid undoes the import.
  monitor.fid.ops = &fid_ops;
  status_ = "imported monitor";
}

int Cache::close_imported(fid* monitor) {
  if (auto* cache = static_cast<Cache*>(monitor->context)) {
    const std::lock_guard call(cache->calls_);
    cache->detach();
  }
  return 0;
}

void Cache::notify(fid_mem_monitor* monitor, const void* data, size_t size) {
  auto* cache = static_cast<Cache*>(monitor->fid.context);
  if (cache == nullptr || size == 0) return;
  cache->invalidate(Range::of(data, size));
}

void Cache::invalidate(Range range) noexcept {
  const std::lock_guard lock(mutex_);
  uncounted_invalidations_ += retire_over(range.whole_pages());
  if (wakeup_timer_ != nullptr && !dead_.empty()) wakeup_timer_->set();
}

Registration* Cache::acquire(Range range, unsigned rights) noexcept {
  const std::lock_guard call(calls_);
  try {
    if (Registration* entry = find_or_create(range, rights)) return entry;
  } catch (const std::bad_alloc&) {
    // Nothing is allocated while an entry is half made.
  }
  ++stats_.mr_refusals;
  return nullptr;
}

Registration* Cache::find_or_create(Range range, unsigned rights) {
  if (is_on() && may_call_monitor()) {
    if (Registration* entry = find(range, rights)) {
      // `valid` may deliver the very notification that retires the entry, so read `retired_`
      // afterwards.
      const bool valid =
          monitor_->export_ops->valid(monitor_, entry->range_.pointer(), entry->range_.size());
      if (valid && !entry->retired_.load()) {
        ++stats_.mr_hits;
        return entry;
      }
      if (!entry->retired_.load()) ++stats_.mr_invalidations;
      discard(*entry);
    }
    if (range.whole_pages().size() > max_bytes()) {
      explain_copy(range,
                   "it exceeds what may be pinned; raise FI_MR_CACHE_MAX_SIZE, or the memlock "
                   "limit (ulimit -l) to twice the buffer");
    } else if (!recently_refused(range)) {
      if (Registration* entry = create(range, rights)) {
        ++stats_.mr_misses;
        return entry;
      }
    }
  }
  return nullptr;
}

void Cache::release(Registration& registration) noexcept {
  const std::lock_guard call(calls_);
  drop_user(registration);
}

void Cache::drop_user(Registration& registration) {
  {
    const std::lock_guard lock(mutex_);
    if (--registration.users_ == 0) {
      const bool retired = registration.retired_.load(std::memory_order_relaxed);
      (retired ? dead_ : idle_).push_back(registration);
      if (retired) has_dead_.store(true, std::memory_order_relaxed);
    }
  }
  if (has_dead_.load(std::memory_order_relaxed)) destroy_dead();
}

Registration* Cache::find(Range range, unsigned rights) {
  const std::lock_guard lock(mutex_);
  const auto entry = first_over(range);
  if (entry == tree_.end() || !entry->range_.contains(range) || (entry->rights_ & rights) != rights)
    return nullptr;
  ++entry->users_;
  if (std::exchange(entry->latest_, range.start) != range.start) entry->used_ += range.size();
  entry->queued_.unlink();
  return &*entry;
}

// The entry is in the tree before it is subscribed to or pinned, so that no change in between
// can be missed.
Registration* Cache::create(Range range, unsigned rights) {
  constexpr int kAttempts = 3;
  for (int attempt = 1;; ++attempt) {
    Registration& entry = insert(range, rights, attempt == 1);
    const bool merged = entry.range_ != range || entry.is_widened_;
    int failure =
        -monitor_->export_ops->subscribe(monitor_, entry.range_.pointer(), entry.range_.size());
    const bool subscribed = failure == 0;
    if (subscribed) entry.subscribed_to_ = monitor_serial_;
    // A late event about this address's previous life is no reason to go uncached.
    // Nor is a discard between the choice of a block and its entering the tree.
    const bool outdated =
        (entry.retired_.load() && attempt < kAttempts) ||
        (entry.is_widened_ && !own_monitor_.watched_around(range).contains(entry.range_));
    if (subscribed && !outdated) {
      failure = pin(entry);
      // Even if it has been retired meanwhile, the caller's own pages are the current ones.
      if (failure == 0) return &entry;
    }
    discard(entry);
    if (!merged && !outdated) {
      if (failure != FI_EAGAIN) refuse(range, failure, subscribed);
      return nullptr;
    }
  }
}

// A peer must not get a key to bytes that were never part of a transfer.
bool Cache::may_widen(unsigned rights) const {
  return registrar_.confines_keys() || (rights & kRemoteRights) == 0;
}

// The largest block of the area, around `range`, that looks like part of an array.
Range Cache::widened(Range range, Range area) {
  Range widest = range;
  const size_t most = std::min(kWidestBlock, max_bytes() / kWidening);
  for (size_t size = 2 * std::bit_ceil(range.size()); size <= most; size *= 2) {
    const uintptr_t start = range.start & ~(size - 1);
    const Range block = Range{start, start + size}.clipped(area).joined(range);
    size_t covered = range.size();
    unsigned slices = 1;
    unsigned seen = 0;
    for (auto old = first_over(block); old != tree_.end() && old->range_.overlaps(block); ++old) {
      if (++seen > kMostNeighboursSeen || !may_widen(old->rights_)) return widest;
      covered += std::min(old->used(), old->range_.clipped(block).size());
      slices += old->slices_;
    }
    if (slices >= kSlicesOfAnArray && covered >= block.size() / kWidening) widest = block;
    if (block.contains(area)) break;
  }
  return widest;
}

// `range` with the entries that touch it and have the same remote rights, if there are many. A run
// takes in no entry longer than itself, so a byte is registered again only when its entry doubles.
Range Cache::joined_run(Range range, unsigned rights) {
  Range run = range;
  unsigned slices = 1;
  const size_t most = std::min(kLongestRun, max_bytes() / kWidening);
  const auto takes_in = [&](uintptr_t byte) {
    const auto old = first_over({byte, byte + 1});
    if (old == tree_.end() || !old->range_.contains({byte, byte + 1}) ||
        ((old->rights_ ^ rights) & kRemoteRights) != 0 || old->range_.size() > run.size() ||
        run.joined(old->range_).size() > most)
      return false;
    run = run.joined(old->range_);
    return true;
  };
  while (slices < kMostNeighboursSeen && (takes_in(run.start - 1) || takes_in(run.end))) ++slices;
  return slices >= kSlicesOfAnArray ? run : range;
}

Registration& Cache::insert(Range range, unsigned rights, bool merge) {
  // Only our own monitor knows where the array's mapping ends.
  const bool may_be_slice = merge && monitor_ == &own_monitor_.hooks() && may_widen(rights);
  const Range area = may_be_slice ? own_monitor_.watched_around(range) : range;
  auto* entry = new Registration;
  entry->range_ = range;
  entry->rights_ = rights;
  entry->users_ = 1;

  const std::lock_guard lock(mutex_);
  const Range block = area != range ? widened(range, area) : range;
  const Range wanted = merge && !may_widen(rights) ? joined_run(range, rights) : block;
  bool is_widened = block != range;
  bool is_run = wanted != block;
  Range merged = wanted;
  unsigned merged_rights = rights;
  unsigned common_rights = rights;
  unsigned slices = 1;
  entry->used_ = range.size();
  for (auto old = first_over(wanted); old != tree_.end() && old->range_.overlaps(wanted); ++old) {
    merged = merged.joined(old->range_);
    merged_rights |= old->rights_;
    common_rights &= old->rights_;
    slices += old->slices_;
    entry->used_ += old->used();
    is_widened = is_widened || old->is_widened_;
    is_run = is_run || old->is_run_;
  }
  // A right that one slice needs must not spread to the rest of its run.
  const bool spreads_rights = is_run && ((merged_rights ^ common_rights) & kRemoteRights) != 0;
  if (merge && merged.size() <= max_bytes() &&
      merged.size() / kLargestMergeGrowth <= wanted.size() &&
      (!is_widened || may_widen(merged_rights)) && !spreads_rights) {
    entry->range_ = merged;
    // A widened entry asks for write access, so that pinning fails for read-only memory, which can
    // have no memory window.
    entry->rights_ = merged_rights | (is_widened ? kLocalWrite : kLocalRead);
    // One buffer that comes in several lengths is no array.
    entry->slices_ = is_widened ? std::min(slices, kSlicesOfAnArray) : 1;
    entry->is_widened_ = is_widened;
    entry->is_run_ = is_run;
  }
  retire_over(entry->range_);
  tree_.insert(*entry);
  return *entry;
}

int Cache::pin(Registration& entry) {
  destroy_dead();
  // The kernel charges for whole pages.
  const size_t size = entry.range_.whole_pages().size();
  if (size > max_bytes()) return FI_EAGAIN;
  while (pinned_entries_ >= settings_.cache_max_count || pinned_bytes_ > max_bytes() - size)
    if (!evict_one()) return FI_EAGAIN;

  Registrar::Pinned pinned = registrar_.pin(entry.range_, entry.rights_, entry.is_widened_);
  while (pinned.failure == ENOMEM && evict_one())
    pinned = registrar_.pin(entry.range_, entry.rights_, entry.is_widened_);
  if (pinned.handle == nullptr) return pinned.failure;
  entry.handle_ = pinned.handle;
  entry.rights_ = pinned.rights;
  entry.cached_.store(true, std::memory_order_relaxed);
  ++pinned_entries_;
  pinned_bytes_ += size;
  return 0;
}

bool Cache::evict_one() {
  {
    const std::lock_guard lock(mutex_);
    if (idle_.empty()) return false;
    retire(idle_.front());
  }
  ++stats_.mr_evictions;
  destroy_dead();
  return true;
}

bool Cache::set_aside(size_t size) noexcept {
  const std::lock_guard call(calls_);
  if (size > budget_ - set_aside_) return false;
  destroy_dead();
  while (pinned_bytes_ > budget_ - set_aside_ - size)
    if (!evict_one()) return false;
  set_aside_ += size;
  return true;
}

void Cache::give_back(size_t size) noexcept { set_aside_ -= size; }

bool Cache::evict_idle() {
  const std::lock_guard call(calls_);
  const bool any = evict_one();
  while (evict_one()) {
  }
  return any;
}

void Cache::discard(Registration& entry) {
  {
    const std::lock_guard lock(mutex_);
    if (!entry.retired_.load(std::memory_order_relaxed)) retire(entry);
  }
  drop_user(entry);
}

void Cache::destroy_dead() {
  Queue dead;
  {
    const std::lock_guard lock(mutex_);
    dead.swap(dead_);
    has_dead_.store(false, std::memory_order_relaxed);
    stats_.mr_invalidations += std::exchange(uncounted_invalidations_, 0);
  }
  for (Registration& entry : dead) {
    if (entry.handle_ == nullptr) continue;
    registrar_.unpin(entry.handle_);
    --pinned_entries_;
    pinned_bytes_ -= entry.range_.whole_pages().size();
  }
  unpinned_.splice(unpinned_.end(), dead);
  if (unpinned_.empty()) return;
  if (!may_call_monitor()) return has_dead_.store(true);
  unpinned_.clear_and_dispose([this](Registration* entry) {
    if (entry->subscribed_to_ == monitor_serial_)
      monitor_->export_ops->unsubscribe(monitor_, entry->range_.pointer(), entry->range_.size());
    delete entry;
  });
}

bool Cache::recently_refused(Range range) const {
  const Nanos time = coarse_now();
  return std::any_of(refusals_.begin(), refusals_.end(), [&](const Refusal& refusal) {
    return refusal.until > time && refusal.range.contains(range);
  });
}

void Cache::refuse(Range range, int cause, bool while_pinning) {
  refusals_[next_refusal_++ % refusals_.size()] = {range, coarse_now() + kRefusalLifetime};
  std::string reason;
  if (while_pinning) {
    reason = format("it cannot be registered (%s)%s", errno_text(cause).c_str(),
                    cause == ENOMEM ? "; raise the memlock limit (ulimit -l)" : "");
  } else if (cause == FI_EBUSY) {
    reason = "another userfaultfd watches it; import that library's monitor into the domain";
  } else {
    reason = "the monitor cannot watch it; private anonymous memory, as from malloc, is cached";
  }
  explain_copy(range, reason);
}

void Cache::explain_copy(Range range, std::string_view reason) {
  if (!reasons_logged_.contains(reason) && reasons_logged_.emplace(reason).second)
    log::warn(format("a buffer of %zu bytes is copied or registered anew because %s", range.size(),
                     std::string(reason).c_str()));
}

Cache::Tree::iterator Cache::first_over(Range range) {
  auto entry = tree_.upper_bound(range.start);
  if (entry != tree_.begin() && std::prev(entry)->range_.end > range.start) --entry;
  return entry;
}

size_t Cache::retire_over(Range range) {
  size_t pinned = 0;
  for (auto entry = first_over(range); entry != tree_.end() && entry->range_.overlaps(range);) {
    if (entry->cached_.load(std::memory_order_relaxed)) ++pinned;
    retire(*entry++);
  }
  return pinned;
}

void Cache::retire(Registration& entry) {
  tree_.erase(tree_.iterator_to(entry));
  entry.retired_.store(true);
  if (entry.users_ != 0) return;
  entry.queued_.unlink();
  dead_.push_back(entry);
  has_dead_.store(true);
}

}  // namespace keel::memory
