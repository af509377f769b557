// What an association needs only while it has a link or seeks one. Most peers of a large job have
// none, and so do not pay for this.
#pragma once

#include "association/rails.h"
#include "association/wire.h"
#include "base/list.h"
#include "base/shortage.h"

namespace keel::association {

struct Association;
struct Upgrade;

// The search for a link.
struct Search {
  // What the end of the link says of the peer, or else what earlier transports have learnt.
  Fate fate_of(const Link& link) const {
    return link.fate == Fate::unknown ? evidence.value_or(link.fate) : link.fate;
  }

  // A round tries the transports in turn. This is the first that has not failed in this round.
  uint8_t first_transport = 0;
  // An attempt in this round got no answer.
  bool met_silence = false;
  // What this round's failed attempts have shown of the peer.
  std::optional<Fate> evidence{};
  // A transport that may work has been skipped, for lack of room or for a
  // Transport::expected_silence.
  bool has_skipped = false;
  // False from when a round that skipped a transport fails, until a link comes up.
  bool may_skip = true;
  // Why the transports before `first_transport` have failed.
  Error passed_over{};
  // Counts the rounds that have failed in a row.
  uint8_t failures = 0;
  bool has_awaited_service = false;
  // When the next round may begin.
  Nanos next_try = 0;
  // A service that is not there yet is waited for until then.
  Nanos service_deadline = 0;
  ShortageTimer shortage{};
};

// From a break, or an attempt that meets silence, until the peer has had all that was sent to it.
struct Outage {
  Nanos began = 0;
  // The silence up to `counted_at`, by Associations::run_time_, which stops while we do not poll.
  Nanos silence = 0;
  Nanos counted_at = 0;
  // A link that was up has ended with no goodbye, so a peer that has gone did not close.
  bool follows_break = false;
  // The link proved unreachable before our hello was sent. That only shows that the first choice of
  // a path was wrong, and the fallback has a message of its own.
  bool is_wrong_first_path = false;
  bool was_told = false;
  // The error that began the outage, for the message to the user.
  Error cause{};
};

// What lasts only as long as one link.
struct OnLink {
  // LinkCounts::sent after the last counted packet.
  uint64_t last_packet = 0;
  // LinkCounts::sent after our `drain`, or after a count that was sent once both sides had drained.
  uint64_t drain_end = 0;
  // Our packets up to this count have been delivered, or have been sent again on this link.
  uint64_t resent = 0;
  // The count of our deliveries that the peer was last told.
  uint64_t told = 0;
  // The peer's packets up to this count were first sent on an earlier link.
  uint64_t replayed = 0;
  // From the peer's hello.
  uint8_t peer_flags = 0;
  uint8_t peer_generation = 0;
  // The flags in our hello.
  uint8_t own_flags = 0;
  bool has_sent_hello = false;
  // The peer's hello has come, and fits this association.
  bool is_joined = false;

  // We must send our count of deliveries.
  bool owes_count = false;
  // We must ask for the peer's count.
  bool wants_count = false;
  // We have asked for the peer's count, and no answer has come.
  bool has_asked = false;

  // Rails::flush has something to send.
  bool has_rail_work = false;
  // Rails::make has been called for this link.
  bool has_weighed_rails = false;

  // The flags of our `drain` and of the peer's, once each has been sent or received.
  std::optional<uint8_t> sent_drain;
  std::optional<uint8_t> received_drain;
  // Our `drain` is to have kReleases.
  bool releases = false;

  // Each side's last packet has gone, so the end of the link is no failure.
  bool is_drained() const { return sent_drain && received_drain; }
  bool is_released() const {
    return sent_drain && received_drain && ((*sent_drain | *received_drain) & kReleases) != 0 &&
           (*sent_drain & *received_drain & kClean) != 0;
  }
  bool awaits_count() const { return wants_count || has_asked; }
  // For an association that is ready: whether Associations::advance has anything to do.
  bool has_work() const { return owes_count || wants_count || received_drain || has_rail_work; }
};

struct Connection {
  explicit Connection(Association& own) : association(own) {}

  Association& association;
  OnLink on_link;
  Search search;
  std::optional<Outage> outage;
  // Null until the link has had a large transfer, or if it can have no rails.
  std::unique_ptr<Rails> rails;

  // The attempt at a faster link, if one is under way.
  Upgrade* upgrade = nullptr;
  Nanos next_upgrade = 0;
  uint8_t upgrades_tried = 0;
  // The transport that the last attempt was for.
  uint8_t upgraded_to = 0;

  // For Associations::check_counts: the checks since a packet was last sent or delivered.
  uint8_t quiet_checks = 0;
  // In Associations::watched_ or Associations::in_outage_.
  ListHook in_watched;
  // In one of LinkBudget's lists.
  ListHook in_budget;
  // The count of traffic that LinkBudget last saw.
  uint64_t traffic = 0;
  // When LinkBudget began to suspend the link.
  Nanos leaving_since = 0;
  // For a link that is not in the budget: the checks in a row that have found traffic.
  uint8_t busy_checks = 0;
};

}  // namespace keel::association
