// What two endpoints share, whichever link carries it: a stream of packets in each direction, of
// which each is delivered once and in order. Associations gives it its links.
#pragma once

#include "association/connection.h"
#include "association/replay.h"
#include "association/wire.h"
#include "transport/transport.h"

namespace keel::association {

// association.cpp has the changes that are allowed.
enum class State : uint8_t {
  // The two share nothing.
  idle,
  // A link is wanted, or is up and has yet to bring the peer's hello.
  connecting,
  // The same after a link has broken, until what that lost has been sent again.
  recovering,
  ready,
  // The link is being closed by agreement. Packets still come, but none may be sent.
  draining,
  // There is no link, and both sides keep their state for the next.
  suspended,
  // The peer has been given up. Association::failure says why.
  lost,
};

const char* name_of(State state);

class Associations;

// The peer's process, as its hello has described it.
struct Identity {
  // As in "rank 3, pid 54 on node7", or nothing before the hello.
  std::string text() const;

  // The endpoint keeps each name once.
  const char* host = "";
  int32_t pid = 0;
  int32_t rank = -1;
};

struct Association {
  // In `detours`. It is set at least while the state is not `ready`.
  static constexpr unsigned kNotReady = 1;

  OnLink& on_link() const { return connection->on_link; }
  Search& search() const { return connection->search; }
  // Null if there is none.
  Outage* outage() const {
    return connection && connection->outage ? &*connection->outage : nullptr;
  }

  Rails* rails() const { return connection ? connection->rails.get() : nullptr; }
  // The same, made if need be; and that only if a transfer of this size is worth it.
  Rails* make_rails() noexcept;
  Rails* rails_for(size_t size) noexcept;

  bool is_ready() const { return state == State::ready && link->state == Link::State::ready; }
  // The two have swapped hellos, so each may have state that rests on the other's.
  bool has_begun() const { return peer_id != 0; }
  // Whether packets may have been sent on its link, so that places in that stream mean something.
  bool is_open() const { return state == State::ready || state == State::draining; }
  // It has no link that carries it, and must not be forgotten.
  bool is_between_links() const {
    return !is_open() && state != State::lost && (has_begun() || outage() != nullptr);
  }
  // Whether a direct read or write may start. A drain waits for the last.
  bool can_copy() const { return link != nullptr && state != State::draining; }
  // For the packet that is being delivered. The keys in it have lapsed, and so has its word of a
  // direct write.
  bool is_replay() const { return delivered < on_link().replayed; }
  // Whether a packet would be lost if this process ended now.
  bool has_unarrived() const {
    return !replay.empty() &&
           (is_open() ? link->counts().arrived < on_link().last_packet : !has_all_arrived);
  }

  // These five are as in Link, and also keep the copy for replay. The first is for one that is
  // ready, and fails if its links cannot break. It is defined in associations.h.
  inline bool put_small(const PacketHeader& header, const std::byte* payload, size_t size) noexcept;
  std::byte* reserve(size_t size) noexcept {
    if (state != State::ready) return nullptr;
    return link->caps.can_break ? reserve_with_copy(size) : link->reserve(size);
  }
  void fill(std::byte* payload, const IoList& data, size_t offset, size_t size) const noexcept {
    link->fill(payload, data, offset, size);
  }
  void commit(const PacketHeader& header, size_t size, Urgency urgency = Urgency::normal) noexcept {
    link->caps.can_break ? commit_with_copy(header, size, urgency)
                         : link->commit(header, size, urgency);
  }
  bool offer(const PacketHeader& header, const IoList& message, Range part,
             Urgency urgency) noexcept {
    return link->caps.can_break ? offer_with_copy(header, message, part, urgency)
                                : link->offer(header, message, part, urgency);
  }

  // Sends one packet, with that part of `data` as its payload, unless there is no room.
  bool try_send(const PacketHeader& header, const IoList& data = {}, Range part = {},
                Urgency urgency = Urgency::normal) noexcept {
    std::byte* payload = reserve(part.size());
    if (payload == nullptr) return false;
    if (!part.empty()) fill(payload, data, part.start, part.size());
    commit(header, part.size(), urgency);
    return true;
  }

  static void strip_count(PacketHeader& header) noexcept {
    if ((header.flags & kCarriesCount) == 0) return;
    header.flags &= ~kCarriesCount;
    header.detail[0] = header.detail[1] = 0;
  }

  // Sends a packet of the association's own, in any state, unless the link has no room.
  bool say(const PacketHeader& header, std::span<const std::byte> bytes = {},
           Urgency urgency = Urgency::normal) const noexcept;

  // Gives up a peer that broke the protocol.
  [[gnu::cold, gnu::noinline]] void reject(const char* what) const noexcept;

  void enter(State next) noexcept;

  // Reasons why a send cannot take the fast path. The other bits are the protocols'.
  unsigned detours = kNotReady;
  State state = State::idle;
  // Places in the list of transports: its link's, and that of the last which carried packets.
  uint8_t transport = 0;
  std::optional<uint8_t> carried_by;
  // It is for the moment only. Whoever uses it must not keep it.
  Link* link = nullptr;
  // It is there at least while the link is.
  std::unique_ptr<Connection> connection;
  Associations* owner = nullptr;

  Replay replay;
  // The peer's packets that have been delivered.
  uint64_t delivered = 0;
  // As in Hello.
  uint64_t own_id = 0;
  uint64_t peer_id = 0;
  uint32_t packet_limit = 0;
  // The links that have carried it and ended. Each has taken its keys with it.
  uint32_t links_ended = 0;
  RmaMark served;
  LinkHistory history;
  // Whether its links can break, which they all agree in; and whether the last had passed on all.
  bool can_break = false;
  bool has_all_arrived = false;
  // A bit for each transport that has reached the peer.
  uint8_t proven = 0;
  // A service is waited for only by the first connection.
  bool was_sought = false;
  Fate fate = Fate::failed;
  uint32_t outages_survived = 0;

  Address address;
  Identity identity;
  Error failure;
  // Why the last link broke, or the last round found none.
  Error last_obstacle;
  SetHook in_timers;
  Nanos due = 0;
  // For LinkBudget: when traffic was last seen on a link of the budget, or 0.
  Nanos active_at = 0;

 private:
  std::byte* reserve_with_copy(size_t size) noexcept;
  void commit_with_copy(const PacketHeader& header, size_t size, Urgency urgency) noexcept;
  bool offer_with_copy(const PacketHeader& header, const IoList& message, Range part,
                       Urgency urgency) noexcept;
  bool make_room(size_t size) noexcept { return replay.has_room(size) || grow_replay(size); }
  [[gnu::noinline]] bool grow_replay(size_t size) noexcept;
  // A count can ride on any packet that has no use for these two bytes.
  static bool has_room_for_count(const PacketHeader& header) {
    return (header.detail[0] | header.detail[1]) == 0;
  }
  PacketHeader with_count(PacketHeader header) const noexcept {
    if (!has_room_for_count(header)) return header;
    const auto low = static_cast<uint16_t>(delivered);
    std::memcpy(header.detail, &low, sizeof low);
    header.flags |= kCarriesCount;
    return header;
  }
  std::byte* keep(const PacketHeader& header, size_t size) noexcept;
  inline void note_sent(bool has_told_count, size_t size, uint64_t place) noexcept;
};

}  // namespace keel::association
