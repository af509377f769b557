#include "proto/protocols.h"

namespace keel::proto {

void Suspension::begin(Peer& peer) noexcept {
  KEEL_ASSERT(peer.is_ready() && peer.link->caps.can_suspend);
  log::debug([&] { return protocols_.names.describe(peer) + ": suspending the link"; });
  peer.suspension.has_begun_ = peer.link->is_retiring = true;
  peer.pause();
  protocols_.mark_busy(peer);
  protocols_.await(peer);
}

// The next flush begins our part, after it has sent what it can: every link must carry something.
void Suspension::on_packet(Peer& peer, const Packet& packet) noexcept {
  Address::Secret ticket;
  if (!peer.link->caps.can_suspend || !PayloadReader(packet).take(ticket) ||
      std::exchange(peer.suspension.has_heard_, true))
    return peer.reject("a suspension that is malformed or out of turn");
  if (!peer.address.has_secret()) peer.address.secret = ticket;
  protocols_.mark_busy(peer);
  protocols_.await(peer);
}

bool Suspension::step(Peer& peer, unsigned& work) noexcept {
  PeerState& state = peer.suspension;
  if (!state.has_begun_ || peer.link->state != Link::State::ready) return false;
  Link& link = *peer.link;
  if (!state.has_said_) {
    std::byte* payload = link.settle() ? link.reserve(sizeof(Address::Secret)) : nullptr;
    if (payload == nullptr) return true;
    std::memcpy(payload, protocols_.links->ticket_for(peer).data(), sizeof(Address::Secret));
    link.commit(make_header(Kind::suspend), sizeof(Address::Secret), Urgency::confirm);
    state.has_said_ = true;
    state.ticket_ = link.sent();
    work += 1 + protocols_.tx.confirm(peer);
  }
  if (!state.has_heard_) return false;
  // What the transport itself has sent since may never arrive: the peer may have closed its end.
  if (link.arrived() < state.ticket_) return true;
  link.abort({FI_ESHUTDOWN, "the link was suspended"});
  ++work;
  return false;
}

void Suspension::finish(Peer& peer) noexcept {
  KEEL_ASSERT(peer.is_paused() && !peer.tx.has_unconfirmed() && !peer.one_sided.is_active());
  ++protocols_.stats.links_suspended;
  ++peer.suspension.count_;
  Rendezvous::drop_keys(peer);
  peer.link = nullptr;
  reset(peer);
  // Both sides have had every packet of that exchange too, and so can both forget it.
  Disconnect::reset(peer);
  if (Protocols::is_busy(peer)) protocols_.mark_busy(peer);
}

void Suspension::reset(Peer& peer) noexcept {
  PeerState& state = peer.suspension;
  state.has_begun_ = state.has_said_ = state.has_heard_ = false;
}

}  // namespace keel::proto
