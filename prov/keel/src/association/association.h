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
  // As `connecting`, after a link has broken. It lasts until the lost packets have been sent again.
  recovering,
  ready,
  // The link is being closed by agreement. Packets still come, but none may be sent.
  draining,
  // There is no link, and both sides keep their state for the next link.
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

  // From Associations::keep_host_name, which stores each name once.
  const char* host = "";
  int32_t pid = 0;
  int32_t rank = -1;
};

struct Association {
  // A bit of `detours`. It is set at least while the state is not `ready`.
  static constexpr unsigned kNotReady = 1;

  OnLink& on_link() const { return connection->on_link; }
  Search& search() const { return connection->search; }
  // Null if there is none.
  Outage* outage() const {
    return connection && connection->outage ? &*connection->outage : nullptr;
  }

  Rails* rails() const { return connection ? connection->rails.get() : nullptr; }
  // As `rails`, but makes them if need be. Null if the link cannot have any, or not yet.
  Rails* make_rails() noexcept;
  // As `make_rails`, but null if a transfer of this size is too small to stripe.
  Rails* rails_for(size_t size) noexcept;

  bool is_ready() const { return state == State::ready && link->state == Link::State::ready; }
  // The peer's hello has come on some link, so each side may have state that rests on the other's.
  bool has_begun() const { return peer_id != 0; }
  // Whether packets may have been sent on the present link, so that LinkCounts mean something.
  bool is_open() const { return state == State::ready || state == State::draining; }
  // No link carries the association, but it has state or an outage, and so must not be forgotten.
  bool is_between_links() const {
    return !is_open() && state != State::lost && (has_begun() || outage() != nullptr);
  }
  // Whether a direct read or write may start. None may in a drain, which waits for them to end.
  bool can_copy() const { return link != nullptr && state != State::draining; }
  // Whether the packet that is being delivered was first sent on an earlier link. If so, its keys
  // have lapsed, and so has its report of a direct write.
  bool is_replay() const { return delivered < on_link().replayed; }
  // Whether a packet would be lost if this process ended now.
  bool has_unarrived() const {
    return !replay.empty() &&
           (is_open() ? link->counts().arrived < on_link().last_packet : !has_all_arrived);
  }

  // The fast path of a small packet, for an association that is ready. Returns false if there is no
  // room, or if its links cannot break. It is defined in associations.h.
  inline bool put_small(const PacketHeader& header, const std::byte* payload, size_t size) noexcept;
  // `reserve`, `fill`, `commit` and `offer` are as in Link, and also keep the copy for replay.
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

  // Sends a packet in any state, with no copy for replay. Returns false if the link has no room.
  bool send_uncounted(const PacketHeader& header, std::span<const std::byte> bytes = {},
                      Urgency urgency = Urgency::normal) const noexcept;

  // Gives up a peer that broke the protocol.
  [[gnu::cold, gnu::noinline]] void reject(const char* what) const noexcept;

  void enter(State next) noexcept;

  // Reasons why a send cannot take the fast path. The other bits are the protocols'.
  unsigned detours = kNotReady;
  State state = State::idle;
  // The index in Associations::transports of the link's transport.
  uint8_t transport = 0;
  // The value of `transport` when the association last became ready.
  std::optional<uint8_t> carried_by;
  // Links come and go, so no caller may keep this pointer.
  Link* link = nullptr;
  // It exists at least while there is a link.
  std::unique_ptr<Connection> connection;
  Associations* owner = nullptr;

  Replay replay;
  // The peer's packets that have been delivered.
  uint64_t delivered = 0;
  // Each side's Hello::id. `peer_id` is 0 until the peer's hello has come.
  uint64_t own_id = 0;
  uint64_t peer_id = 0;
  // The smaller of the two sides' Hello::packet_limit.
  uint32_t packet_limit = 0;
  // Counts the links that have carried the association and ended. A key lapses with its link.
  uint32_t links_ended = 0;
  RmaPosition served;
  LinkHistory history;
  // LinkCaps::can_break, which is the same for all links of one association.
  bool can_break = false;
  // Whether every packet had reached the peer's host when the last open link ended.
  bool has_all_arrived = false;
  // A bit for each transport that has reached the peer.
  uint8_t proven = 0;
  // Set with the first Connection, which alone waits for a service that has not started yet.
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
  // Our count of deliveries can go in any packet that does not use `detail`.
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
