// Shares out a transport's room for links, so that most stay where they are.
//
// A peer that finds no room goes by a later transport, and takes the place of a stale link once it
// is busy. If it has no other way, it waits its turn while a link is suspended. That is the idlest,
// unless the peers come round in turn: the idlest is then the next to be needed, so the newest
// goes.
#pragma once

#include "association/association.h"
#include "transport/link_quota.h"

namespace keel::association {

class LinkBudget {
 public:
  explicit LinkBudget(Associations& associations) : associations_(associations) {}

  // That of the one transport which has any.
  const LinkQuota* quota = nullptr;

  // Whether a new connection would neither pass another nor need a link closed.
  bool has_room() const { return quota == nullptr || (waiting_.empty() && quota->may_connect()); }
  bool is_pressed() const {
    return !waiting_.empty() || (quota != nullptr && quota->shortfall() != 0);
  }

  // For a peer with no link. It leaves the line when `next_to_connect` names it, or by `forget`.
  void wait(Association& peer) noexcept;
  static bool is_waiting(const Association& peer) {
    return peer.link == nullptr && peer.connection->in_budget.is_linked();
  }
  Association* next_to_connect() noexcept;

  // For a peer whose link is ready, and can be suspended.
  void opened(Association& peer) noexcept;
  // At each check, since no packet pays for noting the time.
  static void check(Association& peer, Nanos time) noexcept;
  static void forget(Association& peer) noexcept { peer.connection->in_budget.unlink(); }

  // For one that waits elsewhere. `make_room` then chooses with it in mind.
  void want_room_for(const Association& peer) noexcept;
  // For one on a later transport: whether a stale link makes way for it. The second closes that.
  bool swaps_for(const Association& peer) noexcept;
  void free_room_for(const Association& peer) noexcept;

  // Suspends enough links for those who wait, and for so many more connections each way.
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
  // In the order in which they opened, and in which they began to leave.
  Peers open_;
  Peers leaving_;
  // Since when room has been short, and none on its way.
  std::optional<Nanos> stuck_since_;
  // A link that has had no traffic since then is of less use than a peer that waits.
  Nanos stale_before_ = 0;
};

}  // namespace keel::association
