// Another endpoint, as the protocols see it: a link, and each protocol's own state.
#pragma once

#include "proto/disconnect.h"
#include "proto/eager.h"
#include "proto/flow_control.h"
#include "proto/linger.h"
#include "proto/nudges.h"
#include "proto/one_sided.h"
#include "proto/rendezvous.h"
#include "proto/replies.h"
#include "proto/suspension.h"

namespace keel::proto {

struct Peer {
  // Reasons why a send cannot take the fast path, which tests them all at once.
  enum Detours : unsigned {
    kNotReady = 1,
    kBusy = 2,
    kDisconnecting = 4,
    kOrderedRma = 8,
    kPaused = 16
  };

  unsigned detours = kNotReady;
  Link* link = nullptr;
  FlowControl::PeerState flow;
  Rx::PeerState rx;
  Eager::PeerState eager;
  Tx::PeerState tx;
  Replies::PeerState replies;
  Rendezvous::PeerState rendezvous;
  OneSidedRma::PeerState one_sided;
  Disconnect::PeerState disconnect;
  Suspension::PeerState suspension;
  Nudges::PeerState nudges;
  Linger::PeerState linger;

  // In the list of Protocols while it has the detour kBusy.
  ListHook in_busy;
  // Address vector entries, unexpected messages and unreported requests that point here.
  size_t holds = 0;
  Address address;
  // Once set, the peer has been given up for good.
  Error failure;
  Fate fate = Fate::failed;

  // Between two links, and while one makes way for the next: nothing may be sent, packets may
  // still come, and each protocol keeps its state.
  bool is_paused() const { return (detours & kPaused) != 0; }
  void pause() { detours |= kPaused | kNotReady; }
  bool is_ready() const {
    return link != nullptr && link->state == Link::State::ready && !is_paused();
  }
  // A peer that has closed will send nothing more, but a receive that names it is no mistake.
  bool fails_receives() const { return failure && fate == Fate::failed; }
  bool drops_injects() const {
    return failure && fate == Fate::closed && !address.has(Address::kNamed);
  }
  // No exchange is under way.
  bool is_quiet() const {
    return !tx.has_unconfirmed() && !replies.awaits_any() && !replies.is_busy() &&
           !rendezvous.is_active() && !eager.is_assembling() && !rx.has_unmatched_rts() &&
           !one_sided.is_active();
  }
  // An operation depends on it.
  bool is_awaited() const {
    return rx.is_named() || tx.has_unsent() || replies.awaits_any() || rendezvous.is_active() ||
           eager.is_assembling() || one_sided.is_active();
  }
  // It has only to read its link for some operation to go on. That may be an inject that is
  // refused. Call it only while `link` is set.
  bool holds_us_up() const {
    return replies.awaits_any() || (tx.is_busy() && !flow.is_waiting()) ||
           (rendezvous.is_active() ? !rendezvous.awaits_only_matches() || link->has_unread()
                                   : nudges.is_listed() && !flow.is_waiting());
  }
  // Every request that involves it, other than posted receives.
  void each_request(auto visit) {
    rendezvous.each_request(visit);
    replies.each_request(visit);
    one_sided.each_request(visit);
    tx.each_request(visit);
    eager.each_request(visit);
  }
  void note_end_of_rma() {
    if (!rendezvous.has_own_rma() && !one_sided.is_active()) detours &= ~kOrderedRma;
  }

  // Sends one packet, with that part of `data` as its payload, unless the link has no room.
  bool try_send(const PacketHeader& header, const IoList& data = {}, Range part = {},
                Urgency urgency = Urgency::normal) const noexcept {
    std::byte* payload = is_paused() ? nullptr : link->reserve(part.size());
    if (payload == nullptr) return false;
    if (!part.empty()) link->fill(payload, data, part.start, part.size());
    link->commit(header, part.size(), urgency);
    return true;
  }

  // Ends the link to a peer that broke the protocol.
  [[gnu::cold, gnu::noinline]] void reject(const char* what) const noexcept {
    link->abort(Error::formatted(FI_EIO, "the peer sent %s", what));
  }
};

}  // namespace keel::proto
