// Which transport leads to each peer, whether it still does, and what happens when it ends.
#pragma once

#include "core/handover.h"
#include "core/link_budget.h"

namespace keel::core {

// A driver, and its transport for this endpoint if it has one.
struct TransportSlot {
  const Driver* driver;
  std::unique_ptr<Transport> transport;

  // Why it cannot lead to this peer, or nothing.
  std::string obstacle(const Address& peer) const {
    return transport ? std::string(transport->obstacle(peer)) : driver->absence();
  }
};

class Connections final : public proto::LinkSource, Handovers::Owner {
 public:
  // Each peer is checked this often.
  static constexpr Nanos kCheckInterval = 200 * kMillisecond;

  // A transport is added to `polled`, which must have room, when it gets a link.
  Connections(PeerTable& peers, proto::Protocols& protocols,
              const std::vector<TransportSlot>& transports, std::vector<Transport*>& polled,
              const Address& self)
      : peers_(peers),
        protocols_(protocols),
        transports_(transports),
        polled_(polled),
        self_(self) {
    protocols.links = this;
  }

  // Must come once the transports are open.
  void survey_transports() noexcept;

  // Its links get PeerEntry::is_inlined.
  const Transport* inlined_transport = nullptr;

  // Gives the peer a link or a failure, unless it has to be tried again later.
  void connect(PeerEntry& peer) noexcept;
  // A peer that was given up gets a fresh start if it stands for a service, or if its address has
  // been removed since. Returns whether it did.
  bool revive_if_due(PeerEntry& peer) noexcept;
  // These four are as in LinkOwner.
  Link* link_to(const Address& remote);
  bool adopt(Transport& transport, Link& link) noexcept;
  void link_ready(Link& link) noexcept;
  void link_down(Link& link) noexcept;
  void link_needed(proto::Peer& peer) noexcept override { connect(entry_of(peer)); }
  void on_handover(proto::Peer& peer, const Packet& packet) override;
  Address::Secret ticket_for(const proto::Peer& peer) const noexcept override {
    return self_.ticket_for(peer.link->remote.id);
  }

  // Set when the endpoint begins to close.
  std::optional<Nanos> closing_since;
  // The application has tried to send to a peer that was given up.
  void sent_in_vain(PeerEntry& peer) noexcept;
  // The error for an operation that cannot be queued, if a shortage has lasted.
  Error take_lasting_shortage(PeerEntry& peer) noexcept;

  // Gives what room there is to those who wait for it, and makes more.
  void share_out_room() noexcept;
  bool is_short_of_room() const noexcept { return budget_.is_pressed(); }
  // Whether that has work to do as time passes.
  bool needs_ticks() const noexcept { return budget_.is_pressed() || handovers_.is_active(); }

  // Checks a few of the peers that are due, so that the checks of many are spread over time.
  void check_some(Nanos time) noexcept;
  // How long a sleeper may leave that undone.
  Nanos time_between_checks() const noexcept;

 private:
  size_t checks_per_turn() const noexcept;
  void call(PeerEntry& peer, bool has_waited) noexcept;
  void open_link(PeerEntry& peer, bool has_waited);
  void begin_handover(PeerEntry& peer) noexcept;
  void finish_handover(PeerEntry& peer, Link& successor) noexcept;
  void handover_failed(PeerEntry& peer, const Error& cause) noexcept override;
  void use_link(PeerEntry& peer) noexcept;
  void drop_attempt(PeerEntry& peer) noexcept;
  void fail_for_now(PeerEntry& peer, const Error& cause) noexcept;
  bool may_watch(PeerEntry& peer, Nanos time) noexcept;
  void start_polling(Transport& transport) noexcept;
  void attach(PeerEntry& peer, size_t slot, Link& link) noexcept;
  bool pass_over(PeerEntry& peer, const Error& cause) noexcept;
  void connect_failed(PeerEntry& peer, const Error& cause, Fate fate) noexcept;
  void note_shortage(PeerEntry& peer, const Error& cause) noexcept;
  void give_up(PeerEntry& peer, const Error& cause, Fate fate) noexcept;
  void report_what_is_lost(PeerEntry& peer, const Error& cause) const noexcept;
  void check(PeerEntry& peer, Nanos time) noexcept;

  PeerTable& peers_;
  proto::Protocols& protocols_;
  const std::vector<TransportSlot>& transports_;
  std::vector<Transport*>& polled_;
  const Address& self_;
  LinkBudget budget_{protocols_};
  Handovers handovers_{*this, self_};
  // The place in the list of the transport that takes introductions.
  size_t introduced_slot_ = 0;
  bool is_sharing_out_ = false;
};

}  // namespace keel::core
