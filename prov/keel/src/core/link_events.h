// Takes what the transports report to the associations and the protocols.
#pragma once

#include "core/peer_events.h"
#include "proto/fast_path.h"

namespace keel::core {

// Whoever answers keel-info for a worker. It is called under the worker's lock.
class Inspector {
 public:
  // Called soon after a descriptor that the inspector has added to the worker's urgent events
  // becomes ready.
  virtual void handle_events() noexcept = 0;
  // As in LinkOwner.
  virtual Refusal take_question(std::span<const std::byte> question, UniqueFd& socket) = 0;

 protected:
  ~Inspector() = default;
};

class LinkEvents final : public LinkOwner {
 public:
  LinkEvents(PeerTable& peers, proto::Protocols& protocols, association::Associations& associations,
             Error& shortage)
      : peers_(peers), protocols_(protocols), associations_(associations), shortage_(shortage) {}

  Admission admit(Transport& transport, const Address& initiator, Intent intent) override {
    return associations_.admit(transport, initiator, intent);
  }
  bool must_verify_address(const Address& initiator) noexcept override {
    return protocols_.is_server && initiator.has(Address::kNamed) && !peers_.has_met(initiator);
  }
  bool adopt(Transport& transport, Link& link) noexcept override {
    return associations_.adopt(transport, link);
  }
  void identified(Link& link) noexcept override {
    if (link.owner != nullptr) peers_.identify(peer_of(link), link.remote);
  }
  void link_ready(Link& link) noexcept override {
    if (link.owner != nullptr) associations_.link_ready(link);
  }
  void note_shortage(const Error& cause) noexcept override { shortage_ = cause; }
  Refusal take_question(std::span<const std::byte> question, UniqueFd& socket) override {
    return inspector != nullptr ? inspector->take_question(question, socket) : Refusal::busy;
  }
  void quota_changed() noexcept override { associations_.share_out_room(); }
  void link_down(Link& link) noexcept override { associations_.link_down(link); }

  size_t deliver(Link& link, std::span<const Packet> packets) noexcept override;
  // For a link that cannot break. Returns false if there is no memory for the packet.
  bool deliver(Link& link, const Packet& packet) noexcept {
    try {
      protocols_.dispatch(peer_of(link), packet);
      return true;
    } catch (const std::bad_alloc&) {
      note_shortage(Error(FI_ENOMEM));
      return false;
    }
  }
  void holds_back(Link& link) noexcept override { protocols_.await(peer_of(link)); }
  void direct_finished(Link& link, void* request) noexcept override {
    association::Rails* rails = peer_of(link).rails();
    if (rails == nullptr || !rails->piece_finished(link, request))
      protocols_.rendezvous.direct_finished(request_of(request));
  }
  void one_sided_finished(void* request, OneSidedEnd end) noexcept override {
    protocols_.one_sided.finished(request_of(request), end);
  }
  void one_sided_in_doubt(void* request, RmaDoubt doubt) noexcept override {
    request_of(request).extras().doubt = doubt;
  }

  size_t expected_peers() const noexcept override {
    return std::max(peers_.address_count(), peers_.size());
  }
  bool is_closing() const noexcept override { return protocols_.is_closing(); }
  bool counts_remote_access() noexcept override {
    return protocols_.completions.counter_for(FI_REMOTE_READ) != nullptr ||
           protocols_.completions.counter_for(FI_REMOTE_WRITE) != nullptr;
  }

  static PeerEntry& peer_of(const Link& link) {
    return entry_of(*static_cast<association::Association*>(link.owner));
  }

  Inspector* inspector = nullptr;

 private:
  static proto::Request& request_of(void* request) {
    return *static_cast<proto::Request*>(request);
  }

  [[gnu::noinline]] bool deliver_any(Link& link, const Packet& packet) noexcept;

  PeerTable& peers_;
  proto::Protocols& protocols_;
  association::Associations& associations_;
  Error& shortage_;
};

}  // namespace keel::core
