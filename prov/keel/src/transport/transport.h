// What a transport is, by what it can do. The protocols ask a link for its abilities and never
// for its kind.
//
// A Driver serves a domain, a Transport an endpoint, and a Link one peer of that endpoint. The
// last two are used under their worker's lock. Calls marked noexcept cope with a lack of memory
// themselves, by declining now or trying again later.
#pragma once

#include <rdma/fi_ext_keel.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/address.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/event_set.h"
#include "base/io_list.h"
#include "base/range.h"
#include "base/settings.h"
#include "base/stats.h"
#include "memory/regions.h"
#include "transport/link_quota.h"
#include "transport/nic.h"

namespace keel {

namespace memory {
class Cache;
}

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

// Where a peer may read or write directly, as it travels in packets.
struct RemoteBuffer {
  uint64_t address = 0;
  uint64_t key = 0;

  explicit operator bool() const { return address != 0; }
  RemoteBuffer operator+(size_t offset) const { return {address + offset, key}; }
};

enum class Access { read, write };

// A part of the application's memory, with the `desc` that its call came with.
struct LocalBuffer {
  std::byte* data = nullptr;
  size_t size = 0;
  memory::Desc desc = memory::Desc::none;
  // The target of a peer's put, which the application may watch or unmap at any time.
  bool is_exposed = false;

  Range range() const { return Range::of(data, size); }
};

// Opens a local buffer to one peer until it is released.
struct RemoteKey {
  RemoteBuffer buffer;
  void* handle = nullptr;

  explicit operator bool() const { return static_cast<bool>(buffer); }
};

// How a direct read or write went. `started` is followed by LinkOwner::direct_finished, unless
// the link goes down first. After `refused` the bytes must travel in packets.
enum class Direct { finished, started, refused };

// How an RMA that the peer's device serves alone has begun. `started` is followed by
// LinkOwner::one_sided_finished, unless the link goes down first.
enum class OneSided { started, later, refused };

// How it has ended.
enum class OneSidedEnd {
  done,
  // Neither has had any effect: the peer's device refused it, or one that was ahead of it.
  refused,
  dropped,
  // No answer came, or none that can be trusted. A put may have landed.
  doubtful,
};

// Whether a link has let go of a buffer. After `later`, it or the transfer's end will come with no
// help from the peer's application. After `never`, only that help or the link's end would do.
enum class LetGo { done, later, never };

// How a large payload reaches its sink: in packets, by direct access, or with the sink reading
// one half while the source writes the other.
enum class CopyMethod : uint8_t { pipelined, direct, split };

// What a large payload is for. The sink would make a direct copy, except for an RMA read.
enum class Transfer : uint8_t { message, rma_write, rma_read };

struct CopyPlan {
  CopyMethod method = CopyMethod::pipelined;
  Transfer transfer = Transfer::message;
  // The source believes that it has sent these very bytes before.
  bool is_repeat = false;
  // The link sets `started` if it wants to hear how the plan went.
  std::optional<Nanos> started;
  // When the sink had read its half of a split.
  std::optional<Nanos> half_read;
};

// What is known of a peer that cannot be reached.
enum class Fate : uint8_t {
  // It died, broke the protocol or is cut off.
  failed,
  // It closed its endpoint in good order.
  closed,
  // We never met, and it is not where one that died would leave a trace. It has closed, or it lives
  // in a container of its own.
  absent,
  // It is not there, and left no sign of how it went.
  unknown,
};

// From Transport::connect: this transport does not lead to the peer, though the next one may.
struct Unreachable : Error {
  Unreachable(const Error& cause, Fate peer_fate) : Error(cause), fate(peer_fate) {}
  Fate fate;
};

struct LinkCaps {
  // The largest payload of a packet, and of a message that is sent before it is matched.
  uint32_t packet_limit = 0;
  uint32_t eager_limit = 0;
  // Whether `read` may work. It can change.
  bool direct_read = false;
  // Direct access is a copy by this processor, and is over when the call returns. Packets then
  // compete with it, and a sink can read what a busy source has not sent. Otherwise a device
  // does it, and it always wins.
  bool direct_needs_cpu = false;
  // If set, a long eager message is cut to this size, so that its reader can copy one fragment
  // while its writer copies the next. It must leave an inject whole.
  uint32_t eager_fragment = 0;
  // A longer packet may still be in this process after `commit`, until Link::has_left says not.
  uint32_t prompt_limit = UINT32_MAX;
  // Well above the time in which a peer that polls gives a sign of life. It is set from the start.
  Nanos nudge_patience = 100 * kMicrosecond;
  // The eager limit for memory that the application has pinned, if that is lower.
  uint32_t pinned_eager_limit = UINT32_MAX;
  // Whether `access` may work.
  bool one_sided = false;
  // Whether either end may close it to make room for another.
  bool can_suspend = false;
  // Direct access uses registrations, which may outlast the pages that they were made for.
  bool keeps_pages = false;

