#include "memory/watch_table.h"

#include "base/error.h"

namespace keel::memory {

using Status = Userfault::Status;

// The visitor returns false to stop.
template <class Visitor>
void WatchTable::visit_subscriptions(Range range, Visitor visitor) {
  auto each = subscriptions_.lower_bound(range.start - std::min(range.start, longest_));
  while (each != subscriptions_.end() && each->first < range.end) {
    const auto current = each++;
    if (current->second.end > range.start && !visitor(current)) return;
  }
}

WatchTable::Subscriptions::iterator WatchTable::oldest(const void* client, Range range) {
  for (auto [each, last] = subscriptions_.equal_range(range.start); each != last; ++each)
    if (each->second.client == client && each->second.end == range.end) return each;
  return subscriptions_.end();
}

WatchTable::Subscriptions::iterator WatchTable::erase(Subscriptions::iterator subscription) {
  if (subscription->second.lapsed) --lapsed_count_;
  to_release_.push_back({subscription->first, subscription->second.end});
  return subscriptions_.erase(subscription);
}

bool WatchTable::in_use(Range range) {
  bool used = false;
  visit_subscriptions(range, [&](Subscriptions::iterator subscription) {
    used = !subscription->second.lapsed;
    return !used;
  });
  return used;
}

int WatchTable::subscribe(const void* client, Range range) {
  const std::lock_guard lock(mutex_);
  if (const int failure = watch_pages(range.whole_pages())) {
    to_release_.push_back(range);
    return failure;
  }
  subscriptions_.insert({range.start, {range.end, client, serial_++, false}});
  longest_ = std::max(longest_, range.size());
  return 0;
}

void WatchTable::unsubscribe(const void* client, Range range) {
  const std::lock_guard lock(mutex_);
  if (const auto found = oldest(client, range); found != subscriptions_.end()) erase(found);
}

void WatchTable::unsubscribe_overlapping(const void* client, Range range, uint64_t serial) {
  const std::lock_guard lock(mutex_);
  visit_subscriptions(range, [&](Subscriptions::iterator subscription) {
    if (subscription->second.client == client && subscription->second.serial < serial)
      erase(subscription);
    return true;
  });
}

uint64_t WatchTable::next_serial() {
  const std::lock_guard lock(mutex_);
  return serial_;
}

bool WatchTable::intact(const void* client, Range range) {
  const Range pages = range.whole_pages();
  const Status status = userfault_.probe(pages);
  if (status == Status::changing) return false;
  // A subscription lapses before its area is watched again, so this load follows the probe.
  if (status == Status::watched && lapsed_count_.load() == 0) return true;

  const std::lock_guard lock(mutex_);
  if (status == Status::unwatched) {
    // A probe covers one area, and a buffer may span several.
    uintptr_t proved = pages.start;
    for (const Range piece : pieces_over(pages))
      if (piece.start <= proved && userfault_.probe(piece.clipped(pages)) == Status::watched)
        proved = piece.end;
    if (proved < pages.end) return false;
  }
  const auto subscription = oldest(client, range);
  return subscription != subscriptions_.end() && !subscription->second.lapsed;
}

bool WatchTable::is_subscribed(const void* client, Range range) {
  const std::lock_guard lock(mutex_);
  return oldest(client, range) != subscriptions_.end();
}

int WatchTable::watch_pages(Range pages) {
  // The usual miss is a new buffer in an area that is already watched: spare it the map.
  const std::vector<Range> known = pieces_over(pages);
  if (known.size() == 1 && known[0].contains(pages) && userfault_.probe(pages) == Status::watched &&
      !userfault_.log_touches(pages))
    return 0;

  std::vector<Area> areas = map_.areas_from(pages);
  std::erase_if(areas, [&](const Area& area) { return !area.range.overlaps(pages); });
  uintptr_t covered = pages.start;
  for (const Area& area : areas) {
    if (!area.anonymous || area.range.start > covered) return FI_ENOSYS;
    covered = area.range.end;
  }
  if (areas.empty() || covered < pages.end) return FI_ENOSYS;

  for (const Area& area : areas)
    if (const int failure = watch_area(area.range)) return failure;
  rejoin_neighbours({areas.front().range.start, covered});
  return 0;
}

int WatchTable::watch_area(Range area) {
  const Status status = userfault_.probe(area);
  if (status == Status::changing) return FI_EAGAIN;
  if (status == Status::unwatched) {
    visit_subscriptions(area, [&](Subscriptions::iterator subscription) {
      if (!std::exchange(subscription->second.lapsed, true)) ++lapsed_count_;
      return true;
    });
  }
  // Also for an area that seems watched: the watcher may be another userfaultfd.
  if (const int failure = userfault_.watch(area)) return failure == EBUSY ? FI_EBUSY : FI_EAGAIN;
  remember(area);
  return 0;
}

// If another thread grew an area after we read the map, we have just split it. Watching the
// rest joins the halves; a neighbour that was separate all along is released again.
void WatchTable::rejoin_neighbours(Range extent) {
  for (const Area& area : map_.areas_from({extent.start - 1, extent.end})) {
    const bool adjoins = area.range.end == extent.start || area.range.start == extent.end;
    if (adjoins && area.anonymous && pieces_over(area.range).empty() && watch_area(area.range) == 0)
      to_release_.push_back(area.range);
  }
}

void WatchTable::apply(const MemoryEvent& event) {
  const std::lock_guard lock(mutex_);
  if (event.kind == MemoryEvent::Kind::unmapped) forget(event.range);
  if (event.kind == MemoryEvent::Kind::arrived) remember(event.range);
  // One byte more on each side takes in what is left of an area that was cut.
  to_release_.push_back({std::max<uintptr_t>(event.range.start, 1) - 1,
                         std::min(event.range.end, UINTPTR_MAX - 1) + 1});
}

void WatchTable::release_unused() {
  const std::lock_guard lock(mutex_);
  for (const Range range : std::exchange(to_release_, {}))
    for (const Range piece : pieces_over(range))
      if (!in_use(piece)) release(piece);
}

void WatchTable::release(Range piece) {
  const std::vector<Area> areas = map_.areas_from(piece);
  // The piece may now be someone else's memory. Its event will bring us back here.
  userfault_.await_reader();
  if (userfault_.log_touches(piece)) return;
  forget(piece);
  for (size_t i = 0; i < areas.size() && areas[i].range.overlaps(piece); ++i) {
    const Range area = areas[i].range;
    if (!areas[i].anonymous) continue;
    if (in_use(area)) {
      remember(area);
      continue;
    }
    // Taking in the gap above keeps the area whole if mremap grows it at this moment.
    const uintptr_t gap_end = i + 1 < areas.size() ? areas[i + 1].range.start : area.end;
    if (userfault_.unwatch({area.start, gap_end}) != 0) userfault_.unwatch(area);
    forget(area);
  }
}

std::vector<Range> WatchTable::pieces_over(Range range) const {
  std::vector<Range> found;
  auto piece = pieces_.upper_bound(range.start);
  if (piece != pieces_.begin()) --piece;
  for (; piece != pieces_.end() && piece->first < range.end; ++piece)
    if (piece->second > range.start) found.push_back({piece->first, piece->second});
  return found;
}

void WatchTable::forget(Range range) {
  for (const Range piece : pieces_over(range)) {
    pieces_.erase(piece.start);
    if (piece.start < range.start) pieces_[piece.start] = range.start;
    if (piece.end > range.end) pieces_[range.end] = piece.end;
  }
}

void WatchTable::remember(Range area) {
  forget(area);
  pieces_[area.start] = area.end;
}

}  // namespace keel::memory
