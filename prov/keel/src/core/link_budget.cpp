#include "core/link_budget.h"

namespace keel::core {
namespace {

// A link is idle if it has had no traffic for this long, which in practice means one clock tick.
constexpr Nanos kIdleTime = kMillisecond;
// A link that has carried nothing is kept so long for whoever opened it. If all are in use, one
// makes way after so long, and a peer that has not answered by then is no longer counted on.
constexpr Nanos kTimeSlice = 100 * kMillisecond;

}  // namespace

void LinkBudget::wait(PeerEntry& peer) noexcept {
  KEEL_ASSERT(peer.link == nullptr);
  if (!is_waiting(peer)) waiting_.push_back(peer);
  protocols_.nudges.set_chore(true);
}

PeerEntry* LinkBudget::next_to_call() noexcept {
  if (waiting_.empty() || !quota->may_call()) return nullptr;
  PeerEntry& peer = waiting_.front();
  forget(peer);
  return &peer;
}

void LinkBudget::opened(PeerEntry& peer) noexcept {
  peer.traffic = peer.link->traffic();
  peer.stirred_at = protocols_.clock.coarse_now() + kTimeSlice;
  move_to(open_, peer);
}

bool LinkBudget::look_at(PeerEntry& peer, Nanos time) noexcept {
  if (!peer.is_ready() || !peer.in_budget.is_linked()) return false;
  const uint64_t traffic = peer.link->traffic();
  if (std::exchange(peer.traffic, traffic) == traffic) return false;
  peer.stirred_at = time;
  move_to(open_, peer);
  return true;
}

// More than the limit makes no difference.
size_t LinkBudget::count_waiting() const noexcept {
  size_t count = 0;
  for (auto each = waiting_.begin(); each != waiting_.end() && count < quota->limit; ++each)
    ++count;
  return count;
}

size_t LinkBudget::count_leaving(Nanos time) const noexcept {
  return static_cast<size_t>(std::ranges::count_if(
      leaving_, [&](const PeerEntry& peer) { return time - peer.stirred_at < kTimeSlice; }));
}

void LinkBudget::suspend(PeerEntry& peer, Nanos time) noexcept {
  if (peer.is_ready()) protocols_.suspension.begin(peer);
  peer.stirred_at = time;
  move_to(leaving_, peer);
  stuck_since_.reset();
}

void LinkBudget::make_room(size_t more_calls, size_t more_callers) noexcept {
  protocols_.nudges.set_chore(is_pressed() || more_calls + more_callers != 0);
  const size_t shortfall =
      quota != nullptr ? quota->shortfall(count_waiting() + more_calls, more_callers) : 0;
  if (shortfall == 0) return stuck_since_.reset();
  const Nanos time = protocols_.clock.coarse_now();
  size_t leaving = count_leaving(time);
  // A link that has stirred goes to the back, where it is met again and passed over.
  for (auto each = open_.begin(); each != open_.end() && leaving < shortfall;) {
    PeerEntry& peer = *each++;
    if (peer.is_ready() && (look_at(peer, time) || time - peer.stirred_at < kIdleTime)) continue;
    suspend(peer, time);
    ++leaving;
  }
  if (leaving != 0 || open_.empty()) return stuck_since_.reset();
  if (!stuck_since_) stuck_since_ = time;
  if (time - *stuck_since_ >= kTimeSlice && open_.front().stirred_at <= time)
    suspend(open_.front(), time);
}

}  // namespace keel::core