  bool spares_copy(size_t size, memory::Desc desc) const {
    return size > pinned_eager_limit && memory::may_be_pinned(desc);
  }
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
  // Copies part of `data` to somewhere in that room, in the way that suits it.
  virtual void fill(std::byte* payload, const IoList& data, size_t offset,
                    size_t size) const noexcept {
    data.copy_out(offset, payload, size);
  }
  virtual void commit(const PacketHeader& header, size_t size, Urgency urgency) noexcept = 0;

  // May send a packet of an eager message in a faster way than those three. The payload is free
  // again when it returns. Returns false, having sent nothing, if it has none.
  virtual bool offer(const PacketHeader& /*header*/, const IoList& /*message*/, Range /*part*/,
                     Urgency /*urgency*/) noexcept {
    return false;
  }

  // A packet has reached the peer once `arrived` has caught up with `sent` as it was after it.
  // The defaults are for a link whose packets arrive as they are committed.
  virtual uint64_t sent() const noexcept { return 0; }
  virtual uint64_t arrived() const noexcept { return 0; }
  // Whether the packets up to that count will arrive even if this process never polls again.
  virtual bool has_left(uint64_t /*count*/) const noexcept { return true; }
  // Whether all has arrived and will outlive this process. If not, the link will find out when.
  virtual bool settle() noexcept { return true; }

  // Direct access. The defaults are for a link that has none. A packet is delivered only after
  // the writes that were started before it.
  virtual RemoteKey make_rkey(LocalBuffer /*buffer*/, Access /*access*/) noexcept { return {}; }
  virtual void release_rkey(const RemoteKey& /*rkey*/) noexcept {}
  // Whether a key that the peer has keeps that pinned region in use.
  virtual bool holds(memory::Desc /*desc*/) const noexcept { return false; }
  // A transfer has shown that the buffer's registration may have old pages.
  virtual void distrust(LocalBuffer /*buffer*/) noexcept {}
  // Between `reserve` and `commit`: with that packet we are done with a key of the peer's. The
  // last packet of every transfer must say so, since a link may rely on it to end the key.
  virtual void return_rkey(RemoteBuffer /*buffer*/) noexcept {}
  // For a key that admits a read: the reader's application hears if the read fails, so it does no
  // harm that bytes which change after a failure may still reach its buffer.
  virtual void allow_lending(const RemoteKey& /*rkey*/) noexcept {}
  // For a key that admits a write: takes it back, unless the peer has begun to use it.
  virtual bool recall(const RemoteKey& /*rkey*/) noexcept { return false; }
  // Whether the peer has finished that write, if the link can tell without a packet.
  virtual bool was_written(const RemoteKey& /*rkey*/) const noexcept { return false; }
  // For a transfer whose peer is silent: ends all use of the buffer behind the key, if there is
  // one, and by the direct read or write of the request, if there is one. Both still end as usual.
  virtual LetGo let_go(const RemoteKey& rkey, const void* request) noexcept {
    return rkey ? LetGo::never : request != nullptr ? LetGo::later : LetGo::done;
  }
  virtual Direct read(LocalBuffer /*to*/, RemoteBuffer /*from*/, void* /*request*/) noexcept {
    return Direct::refused;
  }
  virtual Direct write(LocalBuffer /*from*/, RemoteBuffer /*to*/, void* /*request*/) noexcept {
    return Direct::refused;
  }
  // Whether `access` may take that key now.
  virtual bool can_access(uint64_t /*key*/) const noexcept { return false; }
  // An RMA on a region of the peer's, by the application's own address and key. Reads and writes
  // keep their order among themselves, except that a write may pass a read, and none with packets.
  virtual OneSided access(Access /*access*/, LocalBuffer /*local*/, RemoteBuffer /*region*/,
                          void* /*request*/) noexcept {
    return OneSided::refused;
  }
  // Only a link whose direct access needs the CPU may choose to split. An RMA read has no `source`.
  virtual CopyPlan plan_copy(size_t /*size*/, Transfer transfer, RemoteBuffer /*source*/) noexcept {
    return {CopyMethod::direct, transfer, false, {}, {}};
  }
  virtual void copy_finished(const CopyPlan& /*plan*/, size_t /*size*/) noexcept {}

