// What a transport is, by what it can do.
//
// A Driver serves a domain, a Transport an endpoint, and a Link one peer of that endpoint. The
// last two are used under their worker's lock. Calls marked noexcept cope with a lack of memory
// themselves, by declining now or trying again later.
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
  // other side that a link which it still has is dead. It is 0 only before the first.
  uint8_t generation = 0;
  // As in Link. A refusal from there is the peer's own host's.
  Ip reached_at;
  // The peer's Transport::spare_ip.
  Ip spare_ip;
  // The number of our latest rail.
  uint8_t last_rail = 0;
  // As in Intent, for the next attempt. That then waits less long for a silent host.
  bool has_other_way = false;
};

// What an initiator's handshake says of the link that it wants.
struct Intent {
  // As in LinkHistory.
  uint8_t generation = 0;
  // If not 0, the link is a rail: it takes no packets, and only its initiator reads on it.
  uint8_t rail = 0;
  // A later transport can stand in, so an acceptor that has no room need not make any.
  bool has_other_way = false;
};

// A network that is slower than another by this factor is no rail beside that.
constexpr unsigned kFarSlower = 8;

struct RailAddress {
  Ip ip;
  Ip netmask;
  // It may reach addresses outside its subnet.
  bool may_be_routed = false;
};

struct RailRequest {
  // The first is unset for another stream beside the ordered link.
  Ip from;
  Ip to;
  uint8_t number = 0;
};

// What becomes of an incoming connection, once the peer has proved who it is.
struct Admission {
  enum Verdict : uint8_t {
    // The transport makes a link, and offers it to LinkOwner::adopt.
    accept,
    // It has crossed `own`, an attempt of ours on the same transport, which settles between the
    // two.
    crossed,
    // An earlier link has to go down first.
    wait,
    // The peer has a link, which is being probed.
    connected,
    no_rail,
    // There is no room, and the peer is to come by its other way.
    full,
  };
  Verdict verdict;
  Link* own = nullptr;
};

// What keel-info asks at an endpoint's port is as long as the first message of a handshake, and is
// told from that by one byte.
constexpr size_t kQuestionSize = 88;
constexpr size_t kQuestionMarkOffset = 4;
constexpr uint8_t kQuestionMark = 0x80;

class Transport;

// The worker, as its transports see it. They call it from `connect`, `poll`, `service` and `tick`.
class LinkOwner {
 public:
  // Throws std::bad_alloc.
  virtual Admission admit(Transport& transport, const Address& initiator, Intent intent) = 0;
  // A server knows a client that has a socket address by that, and the client states it. Whether
  // the transport must first see who answers there.
  virtual bool doubts_address(const Address& initiator) noexcept = 0;
  // Offers a link that a peer opened, just after `admit`. False if that peer has been given up.
  virtual bool adopt(Transport& transport, Link& link) noexcept = 0;
  // The link's `remote` is now the peer's full address, even if it began as a service.
  virtual void identified(Link& link) noexcept = 0;
  // It can now take packets. Not needed before `connect` has returned it, but allowed.
  virtual void link_ready(Link& link) noexcept = 0;
  // Returns how many it has taken. The link must offer the rest again later, and before any that
  // follow, unless it has been aborted meanwhile.
  virtual size_t deliver(Link& link, std::span<const Packet> packets) noexcept = 0;
  // A packet waits for more, or else for the next poll. The application may make neither call.
  virtual void holds_back(Link& link) noexcept = 0;
  virtual void direct_finished(Link& link, void* request) noexcept = 0;
  // They end in the order in which they began.
  virtual void one_sided_finished(void* request, OneSidedEnd end) noexcept = 0;
  // For a put that is under way when its link begins to close.
  virtual void one_sided_in_doubt(void* request, RmaDoubt doubt) noexcept = 0;
  // As far as the application has said by now.
  virtual size_t expected_peers() const noexcept = 0;
  // From then on, the application's buffers may be gone.
  virtual bool is_closing() const noexcept = 0;
  // Whether peers' RMA must be counted, which no device can do.
  virtual bool counts_remote_access() noexcept = 0;
  // An incoming connection has to wait for a shortage of ours. Repeated at each tick while that is
  // so.
  virtual void cannot_accept(const Error& cause) noexcept = 0;
  // Takes the socket too, unless it refuses or throws.
  virtual Refusal take_question(std::span<const std::byte> question, UniqueFd& socket) = 0;
  // The transport's quota has more room, or more initiators that wait.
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
  // upgrade tries this one meanwhile.
  virtual std::string_view doubt(const Address& /*peer*/) const noexcept { return {}; }
  // A peer has such a doubt.
  virtual void share_doubt() noexcept {}
  // Whether it can spare a link for a peer that an earlier transport has no room for.
  virtual bool takes_overflow() const noexcept { return true; }
  // The largest packet that its links take, if they can break. Otherwise 0.
  virtual uint32_t replay_limit() const noexcept { return 0; }
  // Where it listens, if an address has no room to say so. Peers learn it from the hello.
  virtual Ip spare_ip() const noexcept { return {}; }
  // Null if it can have any number of links.
  virtual const LinkQuota* quota() const noexcept { return nullptr; }
  // Whether a later transport's link can carry its handshake, where `connect` does not lead.
  virtual bool takes_introductions() const noexcept { return false; }
  // A link for that. It needs a vacancy in the quota. Throws.
  virtual Link& introduce(const Address& /*peer*/) { throw Error(FI_ENOSYS); }

  // Its addresses that can carry rails beside that link, of any transport. The best come first.
  virtual std::vector<RailAddress> rail_addresses(const Link& /*ordered*/) const { return {}; }
  // As `connect`.
  virtual Link& connect_rail(const Address& /*peer*/, const RailRequest& /*request*/) {
    throw Error(FI_ENOSYS);
  }

  // One that has no links, and accepts peers in `service`, may say no until it has one.
  virtual bool needs_polls() const noexcept { return true; }
  // Delivers what has arrived. Returns how much happened.
  virtual unsigned poll() noexcept = 0;
  // After a poll that found nothing: whether the next few may be `looks_idle` alone. If that says
  // no, a poll follows.
  virtual bool allows_quick_polls() const noexcept { return false; }
  virtual bool looks_idle() noexcept { return false; }
  // The next poll must not leave out what a tight loop looks at only now and then.
  virtual void hurry() noexcept {}
  // What the last poll cost beyond a quick poll, which only reads memory, in such polls.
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
  virtual bool has_only_rails() const { return false; }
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
