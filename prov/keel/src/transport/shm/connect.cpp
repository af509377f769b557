// Connecting to a peer. Each side makes the ring that it writes and sends it in a hello, so two
// peers that connect to each other at the same moment have nothing to settle.
#include <unistd.h>

#include "base/shortage.h"
#include "base/unix_socket.h"
#include "transport/shm/memfd.h"
#include "transport/shm/transport.h"

namespace keel::shm {
namespace {

// Keeps descriptors free for accepting connections.
constexpr size_t kMostAwaitedAnswers = 16;
// While some hello has gone this recently, a shortage is not reported: the other hellos only wait
// for their turn.
constexpr Nanos kRecentSuccess = kSecond;

// The peer's backlog is full, or it has dropped an initiator that was slow to speak.
bool is_peer_busy(const Error& error) {
  return error.code() == EAGAIN || error.code() == EINTR || error.code() == EPIPE;
}

bool is_out_of_reach(const Error& error) {
  return error.code() == FI_ECONNREFUSED || error.code() == FI_EACCES;
}

}  // namespace

std::string_view Transport::obstacle(const Address& peer) const noexcept {
  const Address& self = context_.self;
  if (peer.id == self.id) return {};
  if (!peer.may_be_on(self.node)) return "the peer is on another node";
  if (!self.has(Address::kShm)) return "FI_KEEL_TRANSPORTS excludes shm";
  if (!peer.has(Address::kShm)) return "the peer's FI_KEEL_TRANSPORTS excludes shm";
  return {};
}

Hello Transport::own_hello(uint64_t to) const {
  return {context_.self.without_secret(),
          to,
          context_.self.claim(),
          token_.load(),
          reinterpret_cast<uintptr_t>(&token_),
          ProcessFacts::of_self(facts_.single_copy_enabled != 0)};
}

ProofKey Transport::key_for_connecting(const Link& link) const {
  if (link.peer_token_ != 0) return ProofKey::of_token(link.peer_token_, context_.auth_key);
  // A link may be written before it is answered, so the check for a secret cannot be left to the
  // acceptor.
  if (!link.remote.has_secret() && !link.remote.has(Address::kNamed))
    throw Refused(Refusal::no_secret);
  return ProofKey::for_connecting(link.remote, context_.auth_key);
}

keel::Link& Transport::connect(const Address& peer, const LinkHistory& /*history*/) {
  if (peer.id == context_.self.id) return connect_to_self();
  Link& link = new_link(peer);
  connecting_.push_back(link);
  try {
    try_hello(link);
    return link;
  } catch (const Error& error) {
    destroy(link);
    // For any other cause the peer would still choose shared memory, and we must agree.
    if (!is_out_of_reach(error)) throw;
    // A peer that has gone may have left us messages, so every waiting connection must be taken
    // first.
    accept_pending();
    if (accept_shortage_) throw Error(accept_shortage_);
    const bool has_gone = error.code() == FI_ECONNREFUSED && peer.id != 0;
    const Fate fate = has_gone ? bootstrap_->fate_of(peer.id) : Fate::failed;
    // A peer on another node never had a file here.
    throw Unreachable(error, fate != Fate::closed ? fate
                             : peer.node == 0     ? Fate::unknown
                                                  : Fate::absent);
  }
}

// One core is both ends, so the ring is always the best staging.
Link& Transport::connect_to_self() {
  Mapping ring = Mapping::anonymous(sizeof(RingSegment));
  const Hello hello = own_hello(0);
  Link& link = new_link(context_.self);
  link.out_ = RingWriter(ring.as<RingSegment>());
  link.in_ = RingReader(ring.as<RingSegment>(), bounce_.at(0));
  link.out_memory_ = std::move(ring);
  link.peer_doorbell_ = doorbell_;
  link.hello_sent_ = true;
  link.state = Link::State::ready;
  attach_inbound(link, hello, getpid());
  return link;
}

// With only a service number, or with a key that may be wrong, a packet in the ring would be
// reported as sent and then dropped. Otherwise the link is ready at once.
bool Transport::needs_answer(const Link& link) const {
  return link.remote.id == 0 || context_.auth_key.present();
}

void Transport::begin_handshake(Link& link) {
  if (needs_answer(link) && awaited_answers_ == kMostAwaitedAnswers) throw Error(EAGAIN);
  if (hello_shortage_.code() == ETOOMANYREFS) require_room_in_flight(segment_file_.get());

  // Before connecting, since the file is the first thing that a closing peer removes.
  link.has_file_ = !link.is_receiving && bootstrap_->has_file(link.remote.id);
  Pending pending = bootstrap_->connect(link.remote);
  const bool is_keyed = context_.auth_key.present();
  if (!is_keyed && pending.uid != geteuid()) throw Refused(Refusal::other_user);
  link.route_ = pending.route;
  if (is_keyed && !is_surely_own_user(pending.uid))
    return send_own_challenge(link, std::move(pending.socket));
  send_own_hello(link, std::move(pending));
}

void Transport::send_own_challenge(Link& link, UniqueFd socket) {
  const ProofKey key = key_for_connecting(link);
  const Challenge challenge{context_.self.without_secret(), link.remote.id, random_id(),
                            key.credential()};
  prepare_to_wait(socket, kDescriptorsToAnswer);
  send_challenge(socket.get(), challenge);
  link.awaited_proof_ = challenge.proof(key, link.remote, link.route_);
  link.socket_ = std::move(socket);
  ++awaited_answers_;
}

// Whatever can fail comes before the hello goes, so that an attempt leaves nothing behind.
void Transport::send_own_hello(Link& link, Pending pending) {
  const ProofKey key = key_for_connecting(link);
  Hello hello = own_hello(link.remote.id);
  hello.credential = key.credential();
  hello.proof = key.proof_of(hello, pending.nonce);
  // The bounce buffer holds payload for all who share it.
  const bool shares_bounce = !pending.has_proof && is_surely_own_user(pending.uid);
  UniqueFd& socket = pending.socket;
  const UniqueFd ring = create_memory("keel-ring", sizeof(RingSegment));
  Mapping memory = Mapping::shared(ring.get(), sizeof(RingSegment));
  RingSegment& segment = *memory.as<RingSegment>();
  segment.knows_doorbell.store(link.peer_doorbell_ != nullptr ? 1 : 0);
  segment.can_single_copy.store(link.memory_.allowed() ? 1 : 0);
  if (needs_answer(link)) prepare_to_wait(socket, kDescriptorsToAnswer - 1);
  send_hello(socket.get(), hello, ring.get(), segment_file_.get(),
             shares_bounce ? bounce_file_.get() : -1);
  if (shares_bounce) link.bulk_.use(bounce_);

  link.out_ = RingWriter(&segment);
  link.out_memory_ = std::move(memory);
  link.hello_sent_ = true;
  if (needs_answer(link)) {
    link.socket_ = std::move(socket);
    ++awaited_answers_;
  } else {
    make_ready(link);
  }
}

// If every process kept its last descriptors while it waited, none could answer. So `spares` more
// descriptors must be free, beside those that are about to be closed.
void Transport::prepare_to_wait(const UniqueFd& socket, size_t spares) const {
  if (!has_spare_descriptors(socket.get(), spares))
    throw system_error("keep descriptors for answering");
  // The answer is an urgent event because no operation need be waiting for it, as when we only
  // connect back. If our send then fails, closing the socket takes it out of the set.
  context_.urgent_events.add(socket.get());
}

void Transport::make_ready(Link& link) const noexcept {
  link.state = Link::State::ready;
  link.transition_hook_.unlink();
  context_.owner.link_ready(link);
}

// Throws only for a cause that will not pass. `proven` is a connection whose challenge has been
// met.
void Transport::try_hello(Link& link, Pending proven) {
  if (link.has_connected() || (skips_hellos_ && !proven.has_proof)) return;
  try {
    proven.has_proof ? send_own_hello(link, std::move(proven)) : begin_handshake(link);
    // A challenge needs fewer descriptors than a hello, and so does not show that a shortage is
    // over.
    if (link.hello_sent_) hello_shortage_ = {};
  } catch (...) {
    const Error error = current_error();
    if (is_peer_busy(error)) {
      hello_shortage_ = {};
      return;
    }
    if (!is_shortage(error)) throw;
    if (!hello_shortage_) short_since_ = context_.clock.coarse_now();
    hello_shortage_ = error;
    skips_hellos_ = true;
    ++context_.stats.shortage_retries;
  }
}

void Transport::retry_hello(Link& link, Pending proven) noexcept {
  try {
    try_hello(link, std::move(proven));
  } catch (...) {
    const Error error = current_error();
    const bool has_left =
        error.code() == FI_ECONNREFUSED || (is_out_of_reach(error) && !link.is_receiving);
    has_left ? link.peer_left() : close(link, error);
  }
}

// Descriptors stay in flight until their hello is read. If unread hellos cause the shortage, we are
// only waiting for peers that compute, which has no time limit.
Error Transport::hello_shortage() const noexcept {
  if (!hello_shortage_ || context_.clock.coarse_now() - short_since_ < kRecentSuccess) return {};
  return hello_shortage_.code() == ETOOMANYREFS && Bootstrap::has_unaccepted_connections()
             ? Error()
             : hello_shortage_;
}

void Transport::await_answer(Link& link) noexcept {
  if (!link.socket_) return;
  try {
    Answer answer;
    const Receipt receipt = receive_answer(link.socket_.get(), answer);
    if (receipt == Receipt::not_yet) return;
    if (receipt == Receipt::closed) {
      link.peer_left();
    } else if (answer.refusal == Refusal::busy && !link.hello_sent_) {
      // The next tick connects again.
    } else if (answer.refusal != Refusal::none) {
      close(link, explain(answer.refusal));
    } else if (!link.hello_sent_) {
      return take_proof(link, answer);
    } else {
      link.remote = answer.from;
      context_.owner.identified(link);
      make_ready(link);
    }
  } catch (...) {
    close(link, {FI_EINVAL, current_error().what()});
  }
  drop(link);
}

void Transport::take_proof(Link& link, const Answer& answer) noexcept {
  UniqueFd socket = drop(link);
  if (link.state == Link::State::closing) return;
  if (!is_same_digest(answer.proof, link.awaited_proof_))
    return close(link,
                 {FI_EKEYREJECTED, "the auth_key differs: another user's process lacks ours"});
  retry_hello(link, {.socket = std::move(socket), .has_proof = true, .nonce = answer.nonce});
}

// Stops waiting for the link's answer. The handshake goes on only if the caller keeps the socket.
UniqueFd Transport::drop(Link& link) noexcept {
  if (!link.socket_) return {};
  context_.urgent_events.remove(link.socket_.get());
  --awaited_answers_;
  return std::move(link.socket_);
}

void Transport::handle_events() noexcept {
  accept_pending();
  for (auto each = connecting_.begin(); each != connecting_.end();) await_answer(*each++);
}

}  // namespace keel::shm
