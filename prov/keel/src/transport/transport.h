// What a transport is, by what it can do.
//
// A Driver serves a domain, a Transport an endpoint, and a Link one peer of that endpoint.
// Transports and links are used under their worker's lock. Calls marked noexcept cope with a lack
// of memory themselves, by declining now or trying again later.
#pragma once

#include <rdma/fi_ext_keel.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/address.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/event_set.h"
#include "base/settings.h"
#include "base/stats.h"
#include "memory/regions.h"
#include "transport/link.h"
#include "transport/link_quota.h"
#include "transport/nic.h"
#include "transport/refusal.h"

namespace keel {

namespace memory {
class Cache;
}

// From Transport::connect: this transport does not lead to the peer, though the next one may.
struct Unreachable : Error {
  Unreachable(const Error& cause, Fate peer_fate) : Error(cause), fate(peer_fate) {}
  Fate fate;
};

// What the earlier links to a peer have left for the next.
struct LinkHistory {
  // Counts the links that have come up at the initiator. It goes in the handshake, and tells the
  // other side that a link which it still has is dead. It is 0 only before the first link.
  uint8_t generation = 0;
  // Link::reached_at of an earlier link. A refusal from that address comes from the peer's own
  // host.
  Ip reached_at;
  // The peer's Transport::spare_ip.
  Ip spare_ip;
  // The number of our latest rail.
  uint8_t last_rail = 0;
  // Intent::has_other_way for the next attempt, which then gives up sooner on a silent host.
  bool has_other_way = false;
};

// What an initiator's handshake says of the link that it wants.
struct Intent {
  // See LinkHistory::generation.
  uint8_t generation = 0;
  // If not 0, the link is a rail: it takes no packets, and only its initiator reads on it.
  uint8_t rail = 0;
  // A later transport can stand in, so an acceptor that has no room need not make any.
  bool has_other_way = false;
};

// A network that is slower than another by this factor is not used as a rail beside it.
constexpr unsigned kFarSlower = 8;

struct RailAddress {
  Ip ip;
  Ip netmask;
  // It may reach addresses outside its subnet.
  bool may_be_routed = false;
};

struct RailRequest {
  // Unset for another stream beside the ordered link.
  Ip from;
  Ip to;
  uint8_t number = 0;
};

// What becomes of an incoming connection, once the peer has proved who it is.
struct Admission {
  enum Verdict : uint8_t {
    // The transport makes a link, and offers it to LinkOwner::adopt.
    accept,
    // The connection has crossed `own`, our attempt on the same transport. The transport decides
    // which of the two stays.
    crossed,
    // An earlier link has to go down first.
    wait,
    // The peer has a link, which is being probed.
    connected,
    no_rail,
    // There is no room, and the peer is to use a later transport (Intent::has_other_way).
    full,
  };
  Verdict verdict;
  Link* own = nullptr;
};

// A question from keel-info at an endpoint's port is as long as the first message of a handshake.
// One byte tells the two apart.
constexpr size_t kQuestionSize = 88;
constexpr size_t kQuestionTypeOffset = 4;
constexpr uint8_t kQuestionType = 0x80;

class Transport;

// The worker, as its transports see it. They call it from `connect`, `poll`, `handle_events` and
// `tick`.
class LinkOwner {
 public:
  // Throws std::bad_alloc.
  virtual Admission admit(Transport& transport, const Address& initiator, Intent intent) = 0;
  // Whether the transport must first check who answers at the initiator's socket address. A server
  // identifies a client by that address, but has only the client's word for it.
  virtual bool must_verify_address(const Address& initiator) noexcept = 0;
  // Offers a link that a peer opened, just after `admit`. False if that peer has been given up.
  virtual bool adopt(Transport& transport, Link& link) noexcept = 0;
  // The link's `remote` is now the peer's full address, even if it began as a service.
  virtual void identified(Link& link) noexcept = 0;
  // The link can now take packets. Not needed before `connect` has returned the link, but allowed.
  virtual void link_ready(Link& link) noexcept = 0;
  // Returns how many packets were taken. The link must offer the rest again later, and before any
  // that follow, unless it has been aborted meanwhile.
  virtual size_t deliver(Link& link, std::span<const Packet> packets) noexcept = 0;
  // The link holds a packet back until the next send or poll, and the application may make neither
  // call.
  virtual void holds_back(Link& link) noexcept = 0;
  virtual void direct_finished(Link& link, void* request) noexcept = 0;
  // One-sided operations end in the order in which they began.
  virtual void one_sided_finished(void* request, OneSidedEnd end) noexcept = 0;
  // For a put that is under way when its link begins to close.
  virtual void one_sided_in_doubt(void* request, RmaDoubt doubt) noexcept = 0;
  // The number of peers, as far as the application has said by now.
  virtual size_t expected_peers() const noexcept = 0;
  // Once the endpoint is closing, the application's buffers may be gone.
  virtual bool is_closing() const noexcept = 0;
  // Whether peers' RMA must be counted, which no device can do.
  virtual bool counts_remote_access() noexcept = 0;
  // An incoming connection has to wait for a shortage of ours. Repeated at each tick while the
  // shortage lasts.
  virtual void note_shortage(const Error& cause) noexcept = 0;
  // Takes a question from keel-info. Takes over `socket` too, unless it refuses or throws.
  virtual Refusal take_question(std::span<const std::byte> question, UniqueFd& socket) = 0;
  // The transport's quota has more room, or more initiators that wait.
  virtual void quota_changed() noexcept = 0;
  // All that arrived has been delivered, and the link is halted. The link is destroyed when this
  // returns. A link that failed by a shortage before it was receiving is opened again later.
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
  // Each transport adds its flag and its IP addresses as it opens. A transport that listens uses
  // `self.port`, or sets it if it is 0. With Address::kNamed, that port is the endpoint's service.
  Address& self;
  // Whether the application chose `self.port`, so that no other will do.
  bool is_port_fixed;
  // Unless this is AF_UNSPEC, peers know the endpoint by one socket address of this family.
  int family;
  // If the application has chosen an IP address, the endpoint listens there alone.
  Ip only_ip;
  OneSidedRoles one_sided;
  const AuthKey& auth_key;
  Clock clock;
  Stats& stats;
  // For the descriptors that call for `handle_events`.
  EventSet& events;
  // Like `events`, for descriptors that a peer's nudge or handshake makes readable, and ordinary
  // traffic does not. They also wake the thread of asynchronous progress.
  EventSet& urgent_events;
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
  virtual Link& connect(const Address& peer, const LinkHistory& history) = 0;
  // Why an attempt is likely to meet silence, or nothing. A later transport then goes first, and an
  // upgrade tries this transport meanwhile.
  virtual std::string_view expected_silence(const Address& /*peer*/) const noexcept { return {}; }
  // A peer reports that its own `expected_silence` applies to this transport.
  virtual void note_peers_silence() noexcept {}
  // Whether it can spare a link for a peer that an earlier transport has no room for.
  virtual bool takes_overflow() const noexcept { return true; }
  // The largest packet that its links take, if they can break. Otherwise 0.
  virtual uint32_t replay_limit() const noexcept { return 0; }
  bool can_break() const noexcept { return replay_limit() != 0; }
  // Where this transport listens, if Address has no room to say so. Peers learn it from the hello.
  virtual Ip spare_ip() const noexcept { return {}; }
  // Null if it can have any number of links.
  virtual const LinkQuota* quota() const noexcept { return nullptr; }
  // Whether this transport's handshake can go through a later transport's link, for peers that
  // `connect` cannot reach.
  virtual bool takes_introductions() const noexcept { return false; }
  // Makes a link whose handshake goes through another link. Needs a vacancy in the quota. Throws.
  virtual Link& introduce(const Address& /*peer*/) { throw Error(FI_ENOSYS); }

