// Moves an association to a faster transport than the one that carries it.
//
// The new link, the successor, is made beside the old one, which goes on meanwhile. Once the
// successor is up, the old link is cut, and replay does the rest. The side with the lower id is the
// leader, and connects to the follower. If the transport cannot find peers by itself, the two swap
// their queue pairs' addresses on the old link.
#pragma once

#include <list>

#include "association/link_budget.h"
#include "transport/transport.h"

namespace keel::association {

void add_reason(std::string& reasons, std::string_view reason);

struct Upgrade {
  enum class Phase : uint8_t { awaiting_info, must_send_info, awaiting_link, must_decline };

  Association& association;
  uint8_t slot;
  Phase phase;
  bool leads = false;
  // The old link was made only for the introduction, so it carries no messages unless this upgrade
  // fails.
  bool holds_back = false;
  Link* successor = nullptr;
  std::vector<std::byte> peer_info{};
  Error cause{};
};

class Upgrades {
 public:
  // Counts the upgrades that lack room. A follower's peer has already allocated its queue pair.
  struct Waiting {
    size_t leaders = 0;
    size_t followers = 0;
  };
  struct Successor {
    Link* link = nullptr;
    uint8_t slot = 0;
  };

  Upgrades(Associations& associations, LinkBudget& budget)
      : associations_(associations), budget_(budget) {}

  bool can_introduce(const Association& association) const noexcept {
    return introducer(association).has_value();
  }
  // The peer's hello has come.
  void joined(Association& association) noexcept;
  bool lets_open(const Association& association) const noexcept {
    return association.connection->upgrade == nullptr ||
           !association.connection->upgrade->holds_back;
  }
  // Called at each check. It begins an upgrade now and then, while there is traffic.
  void consider(Association& association, Nanos time) noexcept;

  // For an incoming connection on a faster transport. `admit` throws std::bad_alloc.
  Admission admit(Association& association, uint8_t slot);
  void adopt(Link& link) noexcept;

  // Throws std::bad_alloc, having taken nothing.
  void on_packet(Association& association, const Packet& packet);
  // Takes the steps that room allows.
  Waiting advance() noexcept;
  bool needs_ticks() const noexcept;
  // The successor has gone down.
  void failed(Association& association, const Error& cause) noexcept;
  // Ends the upgrade, as when the old link has gone down. With `may_succeed`, it returns the
  // successor if the peer may be using it. Otherwise the successor is discarded.
  Successor end(Association& association, bool may_succeed) noexcept;

 private:
  using Phase = Upgrade::Phase;

  std::optional<uint8_t> introducer(const Association& association) const noexcept;
  bool leads(const Association& association) const noexcept;
  Upgrade& begin(Association& association, uint8_t slot, Phase phase);
  void own(Upgrade& upgrade, Link& successor) noexcept;
  bool advance(Upgrade& upgrade) noexcept;
  bool send_info(Upgrade& upgrade);
  static void fail(Upgrade& upgrade, const Error& cause) noexcept;
  void give_up(Upgrade& upgrade) noexcept;
  void stay(Association& association, uint8_t slot, const Error& cause) noexcept;

  Associations& associations_;
  LinkBudget& budget_;
  std::list<Upgrade> all_;
  // Between `admit` and `adopt`.
  std::list<Upgrade> admitted_;
};

}  // namespace keel::association
