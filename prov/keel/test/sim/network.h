// A transport whose every delay, refusal and failure comes from a seed. Its links are ordered, and
// nothing is ordered between them.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <random>
#include <set>

#include "transport/transport.h"

namespace keel::sim {

// Like shared memory, like a NIC, or like a socket.
enum class DirectAccess { by_cpu, by_device, none };

struct NetworkShape {
  DirectAccess direct = DirectAccess::none;
  // In packets that have been sent and not delivered.
  size_t capacity = 64;
  uint32_t eager_limit = 8192;
  // A link can be written before the peer has answered.
  bool is_optimistic = true;
  // For each endpoint, if not 0. Then no link is optimistic.
  size_t most_links = 0;
  // Links are connections, which a fault ends and which are made again. None is optimistic.
  bool can_break = false;
  // Each endpoint has a second transport of that kind, with larger packets and no limit on links.
  bool has_fallback = false;
  Nanos peer_timeout = Settings().peer_timeout;
  // Each endpoint has a second address, and a read of 128 bytes is large. It needs `can_break`.
  bool has_rails = false;
};

struct Pipe;
class SimLink;
class SimTransport;

// Endpoints are named by the ids in their addresses.
class Network {
 public:
  explicit Network(uint64_t seed, const NetworkShape& own_shape = {})
      : shape(own_shape), random_(seed) {}

  size_t below(size_t bound) { return random_() % bound; }
  bool one_in(size_t odds) { return odds != 0 && below(odds) == 0; }

  // Fabric 1 is the fallback.
  std::unique_ptr<Driver> make_driver(unsigned fabric);
  // Moves a few packets of one link nearer to their reader, or all of all.
  void carry_some();
  void carry_all();
  // Breaks the links between two endpoints, and both ends soon hear of it. What is on its way is
  // lost.
  void reset(uint64_t one, uint64_t other);
  // The same in silence, and no new link can be made until `heal`. `fabrics` has a bit for each.
  void cut(uint64_t one, uint64_t other, unsigned fabrics = 3);
  // One rail breaks, or carries nothing more.
  void harm_a_rail();
  void heal() { cut_.clear(); }
  // The endpoint's process dies: its peers can no longer reach it or its memory.
  void kill(uint64_t id);
  // Notes a fault. Most of the network runs inside noexcept calls, and so cannot throw one.
  void expect(bool condition, const char* what);

  const NetworkShape shape;
  Nanos time = kSecond;
  // The odds of a passing refusal: of a connection, and of a key or a direct copy.
  size_t connect_refusal_odds = 0;
  size_t direct_refusal_odds = 0;
  // The odds that a put or get, and those behind it, go unanswered by the peer's device.
  size_t silence_odds = 0;
  // A device can say how far it had got with a peer's puts and gets when their link broke.
  bool tells_progress = true;
  // If set, it gives the bytes that a device takes for a buffer's, or none if it has the buffer's.
  std::function<std::vector<std::byte>(LocalBuffer, Access)> old_pages;
  std::function<void(LocalBuffer)> on_distrust;
  // A device's link can part from a buffer, as one that is carried by a stream can.
  bool has_substitutes = false;
  // While set, no device reports a read or write.
  bool holds_completions = false;
  // While set, every connection fails with it.
  Error connect_shortage;
  // Endpoints that a peer is in the middle of writing to.
  std::map<uint64_t, bool> is_being_written;
  // May change a packet as it is sent.
  std::function<void(uint64_t from, const PacketHeader&, std::span<std::byte> payload)> tamper;
  // Called just after a packet has been taken.
  std::function<void(uint64_t from, uint64_t to, const Packet&)> on_delivery;
  // Called when a cancellation ends a link.
  std::function<void(uint64_t one, uint64_t other)> on_ended_for_buffer;

  // If set before the links are made, a device serves puts and gets. It gives the target's memory,
  // or null to refuse.
  std::function<std::byte*(uint64_t target, RemoteBuffer region, size_t size, Access)> serve_alone;

  std::string fault;
  size_t liveness_checks = 0;
  size_t redeliveries = 0;
  size_t full_links = 0;
  size_t direct_copies = 0;
  size_t served_alone = 0;
  size_t flushed = 0;
  size_t most_links_seen = 0;
  size_t torn_copies = 0;
  size_t cuts_for_buffer = 0;
  size_t pulled_reads = 0;
  size_t open_keys() const { return keys_.size(); }

 private:
  friend class SimLink;
  friend class SimTransport;

  struct Key {
    std::byte* data;
    size_t size;
    Access access;
    enum class Use { open, recalled, written } use = Use::open;
    bool is_returned = false;
    std::vector<std::byte> substitute{};
  };

  // Null unless the key is open for that.
  std::byte* resolve(RemoteBuffer buffer, size_t size, Access access);
  void carry(Pipe& pipe);
  void sever(Pipe& pipe);
  bool is_cut(uint64_t one, uint64_t other, unsigned fabric) const {
    const auto found = cut_.find(std::minmax(one, other));
    return found != cut_.end() && (found->second >> fabric & 1) != 0;
  }

  std::mt19937_64 random_;
  std::map<uint64_t, SimTransport*> transports_[2];
  std::map<uint64_t, Fate> departed_;
  std::map<std::pair<uint64_t, uint64_t>, unsigned> cut_;
  std::vector<std::shared_ptr<Pipe>> pipes_;
  std::map<uint64_t, Key> keys_;
  uint64_t keys_made_ = 0;
};

}  // namespace keel::sim
