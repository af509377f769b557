#include "proto/courier.h"

namespace keel::proto {

std::byte* Courier::hold(Peer& peer, const PacketHeader& header, size_t size) {
  mark_busy(peer);
  peer.held.push_back({header, std::vector<std::byte>(size)});
  return peer.held.back().payload.data();
}

void Courier::send_credit(Peer& peer) {
  peer.debt -= peer.repayable;
  const uint32_t amount = std::exchange(peer.repayable, 0);
  if (peer.channel) send(peer, make_header(Kind::credit, amount));
}

unsigned Courier::flush(Peer& peer) {
  unsigned packets = 0;
  for (; !peer.held.empty(); peer.held.pop_front(), ++packets) {
    const HeldPacket& packet = peer.held.front();
    const size_t size = packet.payload.size();
    std::byte* payload = peer.channel.reserve(size);
    if (payload == nullptr) return packets;
    peer.channel.fill(payload, {packet.payload.data(), size}, 0, size);
    peer.channel.commit(packet.header, size);
  }
  if (peer.acks_owed != 0) send(peer, make_header(Kind::ack, std::exchange(peer.acks_owed, 0)));
  return packets;
}

}  // namespace keel::proto