  // For asynchronous progress. The defaults are for a link that cannot wake its peer.
  // A count that changes whenever the peer has done something, other than to nudge us.
  virtual uint64_t activity() const noexcept { return 0; }
  // Whether the peer has taken every packet. Both are false if the link cannot tell.
  virtual bool has_read_all() const noexcept { return false; }
  virtual bool has_unread() const noexcept { return false; }
  // Rings one of the peer's bells. Returns false if it cannot now, or sees that there is no need.
  virtual bool nudge() noexcept { return false; }

  // Like `activity`, but it also changes while the peer takes a large transfer without a word.
  virtual uint64_t progress() const noexcept { return activity(); }
  // A count that changes with the application's traffic in either direction, and not otherwise.
  virtual uint64_t traffic() const noexcept { return activity() + sent(); }

  // For a link from Transport::introduce, which meets its other end through another link.
  // `meet` takes that end's `card`, and throws if it leads nowhere. After it, `arrived` leaves 0
  // once `test_path` has got through. The link becomes ready by `take_over`, or by a packet.
  virtual std::vector<std::byte> card() { return {}; }
  virtual void meet(std::span<const std::byte> /*card*/) {}
  virtual void test_path() noexcept {}
  virtual void take_over() noexcept {}

  // Called a few times a second. `awaited` says that operations depend on the peer.
  virtual void check_liveness(Nanos time, bool awaited) noexcept = 0;
  // The shortage that keeps it connecting, if any.
  virtual Error shortage() const noexcept { return {}; }
  // Tells the peer that this endpoint closes in good order. Returns false if it has no room yet.
  virtual bool say_goodbye() noexcept = 0;
  // The process is exiting. From now on, as far as the link can see to that, neither end uses a
  // buffer of the application's. Packets that were sent still arrive.
  virtual void drop_buffers() noexcept {}
  // Goes down without delivering what is still on its way.
  virtual void abort(Error cause) noexcept = 0;
  // Another endpoint has called from the peer's service address. That alone never ends the link.
  // It finds out whether its own peer is still there, and returns false if it knows so at once.
  virtual bool give_way() noexcept { return true; }
  // After `abort`: whether the peer can no longer write to our memory.
  virtual bool is_halted() noexcept { return true; }
  virtual PathReport describe() const = 0;

