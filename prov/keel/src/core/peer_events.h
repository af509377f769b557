// What the life of an association means to the operations that depend on its peer.
#pragma once

#include "association/associations.h"
#include "core/peer_table.h"
#include "proto/protocols.h"

namespace keel::core {

class PeerEvents final : public association::User {
  using Association = association::Association;

 public:
  // A transport is added to `polled`, which must have room, when it gets a link.
  PeerEvents(PeerTable& peers, proto::Protocols& protocols, std::vector<Transport*>& polled)
      : peers_(peers), protocols_(protocols), polled_(polled) {}

  // Peers whose link is of this transport get PeerEntry::is_inlined.
  const Transport* inlined_transport = nullptr;
  bool has_used_network = false;
  // What has held up arrivals, completions or connections since the worker's last tick.
  Error shortage;

  // A peer that was given up gets a fresh start if it stands for a service, or if its address has
  // been removed since. Returns whether it did.
  bool revive_if_due(PeerEntry& peer) noexcept;
  // The application has tried to send to a peer that was given up.
  void sent_in_vain(PeerEntry& peer) noexcept;
  // The error for an operation that cannot be queued, if a shortage has lasted.
  Error take_lasting_shortage(PeerEntry& peer) noexcept;

  Association* association_for(const Address& initiator) override;
  std::string describe(Association& association) const override;
  bool is_clean(Association& association) const noexcept override;
  void advance_soon(Association& association) noexcept override {
    protocols_.mark_busy(entry_of(association));
  }
  void await(Association& association) noexcept override;
  void note_backlog(bool is_urgent, bool can_wait) noexcept override {
    protocols_.nudges.note_backlog(is_urgent, can_wait);
  }
  void start_polling(Transport& transport) noexcept override;
  void connecting(Association& association) noexcept override;
  void begin_afresh(Association& association) noexcept override;
  void resuming(Association& association, RmaPosition served) noexcept override {
    protocols_.resuming(entry_of(association), served);
  }
  void opened(Association& association) noexcept override;
  void acknowledged(Association& association) noexcept override {
    protocols_.rendezvous.acknowledged(entry_of(association));
  }
  void read_ended(void* request, bool is_whole) noexcept override {
    protocols_.rendezvous.direct_finished(*static_cast<proto::Request*>(request), is_whole);
  }
  void link_ending(Association& association, bool has_broken) noexcept override;
  void lacked_memory() noexcept override { shortage = Error(FI_ENOMEM); }
  void lacked_resource(Association& association) noexcept override;
  void out_of_reach(Association& association, const Error& cause) noexcept override;
  void losing(Association& association, const Error& cause, Fate fate) noexcept override;
  void review(Association& association, Nanos time) noexcept override;

 private:
  void count_failure(PeerEntry& peer) noexcept;
  void report_what_is_lost(PeerEntry& peer, const Error& cause) const noexcept;
  static bool may_probe(PeerEntry& peer, Nanos time) noexcept;

  PeerTable& peers_;
  proto::Protocols& protocols_;
  std::vector<Transport*>& polled_;
};

}  // namespace keel::core
