// Shares out a transport's room for links, so that most stay where they are.
//
// A peer that finds no room goes by a later transport, and takes the place of a stale link once it
// is busy. If it has no other way, it waits its turn while a link is suspended. The idlest link is
// chosen, unless the peers are used round-robin: the idlest is then the next to be needed, so the
// newest goes.
#pragma once

#include "association/association.h"
#include "transport/link_quota.h"

namespace keel::association {

class LinkBudget {
 public:
  explicit LinkBudget(Associations& associations) : associations_(associations) {}

  // Null if no transport has a quota. At most one has.
  const LinkQuota* quota = nullptr;

  // Whether a new connection would neither overtake a waiting peer nor need a link closed.
  bool has_room() const { return quota == nullptr || (waiting_.empty() && quota->may_connect()); }
  bool is_pressed() const {
    return !waiting_.empty() || (quota != nullptr && quota->shortfall() != 0);
  }

  // Queues a peer that has no link, until `next_to_connect` returns it, or `forget` is called.
  void wait(Association& peer) noexcept;
  static bool is_waiting(const Association& peer) {
    return peer.link == nullptr && peer.connection->in_budget.is_linked();
  }
  Association* next_to_connect() noexcept;

  // For a peer whose link is ready, and can be suspended.
  void opened(Association& peer) noexcept;
  // Samples the peer's traffic at each check, so that no packet has to note the time.
  static void check(Association& peer, Nanos time) noexcept;
  static void forget(Association& peer) noexcept { peer.connection->in_budget.unlink(); }

  // For a peer that needs room, even outside the queue. `make_room` then chooses with it in mind.
  void want_room_for(const Association& peer) noexcept;
  // For a peer on a later transport: whether it is busy, and a stale or closing link can make way.
  bool swaps_for(const Association& peer) noexcept;
  // Suspends a stale link for such a busy peer, unless a link is closing already.
  void free_room_for(const Association& peer) noexcept;

  // Suspends enough links for the peers that wait, and for so many more connections each way.
  void make_room(size_t more_outgoing, size_t more_incoming) noexcept;

 private:
  using Peers = List<Connection, &Connection::in_budget>;

  static bool has_new_traffic(Association& peer, uint64_t traffic) noexcept;
  static void look_at(Association& peer, Nanos time) noexcept;
  Association* find_idlest(Nanos before) noexcept;
  Association* choose(Nanos time) noexcept;
  size_t count_waiting() const noexcept;
  size_t count_leaving(Nanos time) const noexcept;
  void suspend(Association& peer, Nanos time) noexcept;

  Associations& associations_;
  Peers waiting_;
  // In the order in which their links opened.
  Peers open_;
  // In the order in which their links began to be suspended.
  Peers leaving_;
  // Since when room has been short, with no link found to suspend.
  std::optional<Nanos> stuck_since_;
  // A link that has had no traffic since then is of less use than a peer that waits.
  Nanos stale_before_ = 0;
};

}  // namespace keel::association
