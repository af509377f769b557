#include "association/link_budget.h"

#include "association/associations.h"
#include "base/assert.h"

namespace keel::association {
namespace {

// A link is idle if it has had no traffic for this long, which in practice means one clock tick.
constexpr Nanos kIdleTime = kMillisecond;
// A link that has carried nothing is kept so long for whoever opened it. If all are in use, one
// makes way after so long, and a peer that has not answered by then is no longer counted on.
constexpr Nanos kTimeSlice = 100 * kMillisecond;

}  // namespace

void LinkBudget::wait(Association& peer) noexcept {
  KEEL_ASSERT(peer.link == nullptr);
  if (!is_waiting(peer)) waiting_.push_back(*peer.connection);
}

Association* LinkBudget::next_to_connect() noexcept {
  if (waiting_.empty() || !quota->may_connect()) return nullptr;
  Association& peer = waiting_.front().association;
  forget(peer);
  return &peer;
}

void LinkBudget::opened(Association& peer) noexcept {
  peer.connection->traffic = peer.link->activity().traffic;
  peer.connection->stirred_at = associations_.clock.coarse_now() + kTimeSlice;
  move_to(open_, *peer.connection);
}

bool LinkBudget::look_at(Association& peer, Nanos time) noexcept {
  if (!peer.is_ready() || !peer.connection->in_budget.is_linked()) return false;
  const uint64_t traffic = peer.link->activity().traffic;
  if (std::exchange(peer.connection->traffic, traffic) == traffic) return false;
  peer.connection->stirred_at = time;
  move_to(open_, *peer.connection);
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
      leaving_, [&](const Connection& each) { return time - each.stirred_at < kTimeSlice; }));
}

void LinkBudget::suspend(Association& peer, Nanos time) noexcept {
  if (peer.is_ready()) associations_.drain(peer, false);
  peer.connection->stirred_at = time;
  move_to(leaving_, *peer.connection);
  stuck_since_.reset();
}

void LinkBudget::make_room(size_t more_outgoing, size_t more_incoming) noexcept {
  const size_t shortfall =
      quota != nullptr ? quota->shortfall(count_waiting() + more_outgoing, more_incoming) : 0;
  if (shortfall == 0) return stuck_since_.reset();
  const Nanos time = associations_.clock.coarse_now();
  size_t leaving = count_leaving(time);
  // A link that has stirred goes to the back, where it is met again and passed over.
  for (auto each = open_.begin(); each != open_.end() && leaving < shortfall;) {
    Association& peer = (each++)->association;
    if (peer.is_ready() && (look_at(peer, time) || time - peer.connection->stirred_at < kIdleTime))
      continue;
    suspend(peer, time);
    ++leaving;
  }
  if (leaving != 0 || open_.empty()) return stuck_since_.reset();
  if (!stuck_since_) stuck_since_ = time;
  if (time - *stuck_since_ >= kTimeSlice && open_.front().stirred_at <= time)
    suspend(open_.front().association, time);
}

}  // namespace keel::association
