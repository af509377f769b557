// Calling a peer. Each side makes the ring that it writes and sends it in a hello, so two peers
// that call each other at the same moment have nothing to settle.
#include <fcntl.h>
#include <unistd.h>

#include "base/shortage.h"
#include "transport/shm/memfd.h"
#include "transport/shm/transport.h"

namespace keel::shm {
namespace {

// Keeps descriptors free for answering calls.
constexpr size_t kMostAwaitedAnswers = 16;
// While some hello has gone this recently, the others only wait for their turn.
constexpr Nanos kRecentSuccess = kSecond;

// The peer's backlog is full, or it has hung up on a caller that was slow to speak.
bool is_peer_busy(const Error& error) {
  return error.code() == EAGAIN || error.code() == EINTR || error.code() == EPIPE;
}

bool is_out_of_reach(const Error& error) {
  return error.code() == FI_ECONNREFUSED || error.code() == FI_EACCES;
}

Error refusal_by_peer(int code) {
  if (code == FI_EKEYREJECTED) return {code, "the peer refused us: the auth_key differs"};
  if (code == FI_EACCES) return {code, kOtherUser};
  return {FI_ECONNABORTED, "the peer refused us; its log says why"};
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
          context_.auth_key,
          token_.load(),
          reinterpret_cast<uintptr_t>(&token_),
          ProcessFacts::of_self(facts_.single_copy_enabled != 0)};
}

keel::Link& Transport::connect(const Address& peer) {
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
    // A peer that has gone may have left us messages, so every waiting call must be taken first.
    answer_calls();
    if (accept_shortage_) throw Error(accept_shortage_);
    const bool has_gone = error.code() == FI_ECONNREFUSED && peer.id != 0;
    const Fate fate = has_gone ? bootstrap_->fate_of(peer.id) : Fate::failed;
    // A peer on another node never had a file here.
    throw Unreachable(error, fate == Fate::closed && peer.node == 0 ? Fate::unknown : fate);
  }
}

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

// Whatever can fail comes before the hello goes, so that an attempt leaves nothing behind.
void Transport::send_own_hello(Link& link) {
  // With only a service number, or with a key that may be wrong, a packet in the ring would be
  // reported as sent and then dropped. Otherwise the link is ready at once.
  const bool needs_answer = link.remote.id == 0 || context_.auth_key.present();
  if (needs_answer && awaited_answers_ == kMostAwaitedAnswers) throw Error(EAGAIN);
  if (hello_shortage_.code() == ETOOMANYREFS) require_room_in_flight(segment_file_.get());

  // Before the call, since the file is the first thing that a closing peer removes.
  link.has_file_ = !link.is_receiving && bootstrap_->has_file(link.remote.id);
  Call call = bootstrap_->call(link.remote);
  if (call.uid != geteuid() && !context_.auth_key.present()) throw Error(FI_EACCES, kOtherUser);
  const UniqueFd ring = create_memory("keel-ring", sizeof(RingSegment));
  Mapping memory = Mapping::shared(ring.get(), sizeof(RingSegment));
  RingSegment& segment = *memory.as<RingSegment>();
  segment.knows_doorbell.store(link.peer_doorbell_ != nullptr ? 1 : 0);
  segment.can_single_copy.store(link.memory_.allowed() ? 1 : 0);
  if (needs_answer) {
    // Answering a call takes three descriptors. If every process kept its last ones while it
    // waited, none could answer. The ring's will be the third.
    const UniqueFd spare(
        checked(fcntl(ring.get(), F_DUPFD_CLOEXEC, 0), "keep descriptors for answering"));
    const UniqueFd another(
        checked(fcntl(ring.get(), F_DUPFD_CLOEXEC, 0), "keep descriptors for answering"));
    // If the hello fails, closing the socket takes it out of the set.
    context_.events.add(call.socket.get());
  }
  send_hello(call.socket.get(), own_hello(link.remote.id), ring.get(), segment_file_.get());

  link.out_ = RingWriter(&segment);
  link.out_memory_ = std::move(memory);
  link.route_ = call.route;
  link.hello_sent_ = true;
  if (needs_answer) {
    link.call_ = std::move(call.socket);
    ++awaited_answers_;
  } else {
    make_ready(link);
  }
}

void Transport::make_ready(Link& link) const noexcept {
  link.state = Link::State::ready;
  link.unsettled_.unlink();
  context_.owner.link_ready(link);
}

// Throws only for a cause that will not pass.
void Transport::try_hello(Link& link) {
  if (link.hello_sent_ || skips_hellos_) return;
  try {
    send_own_hello(link);
    hello_shortage_ = {};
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

void Transport::retry_hello(Link& link) noexcept {
  try {
    try_hello(link);
  } catch (...) {
    const Error error = current_error();
    const bool has_left =
        error.code() == FI_ECONNREFUSED || (is_out_of_reach(error) && !link.is_receiving);
    has_left ? link.peer_left() : close(link, error);
  }
}

// Descriptors stay in flight until their hello is read. If that is what holds them, we are waiting
// for peers that compute, and those are waited for without limit.
Error Transport::hello_shortage() const noexcept {
  if (!hello_shortage_ || context_.clock.coarse_now() - short_since_ < kRecentSuccess) return {};
  return hello_shortage_.code() == ETOOMANYREFS && Bootstrap::has_unanswered_calls()
             ? Error()
             : hello_shortage_;
}

void Transport::await_answer(Link& link) noexcept {
  if (!link.call_) return;
  try {
    Answer answer;
    const Receipt receipt = receive_answer(link.call_.get(), answer);
    if (receipt == Receipt::not_yet) return;
    if (receipt == Receipt::hung_up) {
      link.peer_left();
    } else if (answer.refusal != 0) {
      close(link, refusal_by_peer(answer.refusal));
    } else {
      link.remote = answer.from;
      context_.owner.identified(link);
      make_ready(link);
    }
  } catch (...) {
    close(link, {FI_EINVAL, current_error().what()});
  }
  hang_up(link);
}

void Transport::hang_up(Link& link) noexcept {
  if (!link.call_) return;
  context_.events.remove(link.call_.get());
  link.call_.reset();
  --awaited_answers_;
}

void Transport::service() noexcept {
  answer_calls();
  for (auto each = connecting_.begin(); each != connecting_.end();) await_answer(*each++);
}

}  // namespace keel::shm