  // This transport's addresses that can carry rails beside `ordered`, which may be a link of any
  // transport. The best come first.
  virtual std::vector<RailAddress> rail_addresses(const Link& /*ordered*/) const { return {}; }
  // Opens a rail. Returns and throws as `connect` does.
  virtual Link& connect_rail(const Address& /*peer*/, const RailRequest& /*request*/) {
    throw Error(FI_ENOSYS);
  }

  // A transport that accepts peers in `handle_events` may return false while it has no links.
  virtual bool needs_polls() const noexcept { return true; }
  // Delivers what has arrived. Returns how much happened.
  virtual unsigned poll() noexcept = 0;
  // After a poll that found nothing: whether the next few polls may call `looks_idle` alone. If
  // `looks_idle` returns false, a full poll follows.
  virtual bool allows_quick_polls() const noexcept { return false; }
  virtual bool looks_idle() noexcept { return false; }
  // Makes the next poll include the checks that a tight loop makes only now and then.
  virtual void hurry() noexcept {}
  // What the last poll cost beyond a quick poll, in units of a quick poll, which only reads memory.
  virtual unsigned extra_poll_cost() const noexcept { return 0; }
  // Handles the descriptors that are readable.
  virtual void handle_events() noexcept = 0;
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
  // Whether the node has a device for this transport. If so, the user is told when a later
  // transport is used instead.
  virtual bool has_device() const { return false; }
  // Whether this transport's links begin only by introduction.
  virtual bool needs_introductions() const { return false; }
  // Whether this transport's links may be used only to carry another transport's introductions.
  virtual bool only_introduces() const { return false; }
  virtual bool has_only_rails() const { return false; }
  // The registration cache, if the transport registers memory.
  virtual memory::Cache* cache() { return nullptr; }
  // The driver's own counters, without those of `cache`. Any thread may ask.
  virtual Stats counters() { return {}; }

  // For a region whose pages stay in place. Sets its `desc` if the device will use the pages. Sets
  // its `key` too if `wants_key` and the device can serve peers alone.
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
// The NIC that `open_drivers` would choose now, if any.
std::optional<Nic> find_nic(const DriverContext& context);

}  // namespace keel
