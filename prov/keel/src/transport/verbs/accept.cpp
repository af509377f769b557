// Accepting peers' requests. A request that needs a queue pair waits here while its worker makes
// room.
#include "base/hash.h"
#include "base/log.h"
#include "base/shortage.h"
#include "transport/verbs/transport.h"

namespace keel::verbs {
namespace {

// An acceptance is withdrawn only this long after its requester has stopped trusting it.
constexpr Nanos kAcceptanceMargin = 2 * kSecond;
// Further initiators are told to try again.
constexpr size_t kMostPending = 1024;
// Beyond this the oldest challenge is forgotten, and its initiator begins again.
constexpr size_t kMostChallenges = 4096;
// How long `break_standstill` waits before it withdraws a request, plus a random time of up to as
// much again.
constexpr Nanos kStandstillPatience = 50 * kMillisecond;

}  // namespace

void Transport::listen() {
  Handle<rdma_cm_id> id = create_id(nullptr);
  const Ip& ip = device_.port().ip;
  sockaddr_storage address = ip.with_port(context_.self.port);
  checked(rdma_bind_addr(id.get(), reinterpret_cast<sockaddr*>(&address)),
          format("bind to %s port %u", ip.text().c_str(), context_.self.port).c_str());
  checked(rdma_listen(id.get(), SOMAXCONN), "listen for RDMA connections");
  listener_ = std::move(id);
}

void Transport::open_listener() {
  channel_ = open_channel();
  listen();
  set_nonblocking(channel_->fd);
  context_.urgent_events.add(channel_->fd);
  if (role_.is_spare) return;
  context_.self.flags |= Address::kVerbs;
  context_.self.port = ntohs(rdma_get_src_port(listener_.get()));
  // Callers take a loopback address for that port's.
  context_.self.ip = context_.only_ip != Ip() && context_.only_ip.is_relative() ? context_.only_ip
                                                                                : device_.port().ip;
}

void Transport::on_request(const CmEvent& event) {
  Pending pending{Handle<rdma_cm_id>(event.id), event};
  has_news_ = true;
  try {
    if (pending_.size() < kMostPending) return pending_.push_back(std::move(pending));
  } catch (const std::bad_alloc&) {
    // It is refused.
  }
  reject(event.id, Refusal::busy);
}

void Transport::reject(rdma_cm_id* request, Refusal why) {
  const Hello hello = own_hello(nullptr, why);
  rdma_reject(request, &hello, sizeof hello);
}

void Transport::accept_pending() {
  has_news_ = false;
  if (!pending_.empty() && budget_.quota.is_our_turn()) context_.owner.quota_changed();
  pending_.remove_if([this](Pending& pending) { return answer(pending); });
  budget_.quota.waiting =
      static_cast<size_t>(std::ranges::count_if(pending_, &Pending::needs_room));
  context_.owner.quota_changed();
}

bool Transport::answer(Pending& pending) {
  std::optional<Refusal> refusal;
  try {
    refusal = admit(pending);
  } catch (...) {
    const Error error = current_error();
    refusal = current_refusal();
    // After a shortage of ours the initiator keeps trying, and reports the shortage if it lasts.
    log::write(
        is_shortage(error) || refusal == Refusal::closing ? log::Level::info : log::Level::warn,
        [&] {
          return "refused a connection from " +
                 Ip::of(*rdma_get_peer_addr(pending.id.get())).text() + ": " + error.what();
        });
  }
  if (!refusal) return false;
  if (*refusal == Refusal::none || *refusal == Refusal::challenge) return true;
  reject(pending.id.get(), *refusal);
  return true;
}

// Throws if the initiator's proof is wrong. Returns Refusal::challenge once it has sent a
// challenge.
Refusal Transport::authenticate(Pending& pending) {
  const Hello hello = pending.event.hello();
  if (hello.refusal != Refusal::none) throw Hello::malformed();
  if (hello.to != 0 && hello.to != static_cast<uint32_t>(context_.self.id))
    return Refusal::wrong_endpoint;
  const std::optional<ProofKey> key = ProofKey::for_accepting(context_.self, context_.auth_key,
                                                              hello.credential, hello.sender_id());
  if (!key) throw Refused(Refusal::no_secret);
  if (hello.answers_challenge != 0) {
    const auto challenge = challenges_.find(hello.nonce);
    if (challenge == challenges_.end()) return Refusal::busy;
    if (!key->proves(hello, challenge->second)) throw Refused(Refusal::wrong_key);
    challenges_.erase(challenge);
    hello.check_limits();
    pending.key = key;
    pending.peer = hello.sender(Ip::of(*rdma_get_peer_addr(pending.id.get())));
    return Refusal::none;
  }
  if (!key->proves(hello)) throw Refused(Refusal::wrong_key);
  // The challenge holds our id, so no other endpoint's challenge is the same.
  Hello challenge = own_hello(nullptr, Refusal::challenge);
  challenge.nonce = ++challenges_made_;
  challenge.proof = key->proof_of(challenge, hello.proof);
  challenges_.emplace(challenge.nonce, challenge.proof);
  if (challenges_.size() > kMostChallenges) challenges_.erase(challenges_.begin());
  rdma_reject(pending.id.get(), &challenge, sizeof challenge);
  return Refusal::challenge;
}

// Returns nothing if the request has to wait. Takes over `pending.id`, unless the request is
// refused or this throws.
std::optional<Refusal> Transport::admit(Pending& pending) {
  if (!pending.key) {
    if (const Refusal refusal = authenticate(pending); refusal != Refusal::none) return refusal;
    if (context_.owner.must_verify_address(pending.peer)) begin_address_check(pending);
  }
  if (pending.check) return {};
  if (pending.verdict_on_address == Refusal::busy) return Refusal::busy;
  if (pending.verdict_on_address == Refusal::not_its_address)
    throw Refused(Refusal::not_its_address);
  open_queues();

  const Address& peer = pending.peer;
  const Intent intent = pending.event.hello().intent();
  if (intent.rail != 0 ? !role_.has_rails : !role_.is_ordered) return Refusal::no_rail;
  const Admission admission = context_.owner.admit(*this, peer, intent);
  if (admission.verdict == Admission::no_rail) return Refusal::no_rail;
  if (admission.verdict == Admission::full) return Refusal::full;
  auto* link = static_cast<Link*>(admission.own);
  pending.needs_room = admission.verdict == Admission::accept;
  if (admission.verdict == Admission::connected) return Refusal::busy;
  if (admission.verdict == Admission::wait ||
      (link != nullptr && (link->state == Link::State::closing || link->infos_)))
    return {};
  // When both sides ask at once, the request of the higher id stands. A peer whose request we
  // have accepted asks again only after dropping that one.
  const bool asks_too =
      link != nullptr && link->phase_ <= Link::Phase::requested && !link->is_probe_;
  if (asks_too && context_.self.id > peer.id) return Refusal::crossed;
  const std::optional<Refusal> lacks_room =
      role_.is_spare ? std::optional(Refusal::no_memory) : std::nullopt;
  if (link == nullptr) {
    if (!budget_.quota.has_vacancy()) return lacks_room;
    link = &new_link(peer);
    link->rail = intent.rail;
    try {
      link->open_queue_pair();
      if (!context_.owner.adopt(*this, *link))
        context_.owner.is_closing() ? throw Refused(Refusal::closing) : throw peer_is_given_up();
    } catch (...) {
      destroy(*link);
      if (!budget_.quota.has_vacancy()) return lacks_room;
      throw;
    }
    ++budget_.quota.accepted_in_a_row;
  }

  link->transition_hook_.unlink();
  link->id_ = std::move(pending.id);
  link->id_->context = link;
  try {
    accept(*link, pending, pending.event.hello());
  } catch (...) {
    abandon_acceptance(*link, current_error(), current_refusal());
  }
  return Refusal::none;
}

void Transport::accept(Link& link, const Pending& pending, const Hello& hello) {
  const CmEvent& event = pending.event;
  link.has_accepted_ = true;
  link.challenge_.reset();
  link.is_probe_ = link.is_overdue_ = false;
  // Our own request may still be with the peer's kernel. That kernel would take a second mention of
  // the queue pair for a stale connection, and refuse or end the new connection.
  if (link.phase_ == Link::Phase::requested || link.phase_ == Link::Phase::accepted)
    link.replace_queue_pair();
  // Whatever fails from here on, the queue pair has been used.
  link.phase_ = Link::Phase::accepted;
  take_hello(link, hello);
  Hello reply = own_hello(&link, Refusal::none);
  reply.proof = pending.key->proof_of(reply, hello.proof);
  rdma_conn_param wanted = parameters(link, reply);
  wanted.responder_resources = std::min(wanted.responder_resources, event.peer.responder_resources);
  wanted.initiator_depth = std::min(wanted.initiator_depth, event.peer.initiator_depth);
  checked(rdma_accept(link.id_.get(), &wanted), "accept the connection");
  // If the requester dies now, its kernel's rejection can be lost, so the acceptance has a
  // deadline.
  link.deadline_ = context_.clock.coarse_now() +
                   (kAttemptTime << std::min(hello.restarts, kMostDoublings)) + kAcceptanceMargin;
  timed_.push_back(link);
}

void Transport::abandon_acceptance(Link& link, const Error& cause, Refusal why) {
  try {
    // EINVAL is how the kernel says that the request has been dropped since it came.
    if (cause.code() == FI_EINVAL) return start_over(link);
  } catch (...) {
    return close(link, current_error());
  }
  reject(link.id_.get(), why);
  close(link, cause);
}

// The quota keeps room for initiators, unless its limit has just fallen. Then each endpoint of a
// ring may be connecting to the next with all its queue pairs, and one must withdraw.
void Transport::break_standstill(Nanos time) {
  const LinkQuota& quota = budget_.quota;
  if (quota.waiting == 0 || quota.connecting < quota.used) return standstill_ends_.reset();
  if (!standstill_ends_)
    standstill_ends_ =
        time + kStandstillPatience + static_cast<Nanos>(random_id() % kStandstillPatience);
  if (time < *standstill_ends_) return;
  standstill_ends_.reset();
  const auto own = std::ranges::find_if(links_, [](const Link& link) {
    return link.state == Link::State::connecting && link.phase_ < Link::Phase::accepted &&
           !link.infos_;
  });
  if (own != links_.end()) close(*own, {FI_ENOMEM, "the device has too few queue pairs left"});
}

}  // namespace keel::verbs
