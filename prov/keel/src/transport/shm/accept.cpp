// Answering calls. A caller may have filled its ring and ended before we look, so a hello stays in
// its socket until its link is complete. A shortage of ours only makes it wait there.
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

constexpr size_t kMostSilentCalls = 96;

// In a user namespace, all unmapped users look alike, but only its owner may change a file.
bool is_same_user(const Call& call, const UniqueFd& peer_file) {
  return is_surely_own_user(call.uid) ||
         (call.uid == geteuid() && fchmod(peer_file.get(), 0600) == 0);
}

}  // namespace

// One call at a time, or those that wait would hold the descriptors that the first one needs.
void Transport::answer_calls() noexcept {
  accept_shortage_ = {};
  if (!bootstrap_) return;
  try {
    for (auto call = calls_.begin(); call != calls_.end();)
      call = take_call(*call) ? calls_.erase(call) : std::next(call);
    for (std::list<Call> next(1); bootstrap_->accept(next.front()); next.resize(1)) {
      calls_.splice(calls_.end(), next);
      if (take_call(calls_.back())) calls_.pop_back();
      if (calls_.size() <= kMostSilentCalls) continue;
      // The oldest of too many silent callers can no longer speak, and a real one calls again.
      shutdown(calls_.front().socket.get(), SHUT_RD);
      if (take_call(calls_.front())) calls_.pop_front();
    }
  } catch (...) {
    accept_shortage_ = current_error();
    context_.owner.cannot_accept(accept_shortage_);
  }
}

// Returns whether the call is over. A wake-up is a call without a hello. Throws for a shortage.
bool Transport::take_call(Call& call) {
  try {
    if (!call.verdict) {
      Greeting greeting;
      const Receipt receipt = peek_hello(call.socket.get(), greeting);
      if (receipt != Receipt::arrived) return receipt == Receipt::hung_up;
      if (greeting.challenge) {
        if (answer_challenge(call, *greeting.challenge)) return false;
        call.verdict = FI_EAGAIN;
      } else {
        if (!admit(call, greeting)) return false;
        call.verdict = 0;
      }
    }
  } catch (const Error& error) {
    if (is_shortage(error)) throw;
    log::warn([&] { return format("refused a caller with PID %d: %s", call.pid, error.what()); });
    call.verdict = error.code();
  }
  send_answer(call.socket.get(), {context_.self.without_secret(), *call.verdict});
  return true;
}

// The hello follows in the same call. Returns false if keeping that would leave none the room for
// it.
bool Transport::answer_challenge(Call& call, const Challenge& challenge) const {
  const Address& self = context_.self;
  if (!context_.auth_key.present()) throw wrong_auth_key();
  if (challenge.to == 0 ? !self.has(Address::kNamed) : challenge.to != self.id)
    throw Error(FI_ECONNABORTED, "it called another endpoint");
  if (std::ranges::any_of(calls_, &Call::has_proof) &&
      !has_spare_descriptors(call.socket.get(), kDescriptorsToAnswer - 1))
    return false;
  const ProofKey key = key_for_answering(challenge.credential, challenge.from.id);
  fill_randomly(call.nonce);
  send_answer(call.socket.get(),
              {self.without_secret(), 0, 0, challenge.proof(key, self, call.route), call.nonce});
  call.has_proof = true;
  return true;
}

ProofKey Transport::key_for_answering(Credential credential, uint64_t caller_id) const {
  if (credential == Credential::token) return ProofKey::of_token(token_.load(), context_.auth_key);
  const std::optional<ProofKey> key =
      ProofKey::for_answering(context_.self, context_.auth_key, credential, caller_id);
  if (!key) throw lacks_secret();
  return *key;
}

// Throws for a stranger. Only another user can have seen a hello, so only its own must be fresh.
void Transport::authenticate(const Call& call, const Greeting& greeting) const {
  const Hello& hello = greeting.hello;
  if (hello.to != 0 && hello.to != context_.self.id)
    throw Error(FI_ECONNABORTED, "it called another endpoint");
  if (!key_for_answering(hello.credential, hello.from.id).proves(hello, call.nonce))
    throw wrong_auth_key();
  if (Address::id_for(hello.claim) != hello.from.id) throw takes_anothers_address();
  if (is_same_user(call, greeting.ring)) return;
  if (!call.has_proof) throw Error(FI_EACCES, kOtherUser);
  if (context_.owner.doubts_address(hello.from) &&
      (hello.from.node != context_.self.node ||
       Bootstrap::is_anothers_service(hello.from.port, call.uid)))
    throw takes_anothers_address();
}

// Returns false if the call must wait.
bool Transport::admit(const Call& call, const Greeting& greeting) {
  const Hello& hello = greeting.hello;
  Mapping ring = map_peer_memory(greeting.ring.get(), sizeof(RingSegment));
  Mapping segment;
  Mapping bounce;
  Link* link = nullptr;
  try {
    authenticate(call, greeting);
    segment = map_peer_memory(greeting.shared.get(), sizeof(SharedSegment));
    if (greeting.bounce) bounce = map_peer_memory(greeting.bounce.get(), kBounceBytes);
    link = link_for(call, hello);
  } catch (const Error& error) {
    // A caller that waits for no answer learns of the refusal from its ring.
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
  attach_inbound(*link, hello, call.pid);
  if (link->state == Link::State::connecting) retry_hello(*link);
  return true;
}

// Null while a link that the caller has released is still here.
Link* Transport::link_for(const Call& call, const Hello& hello) {
  const Admission admission = context_.owner.admit(*this, hello.from, 0);
  if (admission.verdict == Admission::wait) return nullptr;
  if (admission.verdict == Admission::connected) throw Error(FI_EISCONN, "it is connected already");
  if (auto* link = static_cast<Link*>(admission.own)) {
    // We have called a service, which may have restarted before or since this hello was sent.
    if (link->remote.id != 0 || !(link->has_called() || link->state == Link::State::closing))
      return link;
    await_answer(*link);
    const bool is_callee =
        link->remote.id != 0
            ? link->remote.id == hello.from.id
            : link->state != Link::State::closing &&
                  bootstrap_->presence(hello.from.id, call.route) == Presence::listening;
    return is_callee ? link : nullptr;
  }
  Link& link = new_link(hello.from);
  if (!context_.owner.adopt(*this, link)) {
    destroy(link);
    throw Error(FI_ECONNABORTED, "it has been given up");
  }
  link.route_ = call.route;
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
