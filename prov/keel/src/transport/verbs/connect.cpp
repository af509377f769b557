// How links begin. librdmacm finds the route and carries the hellos; the queue pairs are ours.
//
// A handshake needs the progress of both applications, and either may compute for hours, whereas
// the kernel gives up on it. So an attempt that has lasted too long is dropped and made anew, for
// as long as the peer's kernel answers.
#include "base/log.h"
#include "base/shortage.h"
#include "transport/verbs/transport.h"

namespace keel::verbs {
namespace {

constexpr int kResolveTimeoutMs = 5000;
// 7 would mean for ever on some devices.
constexpr uint8_t kTransportRetries = 6;
// Here 7 does mean for ever: a receiver that is slow or stopped is not dead.
constexpr uint8_t kReceiverNotReadyRetries = 7;
constexpr int kMostReadsInFlight = 16;
constexpr Nanos kCrossedPatience = 2 * kSecond;
// The connection manager's reason for a rejection by the listening process itself.
constexpr int kRejectedByConsumer = 28;
// The peer's kernel still remembers an earlier connection with our queue pair's number.
constexpr int kRejectedAsStale = 10;
// Address and route queries time out now and then while a large job starts.
constexpr unsigned kMostRetries = 2;
constexpr Nanos kRetryDelay = 100 * kMillisecond;
// Enough for the kernel to send a request twice. Both times double with each restart, but stay
// well below the 17 minutes for which an accepting kernel waits for us.
constexpr Nanos kAttemptTime = 5 * kSecond;
constexpr uint8_t kMostDoublings = 6;
// An acceptance is withdrawn only this long after its requester has stopped trusting it.
constexpr Nanos kAcceptanceMargin = 2 * kSecond;
constexpr unsigned kMostKnocks = 7;
// So many links get their queue pairs for RMA at once, and never need the peer's process for it.
// The others get them at first use, which keeps a large job from tripling its queue pairs.
constexpr size_t kMostEarlyChannels = 16;
// Nothing can listen there, so a kernel refuses at once, whatever its processes are doing.
constexpr uint16_t kKnockPort = 0;
// The management queue pair's, which no connection has.
constexpr uint32_t kKnockQueuePair = 1;

// The event is acknowledged first, because destroying an id waits for that.
struct CopiedEvent {
  explicit CopiedEvent(rdma_cm_event* original) : event(*original) {
    rdma_conn_param& connection = event.param.conn;
    if (connection.private_data != nullptr) {
      std::memcpy(data, connection.private_data, connection.private_data_len);
      connection.private_data = data;
    }
    rdma_ack_cm_event(original);
  }

