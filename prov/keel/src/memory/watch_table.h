// Which memory is subscribed to, and which areas are watched on its behalf.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <mutex>
#include <vector>

#include "base/clock.h"
#include "memory/area_finder.h"
#include "memory/mappings.h"
#include "memory/own_heap.h"
#include "memory/userfault.h"

namespace keel::memory {

// Areas are watched whole: watching part of one splits it, and the application's mremap of the
// whole would then fail. Unwatching too much is always safe, because `intact` asks the kernel.
class WatchTable {
 public:
  explicit WatchTable(Userfault& userfault) : userfault_(userfault) {
    if (!map_.is_cheap()) finder_.emplace();
  }

  // Returns 0 or a positive error: FI_ENOSYS for memory that cannot be watched, FI_EBUSY if it
  // belongs to another userfaultfd, FI_EAGAIN if the address space would not hold still.
  int subscribe(const void* client, Range range, Watchable kind);
  void unsubscribe(const void* client, Range range);
  // Drops the client's subscriptions that overlap `range` and were made before `serial`.
  void unsubscribe_overlapping(const void* client, Range range, uint64_t serial);
  uint64_t next_serial();

  // Whether the range has been watched without a gap since it was subscribed to. If so, the
  // log holds every change to it that has not been acted on.
  bool intact(const void* client, Range range, Watchable kind);
  bool is_subscribed(const void* client, Range range);
  // The watched bytes around `range` that are safe to pin unasked, or else `range` itself. The
  // kernel reports a discard before it happens and never after, so pages with a reported discard
  // may still be about to go, and are left out.
  Range watched_around(Range range);

  void apply(const MemoryEvent& event);
  // Stops watching the areas that the calls above left without a subscription. If that would take a
  // read of the whole map, the work is left to `release_overdue`. Returns true if this call has
  // newly scheduled such work.
  bool release_unused();
  // Returns how soon it must be called again.
  std::optional<Nanos> release_overdue();

 private:
  struct Subscription {
    uintptr_t end;
    const void* client;
    uint64_t serial;
    // Its area went unwatched for a while, so changes may have been missed.
    bool lapsed;
  };
  struct Piece {
    uintptr_t end;
    // False also if the kind of the area is unknown.
    bool is_anonymous;
  };
  using Subscriptions = std::pmr::multimap<uintptr_t, Subscription>;
  using Ranges = std::pmr::vector<Range>;

  template <class Visitor>
  void visit_subscriptions(Range range, Visitor visitor);
  Subscriptions::iterator oldest(const void* client, Range range);
  Subscriptions::iterator erase(Subscriptions::iterator subscription);
  bool in_use(Range range);

  std::optional<Range> anonymous_area_at(uintptr_t address);
  std::optional<Area> area_at(uintptr_t address, Watchable kind);
  int watch_pages(Range pages, Watchable kind);
  int watch_area(Range area, bool is_anonymous);
  void rejoin_neighbours(Range extent);
  void release(Range piece, const Areas& areas);

  Ranges pieces_over(Range range);
  void forget(Range range);
  void remember(Range area, bool is_anonymous);
  void note_discard(Range range);

  Userfault& userfault_;
  // Guards everything below. Clients call in with their own locks held, so it is never held
  // while calling a client. Allocating under it is safe, as the reader thread never takes it.
  std::mutex mutex_;
  OwnHeap heap_;
  MemoryMap map_{heap_.get()};
  std::optional<AreaFinder> finder_;
  Subscriptions subscriptions_{heap_.get()};
  // No subscription is longer, which bounds the search for those that overlap an address.
  size_t longest_ = 0;
  uint64_t serial_ = 0;
  // Read without the lock, so that a cache hit need not take it.
  std::atomic<size_t> lapsed_count_{0};
  // Each watched area by its start, as last seen.
  std::pmr::map<uintptr_t, Piece> pieces_{heap_.get()};
  // Maps start to end for ranges that cover all that has been discarded, and perhaps more. None
  // overlap.
  std::pmr::map<uintptr_t, uintptr_t> discarded_{heap_.get()};
  Ranges to_release_{heap_.get()};
  std::optional<Nanos> release_due_;
};

}  // namespace keel::memory
