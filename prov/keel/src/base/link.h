// What a transport and the protocols above it know of each other.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "base/address.h"
#include "base/error.h"
#include "base/event_set.h"
#include "base/settings.h"
#include "base/stats.h"

namespace keel {

// Transports carry it without reading it; proto/wire.h gives the fields their meaning.
struct PacketHeader {
  uint8_t kind = 0;
  uint8_t flags = 0;
  uint8_t detail[2] = {};
  uint32_t length = 0;
  uint64_t tag = 0;
  uint64_t data = 0;
};
static_assert(sizeof(PacketHeader) == 24);

// Every link carries packets with at least this much payload.
constexpr size_t kSmallestPacketLimit = 4096 + 128;

struct Packet {
  PacketHeader header;
  // Valid until the handler returns. A peer may still change these bytes, so copy, then check.
  const std::byte* payload;
  size_t size;
};

enum class Urgency {
  normal,
  // More packets follow at once, so this one may wait for them.
  more,
  // The sender will wait for the link's `arrived` count to cover this packet.
  confirm,
};

// Where a peer may read or write directly. An address of 0 means nowhere.
struct RemoteBuffer {
  uint64_t address = 0;
  uint64_t key = 0;
};

enum class Access { read, write };

// A local buffer that is open to one peer until it is withdrawn.
struct RemoteKey {
  RemoteBuffer buffer;
  void* handle = nullptr;

  explicit operator bool() const { return buffer.address != 0; }
};

// How a direct read or write went. `started` is followed by LinkOwner::direct_finished, unless
// the link goes down first. After `refused` the bytes must travel in packets.
enum class Direct { finished, started, refused };

// A reliable, ordered stream of packets to and from one peer. Each transport derives from it
// and adds the operations that proto/channel.h lists.
struct Link {
  enum class Kind : uint8_t { shm, verbs };
  enum class State : uint8_t { connecting, ready, closing };

  Link(Kind link_kind, const Address& peer_address) : kind(link_kind), remote(peer_address) {}

  const Kind kind;
  State state = State::connecting;
  // These three are set by the time the link is ready.
  uint32_t packet_limit = 0;
  uint32_t eager_limit = 0;
  uint32_t chunk_size = 0;
  void* owner = nullptr;
  Address remote;
  std::string why_not_local;
  // Why it is closing.
  Error failure;
};

// Transports call it from their poll and service functions only.
class LinkOwner {
 public:
  // The link that already leads to this peer, if any.
  virtual Link* link_to(const Address& remote) = 0;
  // Offers a link that a peer opened. Returns false if that peer has been given up.
  virtual bool adopt(Link& link) = 0;
  // The link's `remote` is now the peer's full address, even if it began as a service.
  virtual void identified(Link& link) = 0;
  virtual void direct_finished(void* transfer) = 0;
  // Everything that arrived has been delivered. The link is destroyed when this returns.
  virtual void link_down(Link& link) = 0;

 protected:
  ~LinkOwner() = default;
};

// What both transports of an endpoint share.
struct TransportContext {
  const Settings& settings;
  // Complete only after both transports are listening.
  const Address& self;
  const AuthKey& auth_key;
  Stats& stats;
  EventSet& events;
  LinkOwner& owner;
};

}  // namespace keel
