// An endpoint's protocols, joined together. They know peers and channels, but no transport.
#pragma once

#include "proto/inbox.h"
#include "proto/outbox.h"
#include "proto/rma_target.h"

namespace keel::proto {

// What the endpoints of a domain share.
struct Resources {
  Settings settings;
  Stats stats;
  memory::RegionTable regions;
  // Null without verbs, and then `no_device` says why.
  std::unique_ptr<verbs::Device> device;
  std::string no_device;
};

struct Protocols {
  Protocols(Resources& resources, size_t queue_limit, bool orders_rma);

  void dispatch(Peer& peer, const Packet& packet) {
    if (static_cast<Kind>(packet.header.kind) == Kind::message) [[likely]] {
      inbox.on_message(peer, packet);
    } else {
      dispatch_other(peer, Packet(packet));
    }
  }

  // Sends what has been waiting for room. Returns how much moved.
  unsigned flush() { return courier.busy.empty() ? 0 : flush_busy(); }
  // Fails everything that depends on the peer, and detaches its channel.
  void give_up(Peer& peer, const Error& cause);
  // Discards everything in progress without a word. Channels must still be there.
  void clear();

  PeerTable peers;
  Reporter reporter{peers};
  Courier courier;
  Transfers transfers;
  Outbox outbox;
  Inbox inbox;
  RmaTarget rma_target;

 private:
  void dispatch_other(Peer& peer, const Packet& packet);
  unsigned flush_busy();
};

}  // namespace keel::proto
