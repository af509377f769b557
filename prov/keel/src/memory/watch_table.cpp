#include "memory/watch_table.h"

#include "base/error.h"

namespace keel::memory {

using Status = Userfault::Status;

// So that reading the whole map takes a small part of the time, however often buffers come and go.
constexpr Nanos kReleaseDelay = 250 * kMillisecond;
constexpr size_t kMostDiscards = 1024;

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

int WatchTable::subscribe(const void* client, Range range, Watchable kind) {
  const std::lock_guard lock(mutex_);
  if (const int failure = watch_pages(range.whole_pages(), kind)) {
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

bool WatchTable::intact(const void* client, Range range, Watchable kind) {
  const Range pages = range.whole_pages();
  const Status status = userfault_.probe(pages, kind);
  if (status == Status::changing) return false;
  // A subscription lapses before its area is watched again, so this load follows the probe.
  if (status == Status::watched && lapsed_count_.load() == 0) return true;

  const std::lock_guard lock(mutex_);
  if (status == Status::unwatched) {
    // A probe covers one area, and a buffer may span several.
    uintptr_t proved = pages.start;
    for (const Range piece : pieces_over(pages))
      if (piece.start <= proved && userfault_.probe(piece.clipped(pages), kind) == Status::watched)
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

Range WatchTable::watched_around(Range range) {
  const std::lock_guard lock(mutex_);
  const auto above = pieces_.upper_bound(range.start);
  if (above == pieces_.begin() || std::prev(above)->second.end < range.end) return range;
  Range area{std::prev(above)->first, std::prev(above)->second.end};
  const auto next = discarded_.upper_bound(range.start);
  if (next != discarded_.end()) area.end = std::min(area.end, next->first);
  if (next != discarded_.begin()) area.start = std::max(area.start, std::prev(next)->second);
  return area.contains(range) ? area : range;
}

void WatchTable::note_discard(Range range) {
  auto old = discarded_.upper_bound(range.start);
  // When the map is full, the range is merged with a neighbour, gap included.
  const bool is_full = discarded_.size() >= kMostDiscards;
  if (old != discarded_.begin() && (is_full || std::prev(old)->second >= range.start)) --old;
  if (is_full) range = range.joined({old->first, old->second});
  for (auto each = old; each != discarded_.end() && each->first <= range.end; ++each)
    range = range.joined({each->first, each->second});
  // Insert before erasing, since inserting may throw.
  const auto added = discarded_.insert_or_assign(range.start, range.end).first;
  discarded_.erase(std::next(added), discarded_.upper_bound(range.end));
}

std::optional<Range> WatchTable::anonymous_area_at(uintptr_t address) {
  if (finder_ && finder_->works()) return finder_->anonymous_area_at(address);
  const Areas areas = map_.areas_from({address, address});
  if (areas.empty() || areas[0].range.start > address || !areas[0].anonymous) return {};
  return areas[0].range;
}

std::optional<Area> WatchTable::area_at(uintptr_t address, Watchable kind) {
  if (const std::optional<Range> area = anonymous_area_at(address)) return Area{*area, true};
  if (kind == Watchable::anonymous) return {};
  const Areas areas = map_.areas_from({address, address});
  if (areas.empty() || areas[0].range.start > address) return {};
  return areas[0];
}

int WatchTable::watch_pages(Range pages, Watchable kind) {
  // The usual miss is a new buffer in an area that is already watched: spare it the search.
  const Ranges known = pieces_over(pages);
  if (known.size() == 1 && known[0].contains(pages) &&
      (kind == Watchable::any || pieces_[known[0].start].is_anonymous) &&
      userfault_.probe(pages, kind) == Status::watched && !userfault_.log_touches(pages))
    return 0;

  Areas areas(heap_.get());
  do {
    const std::optional<Area> area =
        area_at(areas.empty() ? pages.start : areas.back().range.end, kind);
    if (!area) return FI_ENOSYS;
    areas.push_back(*area);
  } while (areas.back().range.end < pages.end);

  for (const Area& area : areas)
    if (const int failure = watch_area(area.range, area.anonymous)) return failure;
  rejoin_neighbours({areas.front().range.start, areas.back().range.end});
  return 0;
}

int WatchTable::watch_area(Range area, bool is_anonymous) {
  const Status status =
      userfault_.probe(area, is_anonymous ? Watchable::anonymous : Watchable::any);
  if (status == Status::changing) return FI_EAGAIN;
  if (status == Status::unwatched) {
    visit_subscriptions(area, [&](Subscriptions::iterator subscription) {
      if (!std::exchange(subscription->second.lapsed, true)) ++lapsed_count_;
      return true;
    });
  }
  // Also for an area that seems watched: the watcher may be another userfaultfd.
  if (const int failure = userfault_.watch(area))
    return failure == EBUSY ? FI_EBUSY : is_anonymous ? FI_EAGAIN : FI_ENOSYS;
  remember(area, is_anonymous);
  return 0;
}

// If another thread grew an area after we read the map, we have just split it. Watching the
// rest joins the halves; a neighbour that was separate all along is released again.
void WatchTable::rejoin_neighbours(Range extent) {
  for (const uintptr_t address : {extent.start - 1, extent.end}) {
    if (!pieces_over({address, address + 1}).empty()) continue;
    const std::optional<Range> area = anonymous_area_at(address);
    if (area && pieces_over(*area).empty() && watch_area(*area, true) == 0)
      to_release_.push_back(*area);
  }
}

void WatchTable::apply(const MemoryEvent& event) {
  const std::lock_guard lock(mutex_);
  if (event.kind == MemoryEvent::Kind::discarded) note_discard(event.range);
  if (event.kind == MemoryEvent::Kind::unmapped) {
    forget(event.range);
    for (auto each = discarded_.lower_bound(event.range.start);
         each != discarded_.end() && each->second <= event.range.end;)
      each = discarded_.erase(each);
  }
  if (event.kind == MemoryEvent::Kind::arrived) remember(event.range, false);
  // One byte more on each side takes in what is left of an area that was cut.
  to_release_.push_back({std::max<uintptr_t>(event.range.start, 1) - 1,
                         std::min(event.range.end, UINTPTR_MAX - 1) + 1});
}

bool WatchTable::release_unused() {
  const std::lock_guard lock(mutex_);
  const bool was_due = release_due_.has_value();
  for (; !to_release_.empty(); to_release_.pop_back()) {
    for (const Range piece : pieces_over(to_release_.back())) {
      if (release_due_ || in_use(piece)) continue;
      if (map_.is_cheap()) {
        release(piece, map_.areas_from(piece));
      } else {
        release_due_ = now() + kReleaseDelay;
      }
    }
  }
  return release_due_ && !was_due;
}

std::optional<Nanos> WatchTable::release_overdue() {
  const std::lock_guard lock(mutex_);
  if (!release_due_) return {};
  if (const Nanos left = *release_due_ - now(); left > 0) return left;
  constexpr Range kEverything{0, UINTPTR_MAX};
  const Areas areas = map_.areas_from(kEverything);
  for (const Range piece : pieces_over(kEverything))
    if (!in_use(piece)) release(piece, areas);
  release_due_.reset();
  return {};
}

void WatchTable::release(Range piece, const Areas& areas) {
  // The piece may now be someone else's memory. Its event will bring us back here.
  userfault_.await_reader();
  if (userfault_.log_touches(piece)) return;
  const auto known = pieces_.find(piece.start);
  const bool was_anonymous = known == pieces_.end() || known->second.is_anonymous;
  forget(piece);
  const auto is_below = [&](const Area& area) { return area.range.end <= piece.start; };
  for (auto i = static_cast<size_t>(std::ranges::partition_point(areas, is_below) - areas.begin());
       i < areas.size() && areas[i].range.overlaps(piece); ++i) {
    const Range area = areas[i].range;
    if (!areas[i].anonymous && was_anonymous) continue;
    if (in_use(area)) {
      remember(area, areas[i].anonymous);
      continue;
    }
    // Taking in the gap above keeps the area whole if mremap grows it at this moment.
    const uintptr_t gap_end = i + 1 < areas.size() ? areas[i + 1].range.start : area.end;
    if (userfault_.unwatch({area.start, gap_end}) != 0) userfault_.unwatch(area);
    forget(area);
  }
}

WatchTable::Ranges WatchTable::pieces_over(Range range) {
  Ranges found(heap_.get());
  auto piece = pieces_.upper_bound(range.start);
  if (piece != pieces_.begin()) --piece;
  for (; piece != pieces_.end() && piece->first < range.end; ++piece)
    if (piece->second.end > range.start) found.push_back({piece->first, piece->second.end});
  return found;
}

void WatchTable::forget(Range range) {
  for (const Range piece : pieces_over(range)) {
    const bool is_anonymous = pieces_.extract(piece.start).mapped().is_anonymous;
    if (piece.start < range.start) pieces_[piece.start] = {range.start, is_anonymous};
    if (piece.end > range.end) pieces_[range.end] = {piece.end, is_anonymous};
  }
}

void WatchTable::remember(Range area, bool is_anonymous) {
  forget(area);
  pieces_[area.start] = {area.end, is_anonymous};
}

}  // namespace keel::memory