  rdma_cm_event event;
  std::byte data[UINT8_MAX];
};

Hello hello_in(const rdma_cm_event& event) {
  return Hello::parse(event.param.conn.private_data, event.param.conn.private_data_len);
}

// The kernel itself refuses in a process's name when its backlog is full or it drops an attempt.
bool has_no_hello(const rdma_cm_event& event) {
  const auto* data = static_cast<const std::byte*>(event.param.conn.private_data);
  return data == nullptr || event.param.conn.private_data_len == 0 || data[0] == std::byte{0};
}

Error explain(Refusal refusal) {
  switch (refusal) {
    case Refusal::wrong_key:
      return {FI_EKEYREJECTED, "the peer refused us: the auth_key differs"};
    case Refusal::wrong_endpoint:
      return {FI_ECONNREFUSED, "the peer has closed, and another endpoint has its port"};
    case Refusal::no_descriptors:
      return {FI_EMFILE, "the peer has no file descriptor for a connection"};
    case Refusal::no_memory:
      return {FI_ENOMEM,
              "the peer cannot set up a connection; check its memlock limit (ulimit -l)"};
    default:
      return {FI_ECONNABORTED, "the peer refused us; its log says why"};
  }
}

Refusal refusal_for(const Error& error) {
  if (error.code() == FI_EKEYREJECTED) return Refusal::wrong_key;
  if (error.code() == EMFILE || error.code() == ENFILE) return Refusal::no_descriptors;
  return is_shortage(error) ? Refusal::no_memory : Refusal::malformed;
}

}  // namespace

Hello Transport::own_hello(uint64_t to, Refusal refusal) const {
  Hello hello;
  hello.flags = context_.self.flags;
  hello.port = context_.self.port;
  hello.refusal = refusal;
  hello.from = context_.self.id;
  hello.node = context_.self.node;
  hello.to = to;
  if (refusal == Refusal::none) {
    hello.auth_key = context_.auth_key;
    hello.packet_limit = queues_->packet_limit();
    hello.serves_alone = context_.one_sided.target ? 1 : 0;
  }
  return hello;
}

rdma_conn_param Transport::parameters(const Link& link, const Hello& hello) const {
  rdma_conn_param wanted{};
  wanted.private_data = &hello;
  wanted.private_data_len = sizeof hello;
  wanted.responder_resources =
      static_cast<uint8_t>(std::min(device_.limits().max_qp_rd_atom, kMostReadsInFlight));
  wanted.initiator_depth =
      static_cast<uint8_t>(std::min(device_.limits().max_qp_init_rd_atom, kMostReadsInFlight));
  wanted.retry_count = kTransportRetries;
  wanted.rnr_retry_count = kReceiverNotReadyRetries;
  wanted.srq = 1;
  wanted.qp_num = link.queue_pair_->qp_num;
  return wanted;
}

keel::Link& Transport::connect(const Address& peer) {
  Link& link = new_link(peer);
  try {
    resolve(link);
  } catch (...) {
    destroy(link);
    const Error error = current_error();
    if (is_shortage(error)) throw;
    throw Unreachable(error, Fate::failed);
  }
  return link;
}

void Transport::resolve(Link& link) {
  link.open_queue_pair();
  const Ip& own_ip = device_.port().ip;
  // RDMA has no loopback interface, so "localhost" means our own port.
  sockaddr_storage from = own_ip.with_port(0);
  sockaddr_storage to = (link.remote.ip.is_relative() ? own_ip : link.remote.ip)
                            .with_port(link.knocks_ ? kKnockPort : link.remote.port);
  link.phase_ = Link::Phase::resolving;
  link.id_ = create_id(*channel_, &link);
  checked(rdma_resolve_addr(link.id_.get(), reinterpret_cast<sockaddr*>(&from),
                            reinterpret_cast<sockaddr*>(&to), kResolveTimeoutMs),
          format("reach %s from %s", link.remote.ip.text().c_str(), device_.port().text().c_str())
              .c_str());
}

void Transport::read_connection_events() {
  for (rdma_cm_event* original = nullptr; rdma_get_cm_event(channel_.get(), &original) == 0;) {
    const CopiedEvent copy(original);
    if (copy.event.event == RDMA_CM_EVENT_CONNECT_REQUEST) {
      on_request(copy.event);
      continue;
    }
    auto* link = static_cast<Link*>(copy.event.id->context);
    if (link == nullptr || link->state == Link::State::closing) continue;
    try {
      on_connection_event(*link, copy.event);
    } catch (...) {
      close(*link, current_error());
    }
  }
}

void Transport::on_connection_event(Link& link, const rdma_cm_event& event) {
  switch (event.event) {
    case RDMA_CM_EVENT_ADDR_RESOLVED:
      checked(rdma_resolve_route(link.id_.get(), kResolveTimeoutMs), "find a route to the peer");
      return;
    case RDMA_CM_EVENT_ROUTE_RESOLVED:
      return request(link);
    case RDMA_CM_EVENT_CONNECT_RESPONSE:
      return on_accepted(link, event);
    case RDMA_CM_EVENT_ESTABLISHED:
      return established(link);
    case RDMA_CM_EVENT_REJECTED:
      return on_rejected(link, event);
    case RDMA_CM_EVENT_UNREACHABLE:
      if (link.state == Link::State::connecting) return on_silence(link);
      [[fallthrough]];
    case RDMA_CM_EVENT_DISCONNECTED:
      throw Error(FI_ECONNRESET, "the peer closed its endpoint, or its process has ended");
    case RDMA_CM_EVENT_ADDR_CHANGE:
    case RDMA_CM_EVENT_TIMEWAIT_EXIT:
      return;
    case RDMA_CM_EVENT_ADDR_ERROR:
    case RDMA_CM_EVENT_ROUTE_ERROR:
      if (link.retries_++ < kMostRetries) return postpone(link, kRetryDelay);
      [[fallthrough]];
    default:
      throw Error(FI_EHOSTUNREACH,
                  format("cannot reach %s from %s: %s (%s); FI_KEEL_IFACE chooses another port",
                         link.remote.ip.text().c_str(), device_.port().text().c_str(),
                         rdma_event_str(event.event), errno_text(std::abs(event.status)).c_str()));
  }
}

void Transport::request(Link& link) {
  Hello hello = link.knocks_ ? Hello() : own_hello(link.remote.id, Refusal::none);
  hello.restarts = link.restarts_;
  rdma_conn_param wanted = parameters(link, hello);
  if (link.knocks_) wanted.qp_num = kKnockQueuePair;
  checked(rdma_connect(link.id_.get(), &wanted), "connect to the peer");
  link.phase_ = Link::Phase::requested;
  link.deadline_ = coarse_now() + (link.knocks_ ? kAttemptTime : kAttemptTime << link.restarts_);
  timed_.push_back(link);
}

void Transport::postpone(Link& link, Nanos delay) {
  link.id_.reset();
  link.phase_ = Link::Phase::postponed;
  link.deadline_ = coarse_now() + delay;
  link.unsettled_.unlink();
  timed_.push_back(link);
}

// Nothing has been sent on the queue pair, but the peer may remember its number.
void Transport::start_over(Link& link) {
  postpone(link, kRetryDelay << link.restarts_);
  link.restarts_ = std::min<uint8_t>(link.restarts_ + 1, kMostDoublings);
  ++context_.stats.verbs_handshake_restarts;
  link.retries_ = 0;
  link.knocks_ = false;
  link.replace_queue_pair();
}

void Transport::on_silence(Link& link) {
  if (std::exchange(link.knocks_, true) && ++link.retries_ >= kMostKnocks)
    throw Error(FI_EHOSTUNREACH,
                format("cannot reach %s from %s: its device does not answer; FI_KEEL_IFACE chooses "
                       "another port",
                       link.remote.ip.text().c_str(), device_.port().text().c_str()));
  postpone(link, 0);
  link.replace_queue_pair();
}

void Transport::on_deadline(Link& link) {
  if (link.phase_ == Link::Phase::postponed) return resolve(link);
  // We may have been stopped since the events were read, and the requester be sending by now.
  if (link.phase_ == Link::Phase::accepted && !std::exchange(link.is_overdue_, true)) {
    link.deadline_ = coarse_now() + kRetryDelay;
    return timed_.push_back(link);
  }
  on_silence(link);
}

void Transport::check_deadlines() {
  const Nanos time = coarse_now();
  for (auto each = timed_.begin(); each != timed_.end();) {
    Link& link = *each++;
    if (time <= link.deadline_) continue;
    link.unsettled_.unlink();
    try {
      on_deadline(link);
    } catch (...) {
      close(link, current_error());
    }
  }
}

// After the deadline the peer may withdraw, and the first packets would then be lost.
void Transport::on_accepted(Link& link, const rdma_cm_event& event) {
  if (coarse_now() > link.deadline_) return start_over(link);
  const Hello hello = hello_in(event);
  try {
    greeted(link, hello);
    checked(rdma_establish(link.id_.get()), "establish the connection");
  } catch (const Error& error) {
    // EINVAL is how the kernel says that the peer has withdrawn since it accepted.
    if (error.code() == FI_EINVAL || coarse_now() > link.deadline_) return start_over(link);
    throw;
  }
  established(link);
}

void Transport::on_rejected(Link& link, const rdma_cm_event& event) {
  // Behind a bare service number there may be another program, which would refuse for ever.
  const bool was_dropped =
      link.phase_ == Link::Phase::accepted ||
      (event.status == kRejectedByConsumer && has_no_hello(event) && link.remote.id != 0);
  if (link.state == Link::State::connecting && (link.knocks_ || was_dropped))
    return start_over(link);
  if (event.status == kRejectedAsStale && link.phase_ == Link::Phase::requested &&
      link.retries_++ < kMostRetries) {
    link.replace_queue_pair();
    return postpone(link, kRetryDelay);
  }
  if (event.status != kRejectedByConsumer || link.phase_ != Link::Phase::requested)
    throw Error(FI_ECONNREFUSED, format("nothing listens at %s port %u: the peer has closed",
                                        link.remote.ip.text().c_str(), link.remote.port));
  const Refusal refusal = hello_in(event).refusal;
  if (refusal == Refusal::busy) return postpone(link, kRetryDelay);
  if (refusal != Refusal::crossed) throw explain(refusal);
  // The peer's own request is on its way. If it never comes, ask again.
  postpone(link, kCrossedPatience);
}

void Transport::on_request(const rdma_cm_event& event) {
  Handle<rdma_cm_id> id(event.id);
  Refusal refusal = Refusal::malformed;
  try {
    refusal = admit(id, event);
  } catch (...) {
    const Error error = current_error();
    refusal = refusal_for(error);
    // The caller of a shortage keeps trying, and is the one to report it if it lasts.
    log::write(is_shortage(error) ? log::Level::info : log::Level::warn, [&] {
      const std::string caller = id ? Ip::of(*rdma_get_peer_addr(id.get())).text() : "a peer";
      return "refused a connection from " + caller + ": " + error.what();
    });
  }
  if (!id) return;
  const Hello hello = own_hello(0, refusal);
  rdma_reject(id.get(), &hello, sizeof hello);
}

// Takes over the id unless the request is refused.
Refusal Transport::admit(Handle<rdma_cm_id>& id, const rdma_cm_event& event) {
  const Hello hello = hello_in(event);
  if (hello.refusal != Refusal::none) throw Error(FI_EINVAL, "the peer's hello is malformed");
  if (!hello.auth_key.matches(context_.auth_key))
    throw Error(FI_EKEYREJECTED, "the auth_key differs");
  if (hello.to != 0 && hello.to != context_.self.id) return Refusal::wrong_endpoint;
  open_queues();

  const Address peer = hello.sender(Ip::of(*rdma_get_peer_addr(id.get())));
  keel::Link* known = context_.owner.link_to(peer);
  auto* link = dynamic_cast<Link*>(known);
  if (known != nullptr && known->state == Link::State::closing) return Refusal::busy;
  // We have turned to a later transport, and the peer will follow when our call reaches it.
  if (known != link && known->state == Link::State::connecting) return Refusal::busy;
  if (known != link) throw Error(FI_EISCONN, "it is connected already");
  // When both sides ask at once, the request of the higher id stands. A peer whose request we
  // have accepted asks again only after dropping that one.
  const bool asks_too = link != nullptr && link->phase_ <= Link::Phase::requested && !link->knocks_;
  if ((asks_too && context_.self.id > peer.id) ||
      (link != nullptr && link->phase_ == Link::Phase::established))
    return Refusal::crossed;
  if (link == nullptr) {
    link = &new_link(peer);
    if (!context_.owner.adopt(*this, *link)) {
      destroy(*link);
      throw Error(FI_ECONNABORTED, "it has been given up");
    }
  }

  link->unsettled_.unlink();
  link->id_ = std::move(id);
  link->id_->context = link;
  try {
    link->knocks_ = link->is_overdue_ = false;
    link->phase_ == Link::Phase::accepted ? link->replace_queue_pair() : link->open_queue_pair();
    greeted(*link, hello);
    const Hello reply = own_hello(peer.id, Refusal::none);
    rdma_conn_param wanted = parameters(*link, reply);
    // The event gives the requester's limits, already turned round to our point of view.
    wanted.responder_resources =
        std::min(wanted.responder_resources, event.param.conn.responder_resources);
    wanted.initiator_depth = std::min(wanted.initiator_depth, event.param.conn.initiator_depth);
    checked(rdma_accept(link->id_.get(), &wanted), "accept the connection");
    // If the requester dies now, its kernel's word of that can be lost.
    link->deadline_ = coarse_now() + (kAttemptTime << std::min(hello.restarts, kMostDoublings)) +
                      kAcceptanceMargin;
    timed_.push_back(*link);
  } catch (...) {
    abandon_acceptance(*link, current_error());
  }
  return Refusal::none;
}

void Transport::abandon_acceptance(Link& link, const Error& cause) {
  try {
    // This is how the kernel says that the request has been dropped since it came.
    if (cause.code() == FI_EINVAL) return start_over(link);
  } catch (...) {
    return close(link, current_error());
  }
  const Hello refusal = own_hello(0, refusal_for(cause));
  rdma_reject(link.id_.get(), &refusal, sizeof refusal);
  close(link, cause);
}

void Transport::greeted(Link& link, const Hello& hello) {
  if (!hello.auth_key.matches(context_.auth_key)) throw explain(Refusal::wrong_key);
  if (hello.refusal != Refusal::none) throw explain(hello.refusal);
  link.remote = hello.sender(Ip::of(*rdma_get_peer_addr(link.id_.get())));
  context_.owner.identified(link);
  link.caps.packet_limit = std::min(hello.packet_limit, queues_->packet_limit());
  link.caps.eager_limit = static_cast<uint32_t>(eager_limit_);
  if (!context_.settings.eager_limit) link.caps.pinned_eager_limit = kCachedEagerLimit;
  link.caps.one_sided = context_.one_sided.initiator && hello.serves_alone != 0;
  link.enable(*link.queue_pair_, [](ibv_qp_attr& /*wanted*/) {});
  link.phase_ = Link::Phase::accepted;
}

// The accepting side waits for this too: until then the requester cannot receive.
void Transport::established(Link& link) {
  if (link.state != Link::State::connecting) return;
  link.unsettled_.unlink();
  link.deadline_ = 0;
  link.phase_ = Link::Phase::established;
  link.state = Link::State::ready;
  link.is_receiving = true;
  // Before any packet, so a peer that has had one from us has also done its part.
  if (link.caps.one_sided && channels_opened_early_ < kMostEarlyChannels) {
    ++channels_opened_early_;
    if (RmaChannel* channel = link.rma_channel()) channel->open();
  }
  context_.owner.link_ready(link);
  ++context_.stats.peers_connected;
  log::info([&] { return "peer " + link.remote.text() + ": verbs: " + link.reason(); });
}

}  // namespace keel::verbs
