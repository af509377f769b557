#include "association/link_budget.h"

#include "association/associations.h"
#include "base/assert.h"

namespace keel::association {
namespace {

// A link is idle if it has had no traffic for this long, which in practice means one clock tick.
constexpr Nanos kIdleTime = kMillisecond;
// A new link counts as active for this long, so that whoever opened it can use it. If all links are
// busy, one makes way after this long. A link whose drain takes longer no longer counts as leaving.
constexpr Nanos kTimeSlice = 100 * kMillisecond;
// Traffic is noticed only at checks, so a smaller difference between two links may mean nothing.
constexpr Nanos kStaleTime = kSecond;
// A peer that has traffic at so many checks in a row is worth a new connection.
constexpr uint8_t kBusyChecks = 3;

}  // namespace

void LinkBudget::wait(Association& peer) noexcept {
  KEEL_ASSERT(peer.link == nullptr);
  if (!is_waiting(peer)) waiting_.push_back(*peer.connection);
  want_room_for(peer);
}

// Only a peer that has had a link before can show that the peers are used round-robin.
void LinkBudget::want_room_for(const Association& peer) noexcept {
  stale_before_ =
      std::max(stale_before_, peer.active_at != 0 ? peer.active_at - kStaleTime : kForEver);
}

bool LinkBudget::swaps_for(const Association& peer) noexcept {
  if (peer.connection->busy_checks < kBusyChecks) return false;
  const Nanos time = associations_.clock.coarse_now();
  stale_before_ = std::max(stale_before_, time - kStaleTime);
  return count_leaving(time) != 0 || find_idlest(time - kStaleTime) != nullptr;
}

void LinkBudget::free_room_for(const Association& peer) noexcept {
  const Nanos time = associations_.clock.coarse_now();
  if (peer.connection->busy_checks < kBusyChecks || count_leaving(time) != 0) return;
  if (Association* stale = find_idlest(time - kStaleTime)) suspend(*stale, time);
}

Association* LinkBudget::next_to_connect() noexcept {
  if (waiting_.empty() || !quota->may_connect()) return nullptr;
  Association& peer = waiting_.front().association;
  forget(peer);
  return &peer;
}

void LinkBudget::opened(Association& peer) noexcept {
  peer.connection->traffic = peer.link->activity().traffic;
  peer.active_at = associations_.clock.coarse_now() + kTimeSlice;
  move_to(open_, *peer.connection);
}

bool LinkBudget::has_new_traffic(Association& peer, uint64_t traffic) noexcept {
  return std::exchange(peer.connection->traffic, traffic) != traffic;
}

void LinkBudget::look_at(Association& peer, Nanos time) noexcept {
  if (peer.is_ready() && has_new_traffic(peer, peer.link->activity().traffic))
    peer.active_at = time;
}

void LinkBudget::check(Association& peer, Nanos time) noexcept {
  if (peer.connection->in_budget.is_linked()) return look_at(peer, time);
  uint8_t& busy = peer.connection->busy_checks;
  busy = has_new_traffic(peer, peer.delivered + peer.replay.sent())
             ? std::min<uint8_t>(busy + 1, kBusyChecks)
             : 0;
}

// Null unless the idlest link's last traffic came before `before`. A link that is closing already
// is preferred to any other.
Association* LinkBudget::find_idlest(Nanos before) noexcept {
  const Nanos time = associations_.clock.coarse_now();
  Association* idlest = nullptr;
  for (Connection& each : open_) {
    Association& peer = each.association;
    if (!peer.is_ready()) return &peer;
    look_at(peer, time);
    if (peer.active_at < (idlest != nullptr ? idlest->active_at : before)) idlest = &peer;
  }
  return idlest;
}

// The link to suspend. Null if all are in use, or it is too early to tell.
Association* LinkBudget::choose(Nanos time) noexcept {
  const Nanos idle_before = time - kIdleTime + 1;
  if (Association* stale = find_idlest(std::min(stale_before_, idle_before))) return stale;
  if (!stuck_since_) stuck_since_ = time;
  // The first sample may have taken old traffic for new on any link, so wait for a second.
  if (*stuck_since_ >= idle_before) return nullptr;
  const auto newest = std::find_if(open_.rbegin(), open_.rend(), [&](const Connection& each) {
    return each.association.active_at < idle_before;
  });
  return newest != open_.rend() ? &newest->association : nullptr;
}

// Stops at the quota's limit, since more waiting peers make no difference.
size_t LinkBudget::count_waiting() const noexcept {
  size_t count = 0;
  for (auto each = waiting_.begin(); each != waiting_.end() && count < quota->limit; ++each)
    ++count;
  return count;
}

size_t LinkBudget::count_leaving(Nanos time) const noexcept {
  return static_cast<size_t>(std::ranges::count_if(
      leaving_, [&](const Connection& each) { return time - each.leaving_since < kTimeSlice; }));
}

void LinkBudget::suspend(Association& peer, Nanos time) noexcept {
  if (peer.is_ready()) associations_.drain(peer, false);
  peer.connection->leaving_since = time;
  move_to(leaving_, *peer.connection);
}

void LinkBudget::make_room(size_t more_outgoing, size_t more_incoming) noexcept {
  const size_t shortfall =
      quota != nullptr ? quota->shortfall(count_waiting() + more_outgoing, more_incoming) : 0;
  if (shortfall == 0) stale_before_ = 0;
  if (shortfall == 0) return stuck_since_.reset();
  const Nanos time = associations_.clock.coarse_now();
  size_t leaving = count_leaving(time);
  for (; leaving < shortfall; ++leaving) {
    Association* peer = choose(time);
    if (peer == nullptr) break;
    suspend(*peer, time);
  }
  if (leaving >= shortfall || open_.empty()) return stuck_since_.reset();
  Association& oldest = open_.front().association;
  if (leaving != 0 || time - *stuck_since_ < kTimeSlice || oldest.active_at > time) return;
  suspend(oldest, time);
  stuck_since_.reset();
}

}  // namespace keel::association
