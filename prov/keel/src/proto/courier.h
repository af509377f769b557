// Sends the packets that the protocols cannot put off or take back.
#pragma once

#include "proto/peer.h"

namespace keel::proto {

class Courier {
 public:
  // Now if there is room, else in order as soon as there is. `fill` writes the payload at once
  // either way.
  template <class Fill>
  void send(Peer& peer, const PacketHeader& header, size_t size, Fill fill) {
    if (std::byte* payload = peer.held.empty() ? peer.channel.reserve(size) : nullptr) {
      fill(payload);
      peer.channel.commit(header, size);
    } else {
      fill(hold(peer, header, size));
    }
  }
  void send(Peer& peer, const PacketHeader& header) {
    send(peer, header, 0, [](std::byte*) {});
  }

  // Answers go in the order of their requests. Plain successes are counted and sent together.
  void acknowledge(Peer& peer) {
    ++peer.acks_owed;
    mark_busy(peer);
  }
  template <class Fill>
  void reply(Peer& peer, Status status, size_t size, Fill fill) {
    send(peer, make_status(Kind::reply, std::exchange(peer.acks_owed, 0), status), size, fill);
  }

  // Eager payload of the peer's has left our memory.
  void repay(Peer& peer, size_t size) {
    if (size > kFreePayload && (peer.repayable += credit_cost(size)) >= kCreditBatch) [[unlikely]]
      send_credit(peer);
  }

  // Returns how many packets went.
  unsigned flush(Peer& peer);

  void mark_busy(Peer& peer) {
    if (!peer.in_busy.is_linked()) busy.push_back(peer);
  }

  List<Peer, &Peer::in_busy> busy;

 private:
  std::byte* hold(Peer& peer, const PacketHeader& header, size_t size);
  void send_credit(Peer& peer);
};

}  // namespace keel::proto
