// How links begin. Each side makes the ring that it writes and sends it in a hello, so two
// peers that call each other at the same moment have nothing to settle.
#include <sys/stat.h>
#include <unistd.h>

#include "base/log.h"
#include "transport/shm/memfd.h"
#include "transport/shm/transport.h"

namespace keel::shm {
namespace {

// Keeps descriptors free for answering calls.
constexpr size_t kMostAwaitedAnswers = 16;
constexpr size_t kMostSilentCalls = 96;
constexpr uid_t kUnmappedUser = 65534;

bool will_pass(const Error& error) {
  return error.code() == EAGAIN || error.code() == ETOOMANYREFS || error.code() == EINTR ||
         error.code() == EPIPE;
}

// In a user namespace, all unmapped users look alike, but only its owner may change a file.
bool is_same_user(const Call& call, const UniqueFd& peer_file) {
  return call.uid == geteuid() && (call.uid != kUnmappedUser || fchmod(peer_file.get(), 0600) == 0);
}

Error refusal_by_peer(int code) {
  if (code == FI_EKEYREJECTED) return {code, "the peer refused us: the auth_key differs"};
  if (code == FI_EACCES) return {code, kOtherUser};
  return {FI_ECONNABORTED, "the peer refused us; its log says why"};
}

}  // namespace

Hello Transport::own_hello(uint64_t to) const {
  return {context_.self,
          to,
          context_.auth_key,
          token_.load(),
          reinterpret_cast<uintptr_t>(&token_),
          ProcessFacts::of_self(facts_.single_copy_enabled != 0)};
}

Link& Transport::connect(const Address& peer) {
  if (peer.id == context_.self.id) return connect_to_self();
  Link& link = new_link(peer);
  connecting_.push_back(link);
  try {
    send_own_hello(link);
  } catch (const Error& error) {
    if (will_pass(error)) return link;
    destroy(link);
    throw;
  }
  return link;
}

Link& Transport::connect_to_self() {
  Mapping ring = Mapping::anonymous(sizeof(RingSegment));
  Link& link = new_link(context_.self);
  link.out_ = RingWriter(ring.as<RingSegment>());
  link.in_ = RingReader(ring.as<RingSegment>(), bounce_.at(0));
  link.out_memory_ = std::move(ring);
  link.peer_doorbell_ = doorbell_;
  link.state = Link::State::ready;
  attach_inbound(link, own_hello(0), getpid());
  return link;
}

void Transport::send_own_hello(Link& link) {
  // With only a service number, or with a key that may be wrong, a packet in the ring would be
  // reported as sent and then dropped. Otherwise the link is ready at once.
  const bool needs_answer = link.remote.id == 0 || context_.auth_key.present();
  if (needs_answer && awaited_answers_ == kMostAwaitedAnswers) throw Error(EAGAIN, {});

  Call call = bootstrap_->call(link.remote);
  if (call.uid != geteuid() && !context_.auth_key.present()) throw Error(FI_EACCES, kOtherUser);
  const UniqueFd ring = create_memory("keel-ring", sizeof(RingSegment));
  Mapping memory = Mapping::shared(ring.get(), sizeof(RingSegment));
  RingSegment& segment = *memory.as<RingSegment>();
  segment.knows_doorbell.store(link.peer_doorbell_ != nullptr ? 1 : 0);
  segment.can_single_copy.store(link.memory_.allowed() ? 1 : 0);
  send_hello(call.socket.get(), own_hello(link.remote.id), ring.get(), segment_file_.get());

  link.out_ = RingWriter(&segment);
  link.out_memory_ = std::move(memory);
  link.route_ = call.route;
  link.hello_sent_ = true;
  if (needs_answer) {
    context_.events.add(call.socket.get());
    link.call_ = std::move(call.socket);
    ++awaited_answers_;
  } else {
    link.state = Link::State::ready;
    link.unsettled_.unlink();
  }
}

void Transport::retry_hello(Link& link) {
  if (link.hello_sent_) return;
  try {
    send_own_hello(link);
  } catch (const Error& error) {
    if (will_pass(error)) return;
    const bool gone = error.code() == FI_ECONNREFUSED && link.examined();
    close(link, gone ? Error(FI_ESHUTDOWN, "the peer closed its endpoint") : error);
  }
}

void Transport::await_answer(Link& link) {
  if (!link.call_) return;
  try {
    Answer answer;
    const Arrival arrival = receive_answer(link.call_.get(), answer);
    if (arrival == Arrival::not_yet) return;
    if (arrival == Arrival::hung_up)
      throw Error(FI_ECONNRESET, "the peer ended before it answered");
    if (answer.refusal != 0) throw refusal_by_peer(answer.refusal);
    link.remote = answer.from;
    context_.owner.identified(link);
    link.state = Link::State::ready;
    link.unsettled_.unlink();
  } catch (const Error& error) {
    close(link, error);
  }
  hang_up(link);
}

void Transport::hang_up(Link& link) {
  if (!link.call_) return;
  context_.events.remove(link.call_.get());
  link.call_.reset();
  --awaited_answers_;
}

void Transport::service() {
  while (answer_calls()) {
  }
  for (auto each = connecting_.begin(); each != connecting_.end();) await_answer(*each++);
}

bool Transport::answer_calls() {
  if (!bootstrap_) return false;
  std::vector<Call> fresh = bootstrap_->answer();
  const bool any = !fresh.empty();
  std::move(fresh.begin(), fresh.end(), std::back_inserter(calls_));
  // The oldest of too many silent callers can no longer speak, and a real one calls again.
  for (size_t i = 0; i + kMostSilentCalls < calls_.size(); ++i)
    shutdown(calls_[i].socket.get(), SHUT_RD);
  std::erase_if(calls_, [this](Call& call) { return take_call(call); });
  return any;
}

// Returns whether the call is over. A wake-up is a call without a hello.
bool Transport::take_call(Call& call) {
  Greeting greeting;
  Answer answer{context_.self};
  try {
    const Arrival arrival = receive_hello(call.socket.get(), greeting);
    if (arrival != Arrival::arrived) return arrival == Arrival::hung_up;
    admit(call, greeting);
  } catch (const Error& error) {
    log::warn(format("refused a caller with PID %d: %s", call.pid, error.what()));
    answer.refusal = error.code();
  }
  send_answer(call.socket.get(), answer);
  return true;
}

void Transport::admit(const Call& call, const Greeting& greeting) {
  const Hello& hello = greeting.hello;
  Mapping ring = map_peer_memory(greeting.ring.get(), sizeof(RingSegment));
  Link* link = nullptr;
  try {
    if (!hello.auth_key.matches(context_.auth_key))
      throw Error(FI_EKEYREJECTED, "the auth_key differs");
    if (!context_.auth_key.present() && !is_same_user(call, greeting.ring))
      throw Error(FI_EACCES, kOtherUser);
    if (hello.to != 0 && hello.to != context_.self.id)
      throw Error(FI_ECONNABORTED, "it called another endpoint");
    Mapping shared = map_peer_memory(greeting.shared.get(), sizeof(SharedSegment));

    keel::Link* known = context_.owner.link_to(hello.from);
    link = static_cast<Link*>(known != nullptr && known->kind == Link::Kind::shm ? known : nullptr);
    if (known != nullptr && (link == nullptr || link->examined()))
      throw Error(FI_EISCONN, "it is connected already");
    if (link == nullptr) {
      link = &new_link(hello.from);
      if (!context_.owner.adopt(*link)) {
        destroy(*link);
        throw Error(FI_ECONNABORTED, "it has been given up");
      }
      link->route_ = call.route;
      connecting_.push_back(*link);
    }
    link->peer_doorbell_ = &shared.as<SharedSegment>()->doorbell;
    link->segment_memory_ = std::move(shared);
  } catch (const Error&) {
    // A caller that waits for no answer learns of the refusal from its ring.
    if (!hello.auth_key.present() && hello.to != 0)
      ring.as<RingSegment>()->attention.store(RingSegment::kReaderGone);
    throw;
  }
  link->remote = hello.from;
  link->in_ = RingReader(ring.as<RingSegment>(), link->segment_memory_.as<SharedSegment>()->bounce);
  link->in_memory_ = std::move(ring);
  attach_inbound(*link, hello, call.pid);
  if (link->state == Link::State::connecting) retry_hello(*link);
}

void Transport::attach_inbound(Link& link, const Hello& hello, pid_t pid) {
  link.memory_.examine(facts_, hello, pid);
  if (RingSegment* out = link.out_.segment()) {
    out->can_single_copy.store(link.memory_.allowed() ? 1 : 0);
    out->knows_doorbell.store(1);
  }
  start_polling(link);
  ++context_.stats.peers_connected;
  log::info(
      format("peer %s: shared memory: %s", link.remote.text().c_str(), link.reason().c_str()));
}

}  // namespace keel::shm
