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
  // A round tries the transports in turn. This is the first that has not failed in this one, why
  // those before it have, and what they have learnt of the peer.
  uint8_t first_transport = 0;
  bool met_silence = false;
  std::optional<Fate> evidence{};
  // A transport that may work has been left out, for lack of room or for a doubt. If that round
  // fails, the next leave none out.
  bool has_skipped = false;
  bool may_skip = true;
  Error passed_over{};
  // The rounds that have failed in a row, and when the next may begin.
  uint8_t failures = 0;
  bool has_awaited_service = false;
  Nanos next_try = 0;
  // A service that is not there yet is waited for until then.
  Nanos service_deadline = 0;
  ShortageTimer shortage{};
};

// From a break, or an attempt that meets silence, until the peer has had all that was sent to it.
struct Outage {
  Nanos began = 0;
  // The silence up to `counted_at`, by a clock that stands while this process does.
  Nanos silence = 0;
  Nanos counted_at = 0;
  // A link that was up has ended with no goodbye, so a peer that has gone did not close.
  bool follows_break = false;
  // It only says that the first choice of a path was wrong, which has a line of its own.
  bool is_failed_test = false;
  bool was_told = false;
  // What the user is told that it began with.
  Error cause{};
};

// What lasts only as long as one link.
struct OnLink {
  // Places in the link's stream: the end of the last counted packet, and of the last of a drain.
  uint64_t last_packet = 0;
  uint64_t last_word = 0;
  // The packets up to this count have been delivered, or have been sent on this link.
  uint64_t resent = 0;
  // The count of our deliveries that the peer was last told.
  uint64_t told = 0;
  // The peer's packets up to this count were first sent on an earlier link.
  uint64_t replayed = 0;
  // The flags and the generation in the peer's hello, and the flags in ours.
  uint8_t peer_flags = 0;
  uint8_t peer_generation = 0;
  uint8_t own_flags = 0;
  bool has_sent_hello = false;
  // The peer's hello has come, and fits this association.
  bool is_joined = false;

  // The peer waits for our count; we need its own; and we have asked for that.
  bool owes_count = false;
  bool wants_count = false;
  bool has_asked = false;

  // Rails::flush has something to send; and Rails::make has been asked.
  bool has_rail_work = false;
  bool has_weighed_rails = false;

  // The flags of each side's drain, once it has been sent; and the reason for ours.
  std::optional<uint8_t> said_drain;
  std::optional<uint8_t> heard_drain;
  bool releases = false;

  // Each side's last packet has gone, so the end of the link is no failure.
  bool is_drained() const { return said_drain && heard_drain; }
  bool is_released() const {
    return said_drain && heard_drain && ((*said_drain | *heard_drain) & kReleases) != 0 &&
           (*said_drain & *heard_drain & kClean) != 0;
  }
  bool awaits_count() const { return wants_count || has_asked; }
  // For one that is ready: whether Associations::advance has anything to do.
  bool has_work() const { return owes_count || wants_count || heard_drain || has_rail_work; }
};

struct Connection {
  explicit Connection(Association& own) : association(own) {}

  Association& association;
  OnLink on_link;
  Search search;
  std::optional<Outage> outage;
  // Null until the link has had a large transfer, or if it can have no rails.
  std::unique_ptr<Rails> rails;

  // The attempt at a faster link, if one is under way; when the next is due; and the transport that
  // the last was for.
  Upgrade* upgrade = nullptr;
  Nanos next_upgrade = 0;
  uint8_t upgrades_tried = 0;
  uint8_t upgraded_to = 0;

  // For the watch on packets that are not acknowledged: the checks since one was sent or delivered.
  uint8_t quiet_checks = 0;
  // In the list of those, or in that of the connections that wait for a link in an outage.
  ListHook in_watched;
  // For LinkBudget: its place in a list there, its link's traffic at the last look, and when that
  // began to leave.
  ListHook in_budget;
  uint64_t traffic = 0;
  Nanos leaving_since = 0;
  // For a link that is not in the budget: the checks in a row that have found traffic.
  uint8_t busy_checks = 0;
};

}  // namespace keel::association
