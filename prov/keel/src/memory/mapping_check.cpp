#include "memory/mapping_check.h"

#include <sys/uio.h>

#include "memory/mappings.h"

namespace keel::memory {
namespace {

// Costs are in pages probed. A probe costs its pages and kPagesPerCall more. Learning an area costs
// about kPagesBeforeLearning, so no pattern of access loses more than half its time to learning.
constexpr size_t kPagesPerCall = 3;
constexpr size_t kPagesBeforeLearning = 2048;
constexpr size_t kPage = 4096;

using Copier = ssize_t (*)(pid_t, const iovec*, unsigned long, const iovec*, unsigned long,
                           unsigned long);

// The application's pages are the "local" ones, which the kernel touches as we would.
bool copy_by_kernel(Copier copier, const IoList& memory, size_t offset, std::byte* ours,
                    size_t size) {
  iovec pieces[IoList::kCapacity];
  size_t count = 0;
  memory.visit(offset, size, [&](std::byte* piece, size_t /*done*/, size_t length) {
    pieces[count++] = {piece, length};
  });
  const iovec other{ours, size};
  const ssize_t copied = copier(getpid(), pieces, count, &other, 1, 0);
  if (copied >= 0 || errno == EFAULT) return static_cast<size_t>(copied) == size;
  // The system call is denied, so copy directly. An unmap between the check and the copy can then
  // fault.
  if (copier == process_vm_readv) {
    memory.copy_in(offset, ours, size);
  } else {
    memory.copy_out(offset, ours, size);
  }
  return true;
}

}  // namespace

MappingCheck::MappingCheck(Method method, Stats& stats) : method_(method), stats_(stats) {
  if (method == Method::none) latest_ = {0, UINTPTR_MAX};
}

// Stops the monitor before the members that its notifications use are destroyed.
MappingCheck::~MappingCheck() { monitor_.reset(); }

bool MappingCheck::check(Range range, bool writes, const Region& region) noexcept {
  if (range.empty()) return true;
  if (const Known* known = find(range, writes)) {
    if (known->is_watched) return true;
    ++stats_.mapping_probes;
    if (region.is_allocated) return is_mapped(range);
    // The area may have been replaced by one that allows less, which probing both ends shows.
    const Range first{range.start, range.start + 1};
    return is_accessible(first, writes) &&
           (first.whole_pages().contains(range) ||
            (is_accessible({range.end - 1, range.end}, writes) && is_mapped(range)));
  }
  ++stats_.mapping_probes;
  if (!is_accessible(range, writes)) return false;
  probing_cost_ += kPagesPerCall + 1 + range.size() / kPage;
  if (probing_cost_ < kPagesBeforeLearning) return true;
  probing_cost_ = 0;
  try {
    learn(range, region.range());
  } catch (const std::exception&) {
    // Probes go on working.
  }
  return true;
}

bool MappingCheck::still_admits(const IoList& memory, size_t offset, size_t size) noexcept {
  if (method_ == Method::none) return true;
  bool is_whole = true;
  memory.visit(offset, size, [&](std::byte* piece, size_t /*done*/, size_t length) {
    const Range range = Range::of(piece, length);
    const Known* known = find(range, false);
    if (known != nullptr && known->is_watched) return;
    ++stats_.mapping_probes;
    is_whole = is_whole && is_mapped(range);
  });
  return is_whole;
}

bool MappingCheck::probe(const IoList& memory, bool writes) noexcept {
  bool is_whole = true;
  memory.visit(0, method_ != Method::none ? memory.size() : 0,
               [&](std::byte* piece, size_t /*done*/, size_t length) {
                 ++stats_.mapping_probes;
                 is_whole = is_whole && is_accessible(Range::of(piece, length), writes);
               });
  return is_whole;
}

const MappingCheck::Known* MappingCheck::find(Range range, bool writes) noexcept {
  // Read first, so that a change during the loop is seen next time.
  if (const uint64_t epoch = epoch_->load(); std::exchange(seen_epoch_, epoch) != epoch) {
    for (size_t i = 0; i < known_.size(); ++i) {
      if (!known_[i].is_watched) continue;
      fid_mem_monitor& hooks = monitor_->hooks();
      // This delivers the notifications that are outstanding.
      const bool is_valid =
          hooks.export_ops->valid(&hooks, known_[i].range.pointer(), known_[i].range.size());
      std::unique_lock guard(mutex_);
      const bool has_changed = has_changed_[i];
      guard.unlock();
      if (!is_valid || has_changed) drop(known_[i]);
    }
  }
  for (const Known& known : known_) {
    if (!known.range.contains(range) || (writes && !known.is_writable)) continue;
    if (known.is_watched && known.is_writable) latest_ = known.range;
    return &known;
  }
  return nullptr;
}

void MappingCheck::learn(Range range, Range region) {
  MemoryMap map;
  Range extent = range;
  bool is_writable = true;
  for (const Area& area : map.areas_from(range)) {
    if (!area.range.overlaps(range)) continue;
    extent = extent.joined(area.range);
    is_writable = is_writable && area.writable;
  }
  extent = extent.clipped(region);
  Known& known = known_[next_known_];
  drop(known);
  known = {extent, is_writable, watch(extent)};
  next_known_ = (next_known_ + 1) % known_.size();
  // The areas may have changed before the watch began.
  try {
    if (!map.allows(extent, is_writable)) drop(known);
  } catch (const std::bad_alloc&) {
    drop(known);
  }
}

// Subscribes to `range` for the entry `known_[next_known_]`.
bool MappingCheck::watch(Range range) {
  if (method_ != Method::probes_and_monitor) return false;
  if (!monitor_) {
    static fi_ops_mem_notify notifications = {sizeof(fi_ops_mem_notify), notify};
    fid_mem_monitor& hooks = monitor_.emplace(Monitor::Client::own_cache).hooks();
    hooks.fid.context = this;
    hooks.import_ops = &notifications;
    has_monitor_ = hooks.export_ops->start(&hooks) == 0;
    if (has_monitor_) epoch_ = &monitor_->epoch();
  }
  if (!has_monitor_) return false;
  {
    const std::lock_guard guard(mutex_);
    watched_[next_known_] = range;
    has_changed_[next_known_] = false;
  }
  fid_mem_monitor& hooks = monitor_->hooks();
  return hooks.export_ops->subscribe(&hooks, range.pointer(), range.size()) == 0;
}

void MappingCheck::drop(Known& known) noexcept {
  if (known.is_watched) {
    latest_ = {};
    fid_mem_monitor& hooks = monitor_->hooks();
    hooks.export_ops->unsubscribe(&hooks, known.range.pointer(), known.range.size());
  }
  known = {};
}

void MappingCheck::forget(Range region) noexcept {
  for (Known& known : known_)
    if (known.range.overlaps(region)) drop(known);
}

void MappingCheck::notify(fid_mem_monitor* hooks, const void* data, size_t size) {
  auto& check = *static_cast<MappingCheck*>(hooks->fid.context);
  const std::lock_guard guard(check.mutex_);
  for (size_t i = 0; i < check.watched_.size(); ++i)
    if (check.watched_[i].overlaps(Range::of(data, size))) check.has_changed_[i] = true;
}

bool MappingCheck::sample(const std::byte* data, const Samples& samples,
                          Samples::Words& words) noexcept {
  iovec pieces[Samples::kCount];
  for (size_t i = 0; i < Samples::kCount; ++i)
    pieces[i] = {const_cast<std::byte*>(data) + samples.offset(i), sizeof words[i]};
  const iovec ours{words.data(), sizeof words};
  return process_vm_writev(getpid(), pieces, Samples::kCount, &ours, 1, 0) == sizeof words;
}

bool MappingCheck::copy_in(const IoList& memory, size_t offset, const std::byte* from,
                           size_t size) noexcept {
  return copy_by_kernel(process_vm_readv, memory, offset, const_cast<std::byte*>(from), size);
}

bool MappingCheck::copy_out(const IoList& memory, size_t offset, std::byte* to,
                            size_t size) noexcept {
  return copy_by_kernel(process_vm_writev, memory, offset, to, size);
}

}  // namespace keel::memory
