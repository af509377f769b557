// Shares out a transport's room for links. Peers wait their turn, and the idlest links are
// suspended.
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
  // Called now and then for any peer, since no packet pays for keeping the order. Returns whether
  // there has been traffic.
  bool look_at(Association& peer, Nanos time) noexcept;
  static void forget(Association& peer) noexcept { peer.connection->in_budget.unlink(); }

  // Suspends enough links for those who wait, and for so many more connections each way.
  void make_room(size_t more_outgoing, size_t more_incoming) noexcept;

 private:
  using Peers = List<Connection, &Connection::in_budget>;

  size_t count_waiting() const noexcept;
  size_t count_leaving(Nanos time) const noexcept;
  void suspend(Association& peer, Nanos time) noexcept;

  Associations& associations_;
  Peers waiting_;
  // Those that have been idle longest come first, and so do those that began to leave first.
  Peers open_;
  Peers leaving_;
  // Since when room has been short, and none on its way.
  std::optional<Nanos> stuck_since_;
};

}  // namespace keel::association
