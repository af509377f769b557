// The end of an endpoint: what it still owes its peers, and what they may still do to it.
#include "core/worker.h"

namespace keel::core {
namespace {

constexpr Nanos kSilentWait = 3 * kSecond;

bool is_up(const PeerEntry& peer) {
  return peer.link != nullptr && peer.link->state != Link::State::closing;
}

// For a peer that is not up: whether a link to it can be expected. A service that is not there may
// never come.
bool can_get_link(const PeerEntry& peer) {
  return !peer.failure && (peer.has_begun() || (peer.tx.has_unsent() && peer.address.id != 0));
}

// Such a peer takes nothing more, though it may still wait for other endpoints, which may be
// waiting for us.
bool has_said_goodbye(const PeerEntry& peer) {
  return peer.link != nullptr && peer.link->fate == Fate::closed;
}

bool awaits_arrival(PeerEntry& peer) { return is_up(peer) && !peer.link->confirm_arrival(); }

}  // namespace

Worker::~Worker() {
  KEEL_ASSERT(phase_ == Phase::closed || peers_.size() == 0);
  // The links go first, since they point at their peers.
  transports_.clear();
}

void Worker::enter(Phase phase) noexcept {
  static constexpr const char* kNames[] = {"open", "flushing", "halting", "closed"};
  log::debug([&] { return self_.text() + ": " + kNames[static_cast<size_t>(phase)]; });
  phase_ = phase;
  waiting_since_ = protocols_.clock.coarse_now();
  has_explained_wait_ = false;
}

void Worker::explain_wait(PeerEntry& peer, const char* what) noexcept {
  if (protocols_.clock.coarse_now() - waiting_since_ < kSilentWait ||
      std::exchange(has_explained_wait_, true))
    return;
  try {
    log::tell_user(format("closing an endpoint, and waiting for %s at %s, which %s",
                          peers_.describe(peer).c_str(), peer.address.text().c_str(), what));
  } catch (const std::bad_alloc&) {
    has_explained_wait_ = false;
  }
}

bool Worker::has_unsent() noexcept {
  return std::ranges::any_of(peers_.all(), [](PeerEntry& peer) {
    return ((is_up(peer) || can_get_link(peer)) && proto::Protocols::owes(peer)) ||
           awaits_arrival(peer);
  });
}

// Only a peer ends this wait: by taking what it is owed, by closing, or by being lost.
bool Worker::flush_step(bool says_goodbye) noexcept {
  if (phase_ == Phase::open) {
    enter(Phase::flushing);
    associations_.closing_since = waiting_since_;
    wakeups.clear();
    protocols_.begin_close();
    for (PeerEntry& peer : peers_.all()) protocols_.begin_close(peer, says_goodbye);
  }
  PeerEntry* awaited = nullptr;
  for (PeerEntry& peer : peers_.all()) {
    if (!is_up(peer) && !can_get_link(peer)) continue;
    // At exit, the buffers of unfinished operations may be gone.
    if (!says_goodbye && is_up(peer)) peer.link->drop_buffers();
    if (!says_goodbye && peer.rails() != nullptr) peer.rails()->stop();
    if (protocols_.linger.step(peer, !says_goodbye || has_said_goodbye(peer)) ||
        (proto::Protocols::owes(peer) && !has_said_goodbye(peer))) {
      // The link finds out what has arrived only if it is asked.
      is_up(peer) && peer.has_unarrived() ? void(peer.link->confirm_arrival())
                                          : associations_.connect(peer);
      awaited = &peer;
    } else if (is_up(peer) &&
               ((says_goodbye && !peer.link->say_goodbye()) || awaits_arrival(peer))) {
      awaited = &peer;
    } else if (is_up(peer) && says_goodbye && peer.link->caps.can_suspend &&
               associations_.is_short_of_room()) {
      peer.link->abort({FI_ECANCELED, "the endpoint is closing"});
    }
  }
  if (awaited == nullptr) return true;

  explain_wait(*awaited, "has not taken all that was sent to it");
  progress();
  return false;
}

bool Worker::halt_step() noexcept {
  const Error cause(FI_ECANCELED, "the endpoint is closing");
  bool is_halted = true;
  for (PeerEntry& peer : peers_.all()) {
    if (peer.link == nullptr) continue;
    peer.link->abort(cause);
    if (peer.link->is_halted()) continue;
    is_halted = false;
    explain_wait(peer, "is in the middle of a write to our memory");
  }
  // Nothing else answers an inspection now, and this wait has no bound.
  if (!is_halted && link_events_.inspector != nullptr) link_events_.inspector->handle_events();
  if (!is_halted) return false;
  for (PeerEntry& peer : peers_.all()) associations_.lose(peer, cause, Fate::failed);
  return true;
}

bool Worker::close_step() noexcept {
  if (phase_ <= Phase::flushing && flush_step(true)) enter(Phase::halting);
  if (phase_ == Phase::halting && halt_step()) enter(Phase::closed);
  return phase_ == Phase::closed;
}

bool Worker::exit_step() noexcept {
  if (phase_ > Phase::flushing) return true;
  if (!flush_step(false)) return false;
  // Another worker of this process may still be sending to this one.
  progress();
  return true;
}

}  // namespace keel::core
