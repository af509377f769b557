#include "core/peer_events.h"

namespace keel::core {
namespace {

// The time between connections that only test whether a peer is alive, when `may_probe` rations
// them. It doubles up to 11 minutes.
constexpr Nanos kProbeInterval = 10 * kSecond;
constexpr uint8_t kMostProbeDoublings = 6;

}  // namespace

std::string PeerEvents::describe(Association& association) const {
  return peers_.describe(entry_of(association));
}

bool PeerEvents::is_clean(Association& association) const noexcept {
  const PeerEntry& peer = entry_of(association);
  return peer.is_quiet() &&
         peer.tx.all_unsent([](const proto::Request& request) { return request.sent == 0; });
}

void PeerEvents::await(Association& association) noexcept {
  protocols_.mark_busy(entry_of(association));
  protocols_.await(entry_of(association));
}

void PeerEvents::start_polling(Transport& transport) noexcept {
  if (&transport == inlined_transport || std::ranges::find(polled_, &transport) != polled_.end())
    return;
  polled_.push_back(&transport);
  has_used_network = true;
  protocols_.quick_polls = {};
}

bool PeerEvents::revive_if_due(PeerEntry& peer) noexcept {
  if (!peer.failure || !(peer.is_service || peer.was_removed) || protocols_.is_closing())
    return false;
  protocols_.revive(peer);
  peer.owner->forget(peer);
  if (peer.is_service) PeerTable::forget_id(peer);
  peer.last_fate = peer.fate;
  // An address that has been inserted anew is as good as new.
  if (std::exchange(peer.was_removed, false)) {
    peer.last_fate.reset();
    peer.was_sought = false;
  }
  return true;
}

// A server's successor waits until the old link has ended, and delivered all that it holds.
association::Association* PeerEvents::association_for(const Address& initiator) {
  if (PeerEntry* old = protocols_.is_closing() ? nullptr : peers_.predecessor_of(initiator)) {
    if (old->link == nullptr) {
      if (old->is_between_links())
        old->owner->lose(*old, {FI_ECONNRESET, "another endpoint has the peer's address now"},
                         Fate::failed);
      PeerTable::forget_id(*old);
    } else if (old->link->probe()) {
      return nullptr;
    }
  }
  PeerEntry& peer = peers_.of(initiator);
  if (revive_if_due(peer)) peers_.identify(peer, initiator);
  return &peer;
}

void PeerEvents::connecting(Association& association) noexcept {
  PeerEntry& peer = entry_of(association);
  const Address& self = peer.owner->self;
  // The service may have restarted since we had a link.
  if (peer.is_service && !peer.has_begun()) PeerTable::forget_id(peer);
  if (self.has(Address::kNamed) && peer.address.id == 0 &&
      peer.address.service_key() == self.service_key())
    peers_.identify(peer, self);
}

void PeerEvents::begin_afresh(Association& association) noexcept {
  PeerEntry& peer = entry_of(association);
  protocols_.begin_afresh(peer);
  peer.heard_at = proto::Rx::second_of(protocols_.clock.coarse_now());
  if (!std::exchange(peer.is_unreachable, false)) return;
  peer.last_obstacle = {};
  peer.owes_error = false;
}

void PeerEvents::opened(Association& association) noexcept {
  PeerEntry& peer = entry_of(association);
  peer.is_inlined = peer.owner->transports[peer.transport].transport.get() == inlined_transport;
  peer.got_eagain = peer.was_reported = peer.counts_as_failed = peer.owes_error = false;
  peer.last_fate.reset();
  protocols_.opened(peer);
}

void PeerEvents::link_ending(Association& association, bool has_broken) noexcept {
  PeerEntry& peer = entry_of(association);
  protocols_.link_ending(peer, has_broken);
  peers_.note_maybe_unused(peer);
  // A peer that has closed since is found out by the next attempt.
  peer.next_probe = 0;
  if (peer.on_link().is_released()) peer.was_removed = false;
}

// The peer is not given up, so a later operation tries afresh.
void PeerEvents::lacked_resource(Association& association) noexcept {
  PeerEntry& peer = entry_of(association);
  ++protocols_.stats.shortage_retries;
  const bool is_receiving = peer.link != nullptr && peer.link->is_receiving;
  // Between two links, a message may be half sent, and so can only wait.
  const bool must_wait = peer.is_between_links() && !is_receiving && peer.has_begun();
  if (!peer.search().shortage.note_failure(protocols_.clock.coarse_now()) ||
      !(peer.tx.has_unsent() || must_wait || (peer.rx.has_directed_receives() && !is_receiving)))
    return;
  const Error error = take_lasting_shortage(peer);
  if (must_wait || !is_clean(peer)) return;
  protocols_.tx.fail_unsent(peer, error);
  if (!is_receiving) protocols_.rx.fail_receives_from(peer, error);
}

Error PeerEvents::take_lasting_shortage(PeerEntry& peer) noexcept {
  if (!peer.connection || peer.is_ready() || !is_shortage(peer.last_obstacle) ||
      !peer.search().shortage.has_lasted(protocols_.clock.coarse_now()))
    return {};
  peer.search().shortage.reset();
  Error error = lasting_shortage(peer.last_obstacle);
  log::warn([&] { return peers_.describe(peer) + ": " + error.what(); });
  log::tell_user(error.what());
  return error;
}

// Nothing is half done, and the network may mend. So the next operation tries afresh.
void PeerEvents::out_of_reach(Association& association, const Error& cause) noexcept {
  PeerEntry& peer = entry_of(association);
  ++protocols_.stats.peers_lost;
  log::warn([&] { return peers_.describe(peer) + ": " + cause.what(); });
  report_what_is_lost(peer, cause);
  peer.last_obstacle = cause;
  peer.is_unreachable = true;
  peer.owes_error = std::exchange(peer.got_eagain, false);
  // A refusal may yet mean that the peer has closed, and then a receive that names it is no
  // mistake.
  const bool was_refused = cause.code() == FI_ECONNREFUSED;
  if (was_refused && (peer.owes_error || peer.tx.has_unsent())) peer.last_fate = Fate::failed;
  protocols_.tx.fail_unsent(peer, cause);
  if (was_refused && peer.last_fate != Fate::failed) return;
  count_failure(peer);
  protocols_.rx.fail_receives_from(peer, cause);
}

// An endpoint that closes cannot report a loss by a completion, so it tells the user. A link may
// seem to hold packets for a moment after they have arrived, and a peer that merely exits is not
// reported.
void PeerEvents::report_what_is_lost(PeerEntry& peer, const Error& cause) const noexcept {
  constexpr Nanos kUsualFlush = 250 * kMillisecond;
  const std::optional<Nanos> closing_since = peer.owner->closing_since;
  if (!closing_since) return;
  const size_t sends =
      peer.linger.is_lingering() ? peer.tx.unsent_count() + peer.rendezvous.send_count() : 0;
  const bool has_packets =
      peer.has_unarrived() && protocols_.clock.coarse_now() - *closing_since > kUsualFlush;
  // Nor are the unfinished operations that the close has dropped reported.
  peer.was_reported = sends == 0 && !has_packets;
  peers_.report_loss(peer, cause, sends, has_packets);
}

void PeerEvents::losing(Association& association, const Error& cause, Fate fate) noexcept {
  PeerEntry& peer = entry_of(association);
  // It is this endpoint that ends, and not the peer.
  if (cause.code() == FI_ECANCELED && protocols_.is_closing())
    return protocols_.give_up(peer, cause, fate);
  peers_.note_maybe_unused(peer);
  ++protocols_.stats.peers_lost;
  // A peer that closes when nothing is sent to it is the normal end of a job.
  const bool matters = peer.tx.has_unsent() || !peer.is_quiet() ||
                       (fate == Fate::failed && (peer.is_awaited() || !peer.has_begun()));
  log::write(matters ? log::Level::warn : log::Level::info,
             [&] { return peers_.describe(peer) + ": " + cause.what(); });
  if (fate != Fate::closed) report_what_is_lost(peer, cause);
  // An inject that is being retried must get this error, and not revive the peer.
  peer.last_obstacle = cause;
  peer.owes_error = std::exchange(peer.got_eagain, false);
  if (fate == Fate::unknown && peer.tx.has_unsent()) fate = Fate::failed;
  // An attempt that fails says nothing new of a peer that had gone before.
  fate = peer.last_fate.value_or(fate);
  if (fate == Fate::failed) count_failure(peer);
  protocols_.give_up(peer, cause, fate);
}

// Each new attempt at a peer that is gone fails again.
void PeerEvents::count_failure(PeerEntry& peer) noexcept {
  if (!std::exchange(peer.counts_as_failed, true)) ++protocols_.stats.peers_failed;
}

// A correct program may name a peer that has closed in a receive, but does not send to it.
void PeerEvents::sent_in_vain(PeerEntry& peer) noexcept {
  if (peer.fate != Fate::unknown) return;
  peer.fate = Fate::failed;
  count_failure(peer);
  protocols_.rx.fail_receives_from(peer, peer.failure);
}

bool PeerEvents::may_probe(PeerEntry& peer, Nanos time) noexcept {
  const bool may_have_closed = peer.is_unreachable &&
                               peer.last_obstacle.code() == FI_ECONNREFUSED &&
                               peer.last_fate != Fate::failed;
  if (!peer.is_between_links() && !may_have_closed && peer.owner->has_room()) return true;
  if (peer.next_probe == 0) peer.next_probe = time + (kProbeInterval << peer.probe_doublings);
  if (time < peer.next_probe) return false;
  peer.next_probe = 0;
  peer.probe_doublings = std::min<uint8_t>(peer.probe_doublings + 1, kMostProbeDoublings);
  return true;
}

void PeerEvents::review(Association& association, Nanos time) noexcept {
  PeerEntry& peer = entry_of(association);
  association::Associations& associations = *peer.owner;
  const bool is_awaited = peer.is_awaited();
  const bool is_long_awaited = std::exchange(peer.was_awaited, is_awaited) && is_awaited;
  const auto is_unwanted = [&] {
    return peer.was_removed && !is_awaited && peers_.index_of(peer) == FI_ADDR_NOTAVAIL &&
           associations.is_clean(peer);
  };
  if (!is_awaited && !peer.was_removed) peer.probe_doublings = 0;
  if (peer.link != nullptr) {
    peer.link->check_liveness(time, is_long_awaited || peer.state != association::State::ready);
    if (const Error cause = peer.link->shortage()) {
      peer.last_obstacle = cause;
      lacked_resource(peer);
    }
    if (peer.is_ready()) peer.search().shortage.reset();
    const uint64_t progress = peer.link->activity().progress;
    if (std::exchange(peer.progress, progress) != progress || !peer.holds_us_up())
      peer.heard_at = proto::Rx::second_of(time);
    if (peer.is_ready() && !protocols_.is_closing() && is_unwanted())
      associations.drain(peer, true);
  } else if (proto::Protocols::needs_link(peer)) {
    associations.connect(peer);
  } else if ((is_long_awaited && peer.address.id != 0) ||
             (peer.is_between_links() && peers_.index_of(peer) == FI_ADDR_NOTAVAIL)) {
    // Only a link can tell a receive that the peer it names has died, or release a peer's state.
    if (may_probe(peer, time)) associations.connect(peer);
  } else {
    peers_.destroy_if_unused(peer);
  }
}

}  // namespace keel::core
