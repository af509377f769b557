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

  std::unique_ptr<Driver> make_driver();
  // Moves a few packets of one link nearer to their reader, or all of all.
  void carry_some();
  void carry_all();
  // Breaks the links between two endpoints, for good. What is on its way is lost.
  void cut(uint64_t one, uint64_t other);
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

  std::mt19937_64 random_;
  std::map<uint64_t, SimTransport*> transports_;
  std::map<uint64_t, Fate> departed_;
  std::set<std::pair<uint64_t, uint64_t>> cut_;
  std::vector<std::shared_ptr<Pipe>> pipes_;
  std::map<uint64_t, Key> keys_;
  uint64_t keys_made_ = 0;
};

}  // namespace keel::sim
