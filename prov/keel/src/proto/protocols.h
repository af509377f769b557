// An endpoint's protocols, joined together. They know peers, and keep no link.
//
// Each step gets all the memory that it needs before it changes anything. So a call that throws
// std::bad_alloc can be made again, and a packet whose handler throws can be delivered again.
#pragma once

#include "memory/huge_pages.h"
#include "proto/cancellations.h"
#include "proto/completions.h"
#include "proto/peer.h"
#include "proto/rma.h"

namespace keel::proto {

struct ProtocolOptions {
  size_t queue_limit;
  bool orders_rma;
  Windows windows{};
  // Whether the order that was asked for includes RMA after a message.
  bool orders_rma_after_messages = false;
  bool nudges_peers = false;
  memory::MappingCheck::Method mapping_check = memory::MappingCheck::Method::none;
  // What peers may do to the domain's regions through this endpoint.
  uint64_t served_access = FI_REMOTE_READ | FI_REMOTE_WRITE;
  // The context of the error entries for injects that a lost peer may lack. Without it, there are
  // none.
  std::optional<void*> lost_inject_context{};
};

class Protocols {
 public:
  Protocols(const ProtocolOptions& options, memory::RegionTable& regions, const AuthKey& auth_key,
            const PeerNames& peer_names, Clock own_clock);

  // The inline functions and the templates are defined in fast_path.h.

  // The fast path of a small message. Returns false, having done nothing, if the message needs
  // more. `out` is the peer, or its link if the link cannot break.
  template <class Sender>
  bool send_at_once(Peer& peer, Sender& out, const SendCall& call) noexcept;
  // The check with which `send_at_once` begins, for a caller that has a shorter way to put the
  // packet on the link.
  inline bool may_send_at_once(Peer& peer, const SendCall& call) const noexcept;
  // The counting and the completion with which `send_at_once` ends, for such a caller.
  inline void sent_at_once(Peer& peer, Link& link, const SendCall& call) noexcept;
  // Takes a run of packets that need no payload credit, while each is a whole message for a plain
  // receive, and returns how many it took. `packets(most, take)` must offer them to `take(header,
  // payload, size)` until `take` returns false, and return how many were taken. The header may lie
  // in shared memory, since no bounds check relies on it.
  template <class ConcreteLink, class Packets>
  uint32_t receive_at_once(Peer& peer, ConcreteLink& link, Packets packets) noexcept;
  inline void dispatch(Peer& peer, const Packet& packet);

  // For a peer that has something to send later.
  void mark_busy(Peer& peer) noexcept {
    if ((peer.detours & Peer::kBusy) != 0) return;
    peer.detours |= Peer::kBusy;
    busy_.push_back(peer);
    quick_polls = {};
  }
  // For a peer that an operation now waits for.
  void await(Peer& peer) noexcept { nudges.await(peer, peer.nudges); }
  static bool is_busy(const Peer& peer) {
    return peer.replies.is_busy() || peer.rendezvous.is_busy() || peer.tx.is_busy() ||
           peer.flow.is_busy();
  }
  bool has_busy_peers() const { return !busy_.empty(); }
  // Sends what has been waiting, and adds how much moved to `work`. Returns false if something
  // now waits for memory.
  bool flush(unsigned& work, bool was_asleep) noexcept;

  // Whether a peer that has no link needs one.
  static bool needs_link(const Peer& peer) {
    return is_busy(peer) || peer.outage() != nullptr || peer.has_unarrived();
  }

  // `begin_afresh`, `resuming`, `opened` and `link_ending` are as in association::User.
  void begin_afresh(Peer& peer) noexcept;
  void resuming(Peer& peer, RmaPosition served) noexcept;
  void opened(Peer& peer) noexcept;
  void link_ending(Peer& peer, bool has_broken) noexcept;
  // Fails everything that depends on the peer. Its link, if it has one, must be halted.
  void give_up(Peer& peer, const Error& cause, Fate fate) noexcept;
  // Makes a peer that was given up usable again, for whichever endpoint has its address now.
  void revive(Peer& peer) noexcept;

  // After `begin_close` for the endpoint and for each peer, the protocols report nothing and leave
  // the application's buffers alone. They only send what peers are owed, and ignore what comes.
  void begin_close() noexcept;
  // With `lingers`, unfinished sends keep their buffers until Linger::step says that they are over.
  void begin_close(Peer& peer, bool lingers) noexcept;
  bool is_closing() const { return is_closing_; }
  // Whether a packet that the peer is owed has yet to be sent. That includes an inject that the
  // peer's device has dropped.
  static bool owes(const Peer& peer) {
    return peer.replies.is_busy() || peer.rendezvous.has_pending() || peer.tx.has_redone() ||
           peer.one_sided.owes_inject() || (peer.is_open() && peer.on_link().owes_count) ||
           peer.has_unarrived();
  }

  // How many more polls the worker may make without asking `has_busy_peers`.
  struct alignas(8) {
    // Polls that need only check the shared-memory rings.
    int at_rings = 0;
    // Polls that must also check a device.
    int at_device = 0;
  } quick_polls;
  // Who drives the protocols now. While a thread of ours does, the application may be doing
  // anything else.
  enum class Poller : uint8_t { application, automatic_progress, async_progress };
  Poller poller = Poller::application;
  bool is_in_background() const { return poller != Poller::application; }
  // Anyone may be a server's peer, so a server bounds how long it waits for a peer and how much it
  // keeps for one.
  bool is_server = false;
  memory::HugePages* huge_pages = nullptr;
  Stats stats;
  const Windows windows;
  const Clock clock;
  const PeerNames& names;
  Completions completions;
  FlowControl flow;
  Rx rx;
  Tx tx;
  Eager eager;
  Replies replies;
  Rendezvous rendezvous;
  Rma rma;
  OneSidedRma one_sided;
  Nudges nudges;
  Cancellations cancellations{*this};
  Linger linger{*this};

 private:
  static inline bool fits_one_packet(const Peer& peer, size_t size) noexcept;
  inline void count_sent(Peer& peer, Link& link, size_t size) noexcept;
  inline void on_message(Peer& peer, const Packet& packet, CreditCost cost);
  void dispatch_other(Peer& peer, const Packet& packet);
  void flush(Peer& peer, unsigned& work, bool was_asleep);
  void await_link(Peer& peer, unsigned& work) noexcept;
  static void mark_idle(Peer& peer) noexcept;
  void fail_injects(Peer& peer, const Error& cause) noexcept;

  const std::optional<void*> lost_inject_context_;
  List<Peer, &Peer::in_busy> busy_;
  bool is_closing_ = false;
};

}  // namespace keel::proto