  State state = State::connecting;
  // Set once packets from the peer can arrive.
  bool is_receiving = false;
  // Both ends mean to close it, so the peer's next call only has to wait for that.
  bool is_retiring = false;
  // Set by the time the link is ready.
  LinkCaps caps;
  void* owner = nullptr;
  // The transport's counters of payload in packets.
  uint64_t& eager_bytes;
  uint64_t& pipelined_bytes;
  Address remote;
  // Why no transport earlier in the list leads to the peer.
  std::string why_chosen;
  // Why it is closing.
  Error failure;
  // It may be `closed` before that, once the peer has said goodbye.
  Fate fate = Fate::failed;

 protected:
  Link(const Address& peer, uint64_t& eager_counter, uint64_t& pipelined_counter)
      : eager_bytes(eager_counter), pipelined_bytes(pipelined_counter), remote(peer) {}
  ~Link() = default;
};

class Transport;

// The worker, as its transports see it. They call it from `connect`, `poll`, `service` and `tick`.
class LinkOwner {
 public:
  // The link that already leads to this peer, if any. Throws std::bad_alloc.
  virtual Link* link_to(const Address& remote) = 0;
  // A server knows a client that has a socket address by that, and the client states it. Whether
  // the transport must first see who answers there.
  virtual bool doubts_address(const Address& caller) noexcept = 0;
  // Offers a link that a peer opened, just after `link_to`. False if that peer has been given up.
  virtual bool adopt(Transport& transport, Link& link) noexcept = 0;
  // The link's `remote` is now the peer's full address, even if it began as a service.
  virtual void identified(Link& link) noexcept = 0;
  // It can now take packets. Not needed before `connect` has returned it, but allowed.
  virtual void link_ready(Link& link) noexcept = 0;
  // Returns false if there is no memory for the packet. The link must offer it again later, and
  // before any that follows it.
  virtual bool deliver(Link& link, const Packet& packet) noexcept = 0;
  // A packet waits for more, or else for the next poll. The application may make neither call.
  virtual void holds_back(Link& link) noexcept = 0;
  virtual void direct_finished(void* request) noexcept = 0;
  // They end in the order in which they began.
  virtual void one_sided_finished(void* request, OneSidedEnd end) noexcept = 0;
  // From then on, the application's buffers may be gone.
  virtual bool is_closing() const noexcept = 0;
  // Whether peers' RMA must be counted, which no device can do.
  virtual bool counts_remote_access() noexcept = 0;
  // A peer's call has to wait for a shortage of ours. Repeated at each tick while that is so.
  virtual void cannot_accept(const Error& cause) noexcept = 0;
  // The transport's quota has more room, or more callers.
  virtual void quota_changed() noexcept = 0;
  // All that arrived has been delivered, and the link is halted. It is destroyed when this
  // returns. One that failed by a shortage before it was receiving is opened again later.
  virtual void link_down(Link& link) noexcept = 0;

 protected:
  ~LinkOwner() = default;
};

// What an endpoint has to do with RMA that a device serves alone.
struct OneSidedRoles {
  bool initiator = false;
  bool target = false;
};

struct TransportContext {
  const Settings& settings;
  // Each transport adds its flag and its IP addresses as it opens. One that listens at a port takes
  // the address's, or sets it if that is 0. With Address::kNamed, it is the endpoint's service.
  Address& self;
  // Whether the application chose that port, so that no other will do.
  bool is_port_fixed;
  // Unless the family is AF_UNSPEC, peers know the endpoint by one such socket address. If the
  // application has chosen its IP address, the endpoint listens there alone.
  int family;
  Ip only_ip;
  OneSidedRoles one_sided;
  const AuthKey& auth_key;
  Clock clock;
  Stats& stats;
  // For the descriptors that call for `service`.
  EventSet& events;
  // The same, for those that a peer's nudge or handshake makes readable, and ordinary traffic does
  // not. They also wake the thread of asynchronous progress.
  EventSet& bells;
  LinkOwner& owner;
};

class Transport {
 public:
  Transport() = default;
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  virtual ~Transport() = default;

