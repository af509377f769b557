#include "proto/nudges.h"

#include "proto/protocols.h"

namespace keel::proto {
namespace {

constexpr Nanos kLookInterval = 25 * kMicrosecond;
// So that looking takes a small part of the time, however many peers there are.
constexpr Nanos kLookIntervalPerPeer = 2 * kMicrosecond;
// One nudge is nearly always enough. More follow in case it was lost, and ever more rarely, since
// the peer may be stopped or have no progress thread.
constexpr Nanos kBackOff = 8;
constexpr Nanos kLongestDelay = 60 * kSecond;
// The longest delay while the link declines to nudge, because the peer or the network is at work.
constexpr Nanos kLongestPostponement = 4 * kMillisecond;
// A send that waits for its receive may wait for hours, and the peer's thread cannot shorten that.
constexpr uint8_t kMostNudgesForMatch = 2;

bool holds_back(const Link& link) {
  const LinkCounts counts = link.counts();
  return counts.left < counts.sent;
}

}  // namespace

void Nudges::enlist(Peer& peer) noexcept {
  peer.nudges.peer_ = &peer;
  if (!peer.nudges.hook_.is_linked()) awaited_.push_back(peer.nudges);
  has_news_ = true;
  awaits_any_.store(true);
  if (wakeup_timer != nullptr) wakeup_timer->set();
}

void Nudges::note_news(Peer& peer) noexcept {
  peer.nudges.has_news_ = true;
  enlist(peer);
}

// A refused call does not reset the back-off, or a caller that retries would keep nudges frequent.
void Nudges::note_eagain(Peer& peer) noexcept {
  peer.nudges.was_refused_ = true;
  if (!peer.nudges.hook_.is_linked()) enlist(peer);
}

// Whether anything but a rendezvous waits for the peer. A receive that names the peer does not
// count: if the peer has sent the message, its own thread finishes the send. Nor does an operation
// that waits its turn at the device.
bool Nudges::is_waiting(Peer& peer) noexcept {
  const bool is_held_up = std::exchange(peer.nudges.was_refused_, false) || peer.tx.is_busy();
  return peer.replies.awaits_any() || peer.state == association::State::draining ||
         (peer.is_open() && (peer.on_link().awaits_count() || holds_back(*peer.link))) ||
         (peer.is_between_links() && (peer.link != nullptr || Protocols::is_busy(peer))) ||
         (is_held_up && (!peer.one_sided.is_active() || peer.flow.is_waiting()));
}

// Returns whether the peer stays in the list.
bool Nudges::consider(Peer& peer, Nanos time) noexcept {
  PeerState& state = peer.nudges;
  const bool has_news = std::exchange(state.has_news_, false);
  const bool waits_otherwise = is_waiting(peer);
  const bool needs_peer = waits_otherwise || !peer.rendezvous.has_only_served_reads();
  if (!needs_peer || peer.link == nullptr || !is_on_) {
    if (peer.link == nullptr || peer.one_sided.is_active()) state.activity_.reset();
    if (!state.activity_ || !is_on_) state.due_ = time + kLongestDelay;
    return needs_peer || peer.one_sided.is_active();
  }
  Link& link = *peer.link;
  const LinkActivity activity = link.activity();
  const bool has_shown_life = std::exchange(state.activity_, activity.heard) != activity.heard;
  if (has_news) state.nudges_for_match_ = 0;
  const Nanos patience = crowding.is_crowded() ? Crowding::kLongestTurn : link.caps.nudge_patience;
  if (has_shown_life || (has_news && state.delay_ > patience)) {
    state.delay_ = patience;
    state.due_ = time + state.delay_;
  }
  if (time < state.due_) return true;

  // Once the peer has seen the RTS, the next step is its own, and it nudges us in turn.
  const bool awaits_match = !waits_otherwise && peer.rendezvous.awaits_only_matches();
  if (awaits_match &&
      (activity.has_unread == false || state.nudges_for_match_ == kMostNudgesForMatch)) {
    state.due_ = time + kLongestPostponement;
    return peer.one_sided.is_active();
  }
  if (link.nudge()) {
    ++protocols_.stats.nudges_sent;
    state.nudges_for_match_ += awaits_match ? 1 : 0;
    state.delay_ = std::min(state.delay_ * kBackOff, kLongestDelay);
  } else {
    state.delay_ = std::max(state.delay_, std::min(2 * state.delay_, kLongestPostponement));
  }
  state.due_ = time + state.delay_;
  return true;
}

void Nudges::look(bool insists) noexcept {
  const Nanos time = protocols_.clock.now();
  if (time < next_look_ && !insists) return;
  next_look_ = time + kLookInterval;
  earliest_due_ = time + kLongestDelay;
  has_news_ = false;
  for (auto each = awaited_.begin(); each != awaited_.end();) {
    PeerState& state = *each++;
    next_look_ += kLookIntervalPerPeer;
    if (consider(*state.peer_, time)) {
      earliest_due_ = std::min(earliest_due_, state.due_);
    } else {
      state.hook_.unlink();
    }
  }
  // Relaxed: a thread that misses this store only looks once more.
  if (awaited_.empty() && !has_urgent_work_) awaits_any_.store(false, std::memory_order_relaxed);
}

void Nudges::note_backlog(bool is_urgent, bool can_wait) noexcept {
  if (needs_checks() == can_wait && has_urgent_work_ == is_urgent) return;
  has_urgent_work_ = is_urgent;
  needs_checks_.store(can_wait);
  awaits_any_.store(is_urgent || !awaited_.empty());
  if ((is_urgent || can_wait) && wakeup_timer != nullptr) wakeup_timer->set();
}

std::optional<Nanos> Nudges::time_to_look() const noexcept {
  if (awaited_.empty()) return {};
  if (has_news_) return kLookInterval;
  return std::max(earliest_due_ - protocols_.clock.now(), kLookInterval);
}

}  // namespace keel::proto
