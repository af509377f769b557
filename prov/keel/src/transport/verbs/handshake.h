// The private data of connection requests, replies and rejections.
//
// The messages are a request, a rejection that carries a challenge, a second request that answers
// the challenge, and the reply. Each has a proof that covers the message before, and the acceptor
// acts only on the second request.
#pragma once

#include <cstring>

#include "base/address.h"
#include "transport/proof.h"
#include "transport/transport.h"
#include "transport/verbs/credits.h"

namespace keel::verbs {

// InfiniBand gives a request 56 bytes, so the IP address is taken from the connection.
struct Hello {
  uint16_t magic = Address::kMagic;
  uint8_t version = kProtocolVersion;
  uint8_t flags = 0;
  uint16_t port = 0;
  Refusal refusal = Refusal::none;
  // How often the requester has started over, which says how long it will wait for the reply.
  uint8_t restarts = 0;
  // The sender's id, or with `answers_challenge` its Address::claim.
  uint64_t from = 0;
  uint32_t node = 0;
  // The low half of the acceptor's id, or 0 if the initiator knows only a service number.
  uint32_t to = 0;
  // The payload that the sender's receive buffers hold.
  uint32_t packet_limit = 0;
  // The initiator's LinkHistory::generation, or with `is_rail` its Intent::rail.
  uint8_t generation = 0;
  // The packets that the sender has set buffers aside for.
  uint8_t credits = 0;
  Credential credential = Credential::none;
  uint8_t answers_challenge : 2 = 0;
  uint8_t is_rail : 2 = 0;
  // Whether the sender's device may serve RMA alone.
  uint8_t serves_alone : 2 = 0;
  // See Intent::has_other_way.
  uint8_t has_other_way : 2 = 0;
  // Fresh in the first request and in the challenge. The second request repeats the challenge's
  // nonce.
  uint64_t nonce = 0;
  Digest proof{};

  // The transport may pad the data. Throws an Error that says what is wrong with it.
  static Hello parse(const void* data, size_t size) {
    Hello hello;
    hello.magic = 0;
    if (data != nullptr) std::memcpy(&hello, data, std::min(size, sizeof hello));
    check_protocol(hello.magic, hello.version);
    if (size < sizeof hello || hello.from == 0) throw malformed();
    return hello;
  }
  // For a hello that a link is to be made from.
  void check_limits() const {
    if (packet_limit < kSmallestPacketLimit || credits < kLeastWindow || credits > kLargestWindow)
      throw malformed();
  }
  static Error malformed() { return {FI_EINVAL, "the peer's hello is malformed"}; }

  Intent intent() const {
    return is_rail != 0 ? Intent{0, generation} : Intent{generation, 0, has_other_way != 0};
  }
  uint64_t sender_id() const { return answers_challenge != 0 ? Address::id_for(from) : from; }

  Address sender(const Ip& ip) const {
    return Address{magic, version, flags, port, 0, sender_id(), node, ip};
  }
};
static_assert(sizeof(Hello) == 56 && kLargestWindow <= UINT8_MAX);

// What the connection manager would have told the other end, for a link that is introduced.
struct QpInfo {
  // It has no proof, since the link that carries it has authenticated the peer.
  Hello hello;
  std::array<uint8_t, 16> gid{};
  uint32_t queue_pair = 0;
  uint32_t first_sequence_number = 0;
  uint16_t lid = 0;
  // An ibv_mtu.
  uint8_t mtu = 0;
  // The reads that the sender serves at once.
  uint8_t reads = 0;
  uint16_t needs_global_route = 0;
  // The P_Key, with the sender's membership bit.
  uint16_t partition = 0;
};
static_assert(sizeof(QpInfo) == 88);

}  // namespace keel::verbs
