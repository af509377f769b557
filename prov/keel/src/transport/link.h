// One connection to a peer. The protocols ask a link for its abilities and never for its kind.
#pragma once

#include <rdma/fi_ext_keel.h>

#include <span>
#include <string>
#include <vector>

#include "base/address.h"
#include "base/error.h"
#include "base/io_list.h"
#include "transport/direct_io.h"

namespace keel {

// Transports carry it without reading it; proto/wire.h gives the fields their meaning.
struct PacketHeader {
  uint8_t kind;
  uint8_t flags;
  uint8_t detail[2];
  uint32_t length;
  uint64_t tag;
  uint64_t data;
};
static_assert(sizeof(PacketHeader) == 24);

// Every link carries packets with at least this much payload.
constexpr size_t kSmallestPacketLimit = 4096 + 128;
constexpr uint32_t kLargestPacketLimit = 64 << 10;

// Up to here, a payload can take the fast path on any link.
constexpr size_t kSmallPayload = 32;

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
  // An answer that may wait to go with the application's next send, if the link expects one soon.
  unhurried,
};

// What the end of a link, or of an attempt to make one, says of the peer.
enum class Fate : uint8_t {
  // It died, broke the protocol or is out of reach for good.
  failed,
  // It closed its endpoint in good order.
  closed,
  // We never met, and it has left no socket file, as a peer that dies does. It has closed, or it
  // lives in a container of its own.
  absent,
  // It is not there, and left no sign of how it went.
  unknown,
  // Nothing is known of the peer: the link has broken, and another may work.
  cut_off,
};

struct LinkCaps {
  // The largest payload of a packet.
  uint32_t packet_limit = 0;
  // The largest message that is sent before it is matched.
  uint32_t eager_limit = 0;
  // If larger, replaces `packet_limit` for the fragments of a rendezvous. A `reserve` that fails
  // may lower it.
  uint32_t stream_limit = 0;
  // If larger, replaces `eager_limit` for a message in several pieces.
  uint32_t scattered_limit = 0;
  // Whether `read` may work. It can change.
  bool direct_read = false;
  // Direct access is a copy by this processor, and is over when the call returns. Packets may then
  // be faster, and a sink can read what a busy source has not sent. If false, a device makes the
  // copy, which always beats packets.
  bool direct_needs_cpu = false;
  // If set, a long eager message is cut to this size, so that its reader can copy one fragment
  // while its writer copies the next. It must leave an inject whole.
  uint32_t eager_fragment = 0;
  // A longer packet may still be in this process after `commit`, until LinkCounts::left covers it.
  uint32_t prompt_limit = UINT32_MAX;
  // How long to wait before a nudge: well above the time in which a peer that polls gives a sign of
  // life. It is set when the link is made.
  Nanos nudge_patience = 100 * kMicrosecond;
  // The eager limit for memory that the application has pinned, if lower than `eager_limit`.
  uint32_t pinned_eager_limit = UINT32_MAX;
  // Whether either end may close the link to make room for another.
  bool can_suspend = false;
  // Whether the link can end while both endpoints live, and lose packets that it has taken.
  bool can_break = false;
  // Direct access uses registrations, which may outlast the pages that they were made for.
  bool keeps_pages = false;
  // The network may limit each connection, so that a second connection to `Link::reached_at` adds
  // bandwidth.
  bool may_gain_by_streams = false;

  bool spares_copy(size_t size, memory::Desc desc) const {
    return size > pinned_eager_limit && memory::may_be_pinned(desc);
  }
  size_t stream_packet() const { return std::max(packet_limit, stream_limit); }
  // The next packet's share of what is left of an eager message. A short end is not cut off.
  size_t eager_packet(size_t left) const {
    return eager_fragment != 0 && left > eager_fragment + eager_fragment / 2
               ? eager_fragment
               : std::min<size_t>(left, packet_limit);
  }
};

// For fi_ext_keel.h.
struct PathReport {
  fi_keel_path path;
  fi_keel_staging staging;
  std::string reason;
  // The part of `reason` that tells this link from others to the same peer.
  std::string route{};
};

// For keel-info --job. What a transport does not measure is left as it is.
struct LinkHealth {
  fi_keel_path path = FI_KEEL_PATH_PENDING;
  Ip own_ip{};
  Ip peer_ip{};
  // Includes headers.
  std::optional<uint64_t> bytes_received{};
  // The recent round-trip time.
  Nanos round_trip = 0;
  // The round-trip time with no queueing on the way.
  Nanos least_round_trip = 0;
  // The segments that this end has sent.
  uint64_t segments = 0;
  // How many of `segments` were sent again.
  uint64_t retransmissions = 0;
};

// Places in a link's stream, in any unit. The defaults are for a link whose packets arrive at once.
struct LinkCounts {
  // The end of the last packet.
  uint64_t sent = 0;
  // Up to here, packets will arrive even if this process never polls again.
  uint64_t left = UINT64_MAX;
  // Up to here, the peer's host has them, and its end of the link will deliver them.
  uint64_t arrived = 0;
};

// Signs of life. Only a change of a count means anything.
struct LinkActivity {
  // The peer has done something, other than to nudge us.
  uint64_t heard = 0;
  // Changes with `heard`, and also when the peer has taken more of a large transfer.
  uint64_t progress = 0;
  // The application has had traffic, in either direction.
  uint64_t traffic = 0;
  // Whether the peer has yet to take a packet, if the link can tell.
  std::optional<bool> has_unread{};
};

