// Accepting connections. An initiator may have filled its ring and ended before we look, so a hello
// stays in its socket until its link is complete. A shortage of ours only makes it wait there.
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>

#include "base/log.h"
#include "base/shortage.h"
#include "base/unix_socket.h"
#include "transport/shm/memfd.h"
#include "transport/shm/transport.h"

namespace keel::shm {
namespace {

constexpr size_t kMostSilentInitiators = 96;

// In a user namespace, all unmapped users look alike, but only its owner may change a file.
bool is_same_user(const Pending& pending, const UniqueFd& peer_file) {
  return is_surely_own_user(pending.uid) ||
         (pending.uid == geteuid() && fchmod(peer_file.get(), 0600) == 0);
}

}  // namespace

// Accepts one connection at a time, or those that wait would hold the descriptors that the oldest
// needs for its hello.
void Transport::accept_pending() noexcept {
  accept_shortage_ = {};
  if (!bootstrap_) return;
  try {
    for (auto pending = pending_.begin(); pending != pending_.end();)
      pending = take_pending(*pending) ? pending_.erase(pending) : std::next(pending);
    for (std::list<Pending> next(1); bootstrap_->accept(next.front()); next.resize(1)) {
      pending_.splice(pending_.end(), next);
      if (take_pending(pending_.back())) pending_.pop_back();
      if (pending_.size() <= kMostSilentInitiators) continue;
      // Too many initiators have sent nothing, so the oldest is shut out. A real one connects
      // again.
      shutdown(pending_.front().socket.get(), SHUT_RD);
      if (take_pending(pending_.front())) pending_.pop_front();
    }
  } catch (...) {
    accept_shortage_ = current_error();
    context_.owner.note_shortage(accept_shortage_);
  }
}

// Returns whether the handshake is over. A wake-up is a connection without a hello. Throws for a
// shortage.
bool Transport::take_pending(Pending& pending) {
  try {
    if (!pending.verdict) {
      Greeting greeting;
      const Receipt receipt = peek_hello(pending.socket.get(), greeting);
      if (receipt != Receipt::arrived) return receipt == Receipt::closed;
      if (greeting.challenge) {
        if (answer_challenge(pending, *greeting.challenge)) return false;
        pending.verdict = Refusal::busy;
      } else {
        if (!admit(pending, greeting)) return false;
        pending.verdict = Refusal::none;
      }
    }
  } catch (const Error& error) {
    if (is_shortage(error)) throw;
    log::warn(
        [&] { return format("refused an initiator with PID %d: %s", pending.pid, error.what()); });
    pending.verdict = current_refusal();
  }
  send_answer(pending.socket.get(), {context_.self.without_secret(), *pending.verdict});
  return true;
}

// The hello will follow on this connection, which therefore stays open. Returns false if another is
// open for that reason already, and too few descriptors would be left to receive a hello.
bool Transport::answer_challenge(Pending& pending, const Challenge& challenge) const {
  const Address& self = context_.self;
  if (!context_.auth_key.present()) throw Refused(Refusal::wrong_key);
  if (challenge.to == 0 ? !self.has(Address::kNamed) : challenge.to != self.id)
    throw Error(FI_ECONNABORTED, "it meant another endpoint");
  if (std::ranges::any_of(pending_, &Pending::has_proof) &&
      !has_spare_descriptors(pending.socket.get(), kDescriptorsToAnswer - 1))
    return false;
  const ProofKey key = key_for_accepting(challenge.credential, challenge.from.id);
  fill_randomly(pending.nonce);
  send_answer(pending.socket.get(), {self.without_secret(),
                                     Refusal::none,
                                     {},
                                     challenge.proof(key, self, pending.route),
                                     pending.nonce});
  pending.has_proof = true;
  return true;
}

ProofKey Transport::key_for_accepting(Credential credential, uint64_t initiator_id) const {
  if (credential == Credential::token) return ProofKey::of_token(token_.load(), context_.auth_key);
  const std::optional<ProofKey> key =
      ProofKey::for_accepting(context_.self, context_.auth_key, credential, initiator_id);
  if (!key) throw Refused(Refusal::no_secret);
  return *key;
}

// Throws unless the initiator proves itself. Only another user can have captured a hello to replay
// it, so only another user's hello must follow a challenge.
void Transport::authenticate(const Pending& pending, const Greeting& greeting) const {
  const Hello& hello = greeting.hello;
  if (hello.to != 0 && hello.to != context_.self.id)
    throw Error(FI_ECONNABORTED, "it meant another endpoint");
  if (!key_for_accepting(hello.credential, hello.from.id).proves(hello, pending.nonce))
    throw Refused(Refusal::wrong_key);
  if (Address::id_for(hello.claim) != hello.from.id) throw Refused(Refusal::not_its_address);
  if (is_same_user(pending, greeting.ring)) return;
  if (!pending.has_proof) throw Refused(Refusal::other_user);
  if (context_.owner.must_verify_address(hello.from) &&
      (hello.from.node != context_.self.node ||
       Bootstrap::is_anothers_service(hello.from.port, pending.uid)))
    throw Refused(Refusal::not_its_address);
}

// Returns false if the connection must wait.
bool Transport::admit(const Pending& pending, const Greeting& greeting) {
  const Hello& hello = greeting.hello;
  Mapping ring = map_peer_memory(greeting.ring.get(), sizeof(RingSegment));
  Mapping segment;
  Mapping bounce;
  Link* link = nullptr;
  try {
    authenticate(pending, greeting);
    segment = map_peer_memory(greeting.shared.get(), sizeof(SharedSegment));
    if (greeting.bounce) bounce = map_peer_memory(greeting.bounce.get(), kBounceBytes);
    link = link_for(pending, hello);
  } catch (const Error& error) {
    // An initiator that waits for no answer learns of the refusal from its ring.
    if (!is_shortage(error) && !hello.from.has(Address::kKeyed) && hello.to != 0)
      ring.as<RingSegment>()->attention.store(RingSegment::kReaderGone);
    throw;
  }
  if (link == nullptr) return false;
  link->remote = hello.from;
  link->peer_doorbell_ = &segment.as<SharedSegment>()->doorbell;
  link->in_ =
      RingReader(ring.as<RingSegment>(),
                 greeting.bounce ? bounce.as<std::byte>() : segment.as<SharedSegment>()->bounce);
  link->bounce_memory_ = std::move(bounce);
  link->peer_token_ = hello.token;
  link->in_memory_ = std::move(ring);
  link->segment_memory_ = std::move(segment);
  attach_inbound(*link, hello, pending.pid);
  if (link->state == Link::State::connecting) retry_hello(*link);
  return true;
}

// Null while a link that the initiator has released is still here.
Link* Transport::link_for(const Pending& pending, const Hello& hello) {
  const Admission admission = context_.owner.admit(*this, hello.from, {});
  if (admission.verdict == Admission::wait) return nullptr;
  if (admission.verdict == Admission::connected) throw Error(FI_EISCONN, "it is connected already");
  if (auto* link = static_cast<Link*>(admission.own)) {
    // We have connected to a service, which may have restarted before or since this hello was sent.
    if (link->remote.id != 0 || !(link->has_connected() || link->state == Link::State::closing))
      return link;
    await_answer(*link);
    const bool is_acceptor =
        link->remote.id != 0
            ? link->remote.id == hello.from.id
            : link->state != Link::State::closing &&
                  bootstrap_->presence(hello.from.id, pending.route) == Presence::listening;
    return is_acceptor ? link : nullptr;
  }
  Link& link = new_link(hello.from);
  if (!context_.owner.adopt(*this, link)) {
    destroy(link);
    throw peer_is_given_up();
  }
  link.route_ = pending.route;
  connecting_.push_back(link);
  return &link;
}

void Transport::attach_inbound(Link& link, const Hello& hello, pid_t pid) noexcept {
  link.is_receiving = true;
  link.memory_.examine(facts_, hello, pid);
  link.caps.direct_read = link.memory_.allowed();
  if (RingSegment* out = link.out_.segment()) {
    out->can_single_copy.store(link.memory_.allowed() ? 1 : 0);
    out->knows_doorbell.store(1);
  }
  start_polling(link);
  ++context_.stats.peers_connected;
  log::info([&] { return "peer " + link.remote.text() + ": shared memory: " + link.reason(); });
}

}  // namespace keel::shm
