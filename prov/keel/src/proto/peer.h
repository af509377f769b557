// Another endpoint, as the protocols see it: an association, and each protocol's own state.
#pragma once

#include "association/association.h"
#include "proto/eager.h"
#include "proto/flow_control.h"
#include "proto/linger.h"
#include "proto/nudges.h"
#include "proto/one_sided.h"
#include "proto/rendezvous.h"
#include "proto/replies.h"

namespace keel::proto {

// Payload, counted as each operation begins. RMA counts at its initiator alone.
struct ByteCounts {
  uint64_t sent = 0;
  uint64_t received = 0;
};

struct Peer : association::Association {
  // Bits of `detours`, which the fast path of a send tests in one word together with kNotReady.
  enum Detours : unsigned { kBusy = 2, kOrderedRma = 4 };
  ByteCounts bytes;
  FlowControl::PeerState flow;
  Rx::PeerState rx;
  Eager::PeerState eager;
  Tx::PeerState tx;
  Replies::PeerState replies;
  Rendezvous::PeerState rendezvous;
  OneSidedRma::PeerState one_sided;
  Nudges::PeerState nudges;
  Linger::PeerState linger;

  // Address vector entries, unexpected messages and unreported requests that point here.
  uint32_t references = 0;
  // In Protocols::busy_ while `detours` has kBusy.
  ListHook in_busy;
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
  // An operation depends on the peer.
  bool is_awaited() const {
    return rx.has_directed_receives() || tx.has_unsent() || replies.awaits_any() ||
           rendezvous.is_active() || eager.is_assembling() || one_sided.is_active();
  }
  // Whether some operation, or an inject that was refused, could go on if only the peer read its
  // link. Needs `link` to be set.
  bool holds_us_up() const {
    return replies.awaits_any() || (tx.is_busy() && !flow.is_waiting()) ||
           (rendezvous.is_active()
                ? !rendezvous.awaits_only_matches() || link->activity().has_unread == true
                : nudges.is_listed() && !flow.is_waiting());
  }
  // Every request that involves the peer, other than posted receives.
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
};

}  // namespace keel::proto