// The part of a link from Transport::introduce, whose two ends swap their addresses through
// another link.
class Introduction {
 public:
  virtual std::vector<std::byte> own_info() = 0;
  // Throws if the other end's address leads nowhere.
  virtual void meet(std::span<const std::byte> info) = 0;
  // The other end answers with a test of its own, and the link is ready when both have got through.
  virtual void test_path() noexcept = 0;

 protected:
  ~Introduction() = default;
};

// A reliable, ordered stream of packets to and from one peer. Its transport owns it.
class Link {
 public:
  enum class State : uint8_t { connecting, ready, closing };

  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;

  // Room for the payload of the next packet, or null if there is none now. It is `commit` that
  // takes the room, and until then the link must not be used otherwise.
  virtual std::byte* reserve(size_t size) noexcept = 0;
  // Copies part of `data` to the reserved room, in the way that suits that memory.
  virtual void fill(std::byte* payload, const IoList& data, size_t offset,
                    size_t size) const noexcept {
    data.copy_out(offset, payload, size);
  }
  // If the link can break, the room can still be read afterwards, until the transport's next call.
  virtual void commit(const PacketHeader& header, size_t size, Urgency urgency) noexcept = 0;
  // `reserve`, `fill` and `commit` in one call, for a link that can break and a payload of up to
  // kSmallPayload bytes that follows its header in memory. Returns the new `sent` count, or 0 if
  // `reserve` must decide.
  virtual uint64_t send_whole(const PacketHeader* packet, size_t size) noexcept {
    std::byte* room = reserve(size);
    if (room == nullptr) return 0;
    copy_bytes(room, reinterpret_cast<const std::byte*>(packet + 1), size);
    commit(*packet, size, Urgency::normal);
    return counts().sent;
  }
  // May send a packet of an eager message faster than `reserve`, `fill` and `commit` would. The
  // payload is free again on return. Returns false, having sent nothing, if the link has no faster
  // way.
  virtual bool offer(const PacketHeader& /*header*/, const IoList& /*message*/, Range /*part*/,
                     Urgency /*urgency*/) noexcept {
    return false;
  }
  virtual LinkCounts counts() const noexcept { return {}; }
  // Whether all that was sent has arrived, and so will outlive this process. If not, the link makes
  // sure that it will learn when it has.
  virtual bool confirm_arrival() noexcept { return true; }

  virtual LinkActivity activity() const noexcept = 0;
  // Wakes the peer's progress thread. Returns false if the link cannot now, or sees no need.
  virtual bool nudge() noexcept { return false; }
  // Called a few times a second. `awaited` says that operations depend on the peer.
  virtual void check_liveness(Nanos time, bool awaited) noexcept = 0;
  // Finds out whether the peer's end is still there, and closes the link if not. Returns false if
  // the peer's end is known at once to be there.
  virtual bool probe() noexcept { return true; }
  // The shortage that keeps the link connecting, if any.
  virtual Error shortage() const noexcept { return {}; }

  // Tells the peer that this endpoint closes in good order. Returns false if it has no room yet.
  virtual bool say_goodbye() noexcept = 0;
  // The process is exiting. From now on, as far as the link can ensure it, neither end uses a
  // buffer of the application's. Packets that were sent still arrive.
  virtual void drop_buffers() noexcept {}
  // Breaks a link that can break, which goes down once it has delivered what has arrived. The
  // association then goes on by another. Any other link is aborted.
  virtual void cut(Error cause) noexcept { abort(std::move(cause)); }
  // Goes down without delivering anything more.
  virtual void abort(Error cause) noexcept = 0;
  // Aborts the link, and its owner hears no more of it.
  void discard() noexcept {
    owner = nullptr;
    abort({FI_ESHUTDOWN, "another link stays"});
  }
  // After `abort`: whether the peer can no longer write to our memory.
  virtual bool is_halted() noexcept { return true; }

  virtual PathReport describe() const = 0;
  // Only for a link that is ready.
  virtual LinkHealth health() const { return {describe().path}; }

  State state = State::connecting;
  // Set once packets from the peer can arrive.
  bool is_receiving = false;
  bool is_aborted = false;
  // The peer's verdict was Admission::full.
  bool is_turned_away = false;
  // See Intent::rail.
  uint8_t rail = 0;
  // Set by the time the link is ready, as are the optional parts.
  LinkCaps caps;
  DirectIo* direct = &DirectIo::none();
  DeviceRma* device_rma = nullptr;
  Introduction* introduction = nullptr;

  void* owner = nullptr;
  // The transport's counters of payload in packets.
  uint64_t& eager_bytes;
  uint64_t& pipelined_bytes;
  Address remote;
  // Why no transport earlier in the list leads to the peer.
  std::string why_chosen;
  // Why the link is closing.
  Error failure;
  // Becomes `closed` once the peer has said goodbye, which may be before the link is closing.
  Fate fate = Fate::failed;
  // If silence has ended the link: how long the silence took to detect.
  Nanos silent_for = 0;
  // Where the peer has answered, if the transport has a choice.
  Ip reached_at;
  // Set when the link goes down: how far our device got with the peer's puts and gets.
  RmaPosition served;

 protected:
  Link(const Address& peer, uint64_t& eager_counter, uint64_t& pipelined_counter)
      : eager_bytes(eager_counter), pipelined_bytes(pipelined_counter), remote(peer) {}
  ~Link() = default;
};

}  // namespace keel
