// Connecting to a peer. librdmacm finds the route and carries the hellos; the queue pairs are ours.
//
// A handshake needs the progress of both applications, and either may compute for hours, whereas
// the kernel gives up on it. So an attempt that has lasted too long is dropped and made anew, for
// as long as the peer's kernel answers. Failures with no such answer count against a deadline.
#include "base/hash.h"
#include "base/log.h"
#include "base/retry.h"
#include "base/shortage.h"
#include "transport/verbs/transport.h"

namespace keel::verbs {
namespace {

constexpr Nanos kCrossedPatience = 500 * kMillisecond;
constexpr Nanos kProbeTime = 750 * kMillisecond;
// Where another transport can stand in, a request and two probes, or two searches for the address,
// find a host silent in 1.6 s.
constexpr Nanos kHurriedAttemptTime = 700 * kMillisecond;
constexpr Nanos kHurriedProbeTime = 400 * kMillisecond;
constexpr int kHurriedResolveTimeoutMs = 800;
// The deadline may have passed while we were computing, so one failure is never enough.
constexpr unsigned kFewestFailures = 2;
constexpr Nanos kOverdueGrace = 100 * kMillisecond;
// Nothing can listen there, so a kernel refuses at once, whatever its processes are doing.
constexpr uint16_t kProbePort = 0;

// These errors come from the host's own routing tables, so another try would meet them again.
bool has_no_route(int code) {
  return code == ENODEV || code == ENETUNREACH || code == EADDRNOTAVAIL;
}

}  // namespace

std::string_view Transport::obstacle(const Address& peer) const noexcept {
  return !role_.is_ordered            ? "that RDMA port is only for rails"
         : !channel_                  ? "our InfiniBand port has no IP address"
         : !peer.has(Address::kVerbs) ? "the peer has no RDMA device, or no IP address on it"
                                      : "";
}

// On InfiniBand the traffic class goes into the path query, whose answer has the service level.
Handle<rdma_cm_id> Transport::create_id(Link* link) {
  Handle<rdma_cm_id> id = verbs::create_id(*channel_, link);
  if (std::optional<uint8_t> chosen = context_.settings.traffic_class)
    checked(rdma_set_option(id.get(), RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &*chosen, sizeof *chosen),
            "apply FI_KEEL_TRAFFIC_CLASS");
  return id;
}

// `link` is null for a refusal, a challenge or an address check.
Hello Transport::own_hello(const Link* link, Refusal refusal) const {
  Hello hello;
  hello.flags = context_.self.flags;
  hello.port = context_.self.port;
  hello.refusal = refusal;
  hello.from = context_.self.id;
  hello.node = static_cast<uint32_t>(context_.self.node);
  if (link != nullptr) {
    hello.to = static_cast<uint32_t>(link->remote.id);
    hello.packet_limit = queues_->packet_limit();
    hello.serves_alone = context_.one_sided.target ? 1 : 0;
    hello.credits = static_cast<uint8_t>(link->inbox_->window.size());
  }
  return hello;
}

rdma_conn_param Transport::parameters(const Link& link, const Hello& hello) const {
  rdma_conn_param wanted{};
  wanted.private_data = &hello;
  wanted.private_data_len = sizeof hello;
  wanted.responder_resources =
      static_cast<uint8_t>(std::min<int>(device_.limits().max_qp_rd_atom, kMostReadsInFlight));
  wanted.initiator_depth =
      static_cast<uint8_t>(std::min<int>(device_.limits().max_qp_init_rd_atom, kMostReadsInFlight));
  wanted.retry_count = kTransportRetries;
  wanted.rnr_retry_count = kReceiverNotReadyRetries;
  wanted.srq = device_.has_shared_queues() ? 1 : 0;
  wanted.qp_num = link.queue_pair_->qp_num;
  return wanted;
}

keel::Link& Transport::connect(const Address& peer, const LinkHistory& history) {
  if (role_.is_spare && history.spare_ip == Ip())
    throw Unreachable({FI_EHOSTUNREACH, "no second RDMA port of the peer's is known"},
                      Fate::unknown);
  if (const char* fault = device_.fault())
    throw Unreachable({FI_EHOSTUNREACH, fault}, Fate::cut_off);
  budget_.quota.accepted_in_a_row = 0;
  Link& link = new_link(peer);
  if (role_.is_spare) link.remote.ip = history.spare_ip;
  link.generation_ = history.generation;
  link.has_other_way_ = history.has_other_way;
  try {
    resolve(link);
  } catch (...) {
    destroy(link);
    const Error error = current_error();
    if (is_shortage(error) && !role_.is_spare) throw;
    if (role_.is_spare) throw Unreachable({FI_EHOSTUNREACH, error.what()}, Fate::cut_off);
    throw Unreachable(error, error.code() == FI_EHOSTUNREACH ? Fate::cut_off : Fate::failed);
  }
  return link;
}

std::vector<RailAddress> Transport::rail_addresses(const keel::Link& ordered) const {
  const auto* link = dynamic_cast<const Link*>(&ordered);
  if (!role_.has_rails || link == nullptr || &link->transport_ == this) return {};
  const Port& first = link->transport_.device_.port();
  return {{device_.port().ip, device_.port().netmask,
           !is_in_subnet(link->remote.ip, first.ip, first.netmask)}};
}

keel::Link& Transport::connect_rail(const Address& peer, const RailRequest& request) {
  Link& link = new_link(peer);
  link.remote.ip = request.to;
  link.rail = request.number;
  try {
    resolve(link);
  } catch (...) {
    destroy(link);
    throw;
  }
  return link;
}

void Transport::resolve(Link& link) {
  link.open_queue_pair();
  const Ip& own_ip = device_.port().ip;
  // RDMA has no loopback interface, so "localhost" means one of our ports.
  sockaddr_storage from = own_ip.with_port(0);
  sockaddr_storage to = (link.remote.ip.is_relative() ? device_.servers_ip : link.remote.ip)
                            .with_port(link.is_probe_ ? kProbePort : link.remote.port);
  link.phase_ = Link::Phase::resolving;
  link.id_ = create_id(&link);
  if (rdma_resolve_addr(link.id_.get(), reinterpret_cast<sockaddr*>(&from),
                        reinterpret_cast<sockaddr*>(&to),
                        link.has_other_way_ ? kHurriedResolveTimeoutMs : kResolveTimeoutMs) == 0)
    return;
  const int code = errno;
  if (has_no_route(code)) link.give_up_at_ = 0;
  if (has_no_route(code) || code == ETIMEDOUT || code == EBUSY)
    return on_failure(link, errno_text(code));
  throw system_error(
      format("reach %s from %s", link.remote.ip.text().c_str(), device_.port().text().c_str())
          .c_str(),
      code);
}

void Transport::read_connection_events() {
  for (rdma_cm_event* original = nullptr; rdma_get_cm_event(channel_.get(), &original) == 0;) {
    const CmEvent event(original);
    if (event.type == RDMA_CM_EVENT_CONNECT_REQUEST) {
      on_request(event);
      continue;
    }
    if (event.id == listener_.get()) {
      on_listener_event(event.type);
      continue;
    }
    auto* link = static_cast<Link*>(event.id->context);
    for (Pending& pending : pending_)
      if (pending.check.get() == event.id) continue_address_check(pending, event);
    // An initiator that had to wait has withdrawn.
    if (link == nullptr && pending_.remove_if([&](const Pending& pending) {
          return pending.id.get() == event.id;
        }) != 0)
      has_news_ = true;
    if (link == nullptr || link->state == Link::State::closing) continue;
    try {
      on_connection_event(*link, event);
    } catch (...) {
      close(*link, current_error());
    }
  }
}

void Transport::on_connection_event(Link& link, const CmEvent& event) {
  switch (event.type) {
    case RDMA_CM_EVENT_ADDR_RESOLVED:
      if (rdma_resolve_route(link.id_.get(), kResolveTimeoutMs) != 0)
        on_failure(link, system_error("find a route").text());
      return;
    case RDMA_CM_EVENT_ROUTE_RESOLVED:
      return request(link);
    case RDMA_CM_EVENT_CONNECT_RESPONSE:
      return on_accepted(link, event);
    case RDMA_CM_EVENT_ESTABLISHED:
      return link.test_path();
    case RDMA_CM_EVENT_REJECTED:
      return on_rejected(link, event);
    case RDMA_CM_EVENT_UNREACHABLE:
      if (!link.is_up()) return on_silence(link);
      [[fallthrough]];
    case RDMA_CM_EVENT_DISCONNECTED:
      if (link.phase_ == Link::Phase::testing) throw failed_test();
      throw Error(FI_ECONNRESET, "the peer's host closed the RDMA connection with no goodbye");
    case RDMA_CM_EVENT_ADDR_CHANGE:
      link.probe();
      return;
    case RDMA_CM_EVENT_TIMEWAIT_EXIT:
      return;
    default:
      const int code = std::abs(event.status);
      if (has_no_route(code) || event.type == RDMA_CM_EVENT_DEVICE_REMOVAL || link.is_up()) {
        link.failures_ = kFewestFailures;
        link.give_up_at_ = 0;
      }
      on_failure(link, format("%s (%s)", rdma_event_str(event.type), errno_text(code).c_str()));
  }
}

void Transport::request(Link& link) {
  Hello hello;
  if (link.has_accepted_ && link.rail != 0)
    throw Error(FI_EAGAIN, "the rail is the peer's to open");
  if (!link.is_probe_) {
    const ProofKey key = ProofKey::for_connecting(link.remote, context_.auth_key);
    // The peer's hello brought no secret, so we cannot connect back here. The worker connects again
    // if it has the peer's secret and needs a link.
    if (link.has_accepted_ && key.credential() == Credential::none &&
        !link.remote.has(Address::kNamed))
      throw Error(FI_EAGAIN, "the peer has not finished its handshake");
    hello = own_hello(&link, Refusal::none);
    hello.restarts = link.restarts_;
    hello.is_rail = link.rail != 0 ? 1 : 0;
    hello.generation = link.rail != 0 ? link.rail : link.generation_;
    hello.has_other_way = link.has_other_way_ ? 1 : 0;
    hello.credential = key.credential();
    link.awaits_challenge_ = !link.challenge_;
    hello.answers_challenge = link.challenge_ ? 1 : 0;
    if (link.challenge_) hello.from = context_.self.claim();
    hello.nonce = std::exchange(link.challenge_, {}).value_or(random_id());
    link.last_proof_ = hello.proof =
        key.proof_of(hello, link.awaits_challenge_ ? Digest() : link.last_proof_);
  }
  rdma_conn_param wanted = parameters(link, hello);
  if (link.is_probe_) wanted.qp_num = kManagementQueuePair;
  if (rdma_connect(link.id_.get(), &wanted) != 0)
    return on_failure(link, system_error("send a request").text());
  link.phase_ = Link::Phase::requested;
  const bool is_hurried =
      link.has_other_way_ && link.restarts_ == 0 && hello.answers_challenge == 0;
  link.deadline_ =
      context_.clock.coarse_now() +
      (link.is_probe_ ? (is_hurried ? kHurriedProbeTime : kProbeTime)
                      : (is_hurried ? kHurriedAttemptTime : kAttemptTime << link.restarts_));
  timed_.push_back(link);
}

void Transport::postpone(Link& link, Nanos delay) {
  // Nothing has been sent on the queue pair, but the peer may remember its number.
  const bool was_named = link.phase_ >= Link::Phase::requested && !link.is_probe_;
  link.id_.reset();
  link.phase_ = Link::Phase::postponed;
  link.deadline_ = context_.clock.coarse_now() + delay;
  move_to(timed_, link);
  if (was_named) link.replace_queue_pair();
}

void Transport::back_off(Link& link) { postpone(link, retry_pause(link.pauses_++, random_id())); }

// The peer's host has answered, so the peer is only busy.
void Transport::start_over(Link& link) {
  link.failures_ = 0;
  link.give_up_at_ = context_.clock.coarse_now() + context_.settings.connect_timeout;
  link.restarts_ = std::min<uint8_t>(link.restarts_ + 1, kMostDoublings);
  ++context_.stats.verbs_handshake_restarts;
  back_off(link);
  link.is_probe_ = false;
}

void Transport::on_failure(Link& link, const std::string& cause) {
  if (++link.failures_ >= kFewestFailures && context_.clock.coarse_now() >= link.give_up_at_) {
    note_silence(link);
    const std::string tries =
        link.give_up_at_ == 0 ? ""
                              : format(", in %u tries (FI_KEEL_CONNECT_TIMEOUT)", link.failures_);
    throw Error(FI_EHOSTUNREACH,
                format("cannot reach %s from %s%s: %s; FI_KEEL_IFACE chooses another port",
                       link.remote.ip.text().c_str(), device_.port().text().c_str(), tries.c_str(),
                       cause.c_str()));
  }
  ++context_.stats.verbs_connect_retries;
  log::debug([&] { return "peer " + link.remote.text() + ": will be tried again: " + cause; });
  back_off(link);
}

// An unanswered request counts as a failure only if the peer's kernel then ignores a probe too.
void Transport::on_silence(Link& link) {
  if (link.is_probe_) return on_failure(link, "its device does not answer");
  back_off(link);
  link.is_probe_ = true;
}

void Transport::on_deadline(Link& link) {
  if (link.phase_ == Link::Phase::postponed) return resolve(link);
  // We may have been stopped since the events were read, and the requester may be sending by now.
  if (link.phase_ == Link::Phase::accepted && !std::exchange(link.is_overdue_, true)) {
    link.deadline_ = context_.clock.coarse_now() + kOverdueGrace;
    return timed_.push_back(link);
  }
  on_silence(link);
}

void Transport::check_deadlines() {
  const Nanos time = context_.clock.coarse_now();
  for (auto each = timed_.begin(); each != timed_.end();) {
    Link& link = *each++;
    if (time <= link.deadline_) continue;
    link.transition_hook_.unlink();
    try {
      on_deadline(link);
    } catch (...) {
      close(link, current_error());
    }
  }
}

// Whoever has the peer's port now must not pass for the peer.
void Transport::verify(Link& link, const Hello& hello) const {
  if (link.awaits_challenge_ != (hello.refusal == Refusal::challenge) ||
      hello.answers_challenge != 0 ||
      !ProofKey::for_connecting(link.remote, context_.auth_key).proves(hello, link.last_proof_))
    throw Refused(Refusal::wrong_key);
  link.last_proof_ = hello.proof;
}

// After the deadline the peer may withdraw, and the first packets would then be lost.
void Transport::on_accepted(Link& link, const CmEvent& event) {
  if (context_.clock.coarse_now() > link.deadline_) return start_over(link);
  const Hello hello = event.hello();
  verify(link, hello);
  try {
    take_hello(link, hello);
    checked(rdma_establish(link.id_.get()), "establish the connection");
  } catch (const Error& error) {
    // EINVAL is how the kernel says that the peer has withdrawn since it accepted.
    if (error.code() == FI_EINVAL || context_.clock.coarse_now() > link.deadline_)
      return start_over(link);
    throw;
  }
  link.test_path();
}

void Transport::on_rejected(Link& link, const CmEvent& event) {
  if (link.is_up()) throw Error(FI_ECONNRESET, "the peer has withdrawn from the connection");
  // Behind a bare service number there may be another program, which would refuse for ever.
  const bool was_dropped =
      link.phase_ == Link::Phase::accepted ||
      (event.status == kRejectedByConsumer && !event.has_hello() && link.remote.id != 0);
  if (link.is_probe_ || was_dropped) return start_over(link);
  if (event.status == kNoListener)
    throw Error(FI_ECONNREFUSED,
                format("nothing listens at %s port %u, as when the peer has closed",
                       link.remote.ip.text().c_str(), link.remote.port));
  // Its kernel lacks something, or still remembers a connection with our queue pair's number.
  if (event.status != kRejectedByConsumer)
    return on_failure(link, format("its host rejects the request, for reason %d", event.status));
  const Hello hello = event.hello();
  const Refusal refusal = hello.refusal;
  if (refusal == Refusal::challenge) {
    verify(link, hello);
    link.challenge_ = hello.nonce;
    link.transition_hook_.unlink();
    // A kernel forgets a request as it rejects it, so the queue pair can be named again.
    return resolve(link);
  }
  if (refusal == Refusal::busy) return back_off(link);
  if (refusal == Refusal::closing) link.fate = Fate::closed;
  link.is_turned_away = refusal == Refusal::full;
  if (refusal != Refusal::crossed) throw Refused(refusal);
  // The peer's own request is on its way. If it never comes, ask again.
  postpone(link, kCrossedPatience);
}

void Transport::take_hello(Link& link, const Hello& hello) {
  if (hello.refusal != Refusal::none) throw Refused(hello.refusal);
  hello.check_limits();
  if (link.id_) {
    const Address::Secret secret = link.remote.secret;
    link.remote = hello.sender(Ip::of(*rdma_get_peer_addr(link.id_.get())));
    link.remote.secret = secret;
    context_.owner.identified(link);
  }
  if (link.remote.has(Address::kNamed)) device_.expect_strangers();
  link.credits_ = hello.credits;
  link.caps.packet_limit = std::min(hello.packet_limit, queues_->packet_limit());
  link.caps.eager_limit = static_cast<uint32_t>(eager_limit());
  // A fragment that just exceeds a multiple of the MTU would take one more packet on the wire.
  constexpr uint32_t kHeader = sizeof(PacketHeader);
  if (link.caps.packet_limit < link.caps.eager_limit)
    link.caps.eager_fragment =
        (link.caps.packet_limit + kHeader) / kLargestMtu * kLargestMtu - kHeader;
  if (!context_.settings.eager_limit) link.caps.pinned_eager_limit = kCachedEagerLimit;
  link.device_rma = context_.one_sided.initiator && hello.serves_alone != 0 ? &link : nullptr;
  link.enable(*link.queue_pair_, [](ibv_qp_attr& /*wanted*/) {});
  link.phase_ = Link::Phase::accepted;
}

}  // namespace keel::verbs
