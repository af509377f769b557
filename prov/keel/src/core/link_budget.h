// Shares out a transport's room for links. Peers wait their turn, and the idlest links are
// suspended.
#pragma once

#include "core/peer_table.h"
#include "proto/protocols.h"

namespace keel::core {

class LinkBudget {
 public:
  explicit LinkBudget(proto::Protocols& protocols) : protocols_(protocols) {}

  // That of the one transport which has any.
  const LinkQuota* quota = nullptr;

  // Whether a new call would neither pass another nor need a link closed.
  bool has_room() const { return quota == nullptr || (waiting_.empty() && quota->may_call()); }
  bool is_pressed() const {
    return !waiting_.empty() || (quota != nullptr && quota->shortfall() != 0);
  }

  // For a peer with no link. It leaves the line when `next_to_call` names it, or by `forget`.
  void wait(PeerEntry& peer) noexcept;
  static bool is_waiting(const PeerEntry& peer) {
    return peer.link == nullptr && peer.in_budget.is_linked();
  }
  PeerEntry* next_to_call() noexcept;

  // For a peer whose link is ready, and can be suspended.
  void opened(PeerEntry& peer) noexcept;
  // Called now and then for any peer, since no packet pays for keeping the order. Returns whether
  // there has been traffic.
  bool look_at(PeerEntry& peer, Nanos time) noexcept;
  static void forget(PeerEntry& peer) noexcept { peer.in_budget.unlink(); }

  // Suspends enough links for those who wait, and for so many more calls of ours and of peers.
  void make_room(size_t more_calls, size_t more_callers) noexcept;

 private:
  using Peers = List<PeerEntry, &PeerEntry::in_budget>;

  size_t count_waiting() const noexcept;
  size_t count_leaving(Nanos time) const noexcept;
  void suspend(PeerEntry& peer, Nanos time) noexcept;

  proto::Protocols& protocols_;
  Peers waiting_;
  // Those that have been idle longest come first, and so do those that began to leave first.
  Peers open_;
  Peers leaving_;
  // Since when room has been short, and none on its way.
  std::optional<Nanos> stuck_since_;
};

}  // namespace keel::core
