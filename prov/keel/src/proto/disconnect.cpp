#include "proto/peer.h"

namespace keel::proto {

void Disconnect::changed(Peer& peer, const char* event) noexcept {
  log::debug([&] { return "link to " + peer.address.text() + ": " + event; });
  peer.detours &= ~Peer::kDisconnecting;
  if (peer.disconnect.holds_back()) peer.detours |= Peer::kDisconnecting;
  peer.link->is_retiring = peer.disconnect.is_agreed() || peer.suspension.is_under_way();
}

void Disconnect::check(Peer& peer, bool is_unwanted) noexcept {
  using Own = PeerState::Own;
  PeerState& state = peer.disconnect;
  if (!peer.is_ready() || !peer.is_quiet()) return;
  // Unsent operations do not delay this: if both sides have agreed, they need a new link.
  if (state.own_ == Own::granted) return peer.link->abort({FI_ESHUTDOWN, "the link was released"});
  if (peer.is_awaited() || state.has_agreed_) return;

  if (state.peer_number_) {
    state.has_agreed_ = peer.try_send(make_header(Kind::disconnect_ack, *state.peer_number_));
    if (state.has_agreed_) changed(peer, "agreed to disconnect");
  } else if (is_unwanted && state.own_ == Own::none &&
             peer.try_send(make_header(Kind::disconnect, state.own_number_ + 1))) {
    ++state.own_number_;
    state.own_ = Own::asked;
    changed(peer, "asked to disconnect");
  }
}

bool Disconnect::try_resume(Peer& peer) noexcept {
  PeerState& state = peer.disconnect;
  if (state.has_agreed_ || !peer.try_send(make_header(Kind::resume))) return false;
  state.own_ = PeerState::Own::none;
  changed(peer, "resumed");
  return true;
}

void Disconnect::on_packet(Peer& peer, const Packet& packet) noexcept {
  PeerState& state = peer.disconnect;
  if (kind_of(packet.header) == Kind::disconnect) {
    state.peer_number_ = packet.header.tag;
    changed(peer, "the peer asks to disconnect");
  } else if (kind_of(packet.header) == Kind::resume) {
    state.peer_number_.reset();
    state.has_agreed_ = false;
    changed(peer, "the peer has resumed");
  } else if (state.own_ == PeerState::Own::asked && packet.header.tag == state.own_number_) {
    state.own_ = PeerState::Own::granted;
    changed(peer, "the peer agrees to disconnect");
  }
}

void Disconnect::reset(Peer& peer) noexcept {
  peer.disconnect = {};
  peer.detours &= ~Peer::kDisconnecting;
}

}  // namespace keel::proto