  // Why the addresses alone rule out a link to this peer, or nothing.
  virtual std::string_view obstacle(const Address& peer) const noexcept = 0;
  // The link may still be connecting. Throws Unreachable, or an error that ends the search.
  virtual Link& connect(const Address& peer) = 0;
  // Null if it can have any number of links.
  virtual const LinkQuota* quota() const noexcept { return nullptr; }
  // Whether a later transport's link can carry its handshake, where `connect` does not lead.
  virtual bool takes_introductions() const noexcept { return false; }
  // A link for that. It needs a vacancy in the quota. Throws.
  virtual Link& introduce(const Address& /*peer*/) { throw Error(FI_ENOSYS); }

  // One that has no links, and takes calls in `service`, may say no until it has one.
  virtual bool needs_polls() const noexcept { return true; }
  // Delivers what has arrived. Returns how much happened.
  virtual unsigned poll() noexcept = 0;
  // The next poll must not leave out what a tight loop looks at only now and then.
  virtual void hurry() noexcept {}
  // What the last poll cost beyond a glance at memory, in such glances.
  virtual unsigned extra_poll_cost() const noexcept { return 0; }
  // Handles what the descriptors have to say.
  virtual void service() noexcept = 0;
  // Once per clock tick while the application polls.
  virtual void tick() noexcept = 0;
  // Whether `tick` has work that no descriptor will announce.
  virtual bool needs_ticks() const noexcept = 0;

  // Before sleeping, the worker asks for wake-ups, polls once more, and then asks `can_sleep`.
  virtual void request_wakeups() noexcept = 0;
  virtual bool can_sleep() noexcept { return true; }
  // Whether a poll would find work of which no descriptor will tell a sleeping thread.
  virtual bool has_packets() const noexcept { return false; }

  // For fi_ext_keel.h. Returns false unless the transport measures copy methods.
  virtual bool describe_copy(size_t /*size*/, fi_keel_copy_choice& /*choice*/) const noexcept {
    return false;
  }
};

// What the endpoints of a domain share of a transport, such as an open device.
class Driver {
 public:
  Driver() = default;
  Driver(const Driver&) = delete;
  Driver& operator=(const Driver&) = delete;
  virtual ~Driver() = default;

  // For messages, as in "the peer could not use shared memory".
  virtual const char* title() const = 0;
  // Null if the domain cannot use this transport, and then `absence` says why. Throws
  // FI_EADDRINUSE if the service is taken.
  virtual std::unique_ptr<Transport> open(const TransportContext& context) = 0;
  virtual std::string absence() const { return {}; }
  // Whether the node has a device for it, which makes a later transport news to the user.
  virtual bool has_device() const { return false; }
  // Whether its links begin only by introduction; and whether its own are allowed only for that.
  virtual bool needs_introductions() const { return false; }
  virtual bool only_introduces() const { return false; }
  // The registration cache, if the transport registers memory.
  virtual memory::Cache* cache() { return nullptr; }
  // What it counts itself, apart from that cache. Any thread may ask.
  virtual Stats counters() { return {}; }

  // For a region whose pages stay in place. Sets its `desc` if the device will use them, and, if
  // `wants_key` and the device can serve peers alone, its `key`.
  virtual void pin(memory::Region& /*region*/, bool /*wants_key*/) {}
  // Returns false, and must be called again, while a transfer keeps the device's key alive.
  virtual bool unpin(const memory::Region& /*region*/, memory::Unpin /*what*/) noexcept {
    return true;
  }
  // Peers' RMA is to go through the protocols from now on, once their keys fail.
  virtual void stop_serving_alone() noexcept {}
};

struct DriverContext {
  const Settings& settings;
  // The source address that the application asked for: its `ip` and `port` may be set.
  Address source;
};

// Every transport of this build, the fastest first. Throws if the settings cannot be met.
std::vector<std::unique_ptr<Driver>> open_drivers(const DriverContext& context);
// The NIC that they would use now, if any.
std::optional<Nic> find_nic(const DriverContext& context);

}  // namespace keel
