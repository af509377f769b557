#include "proto/fast_path.h"

namespace keel::proto {

Request& Tx::prepare(Peer& peer, const SendCall& call) {
  Request& request = protocols_.completions.make_request(call.context, call.flags);
  request.entry = completion_of(call);
  request.peer = &peer;
  request.desc = call.desc;
  request.data = call.data;
  request.sent = 0;
  request.header = Eager::header_of(call);
  if ((call.flags & FI_DELIVERY_COMPLETE) != 0) request.header.flags |= kWantsAck;
  return request;
}

Request& Tx::prepare_rma(Peer& peer, Kind kind, void* context, uint64_t flags,
                         uint64_t completion_flags, uint64_t cq_data) {
  Request& request = protocols_.completions.make_request(context, flags);
  request.entry = {context, completion_flags, 0, nullptr, 0, 0};
  request.peer = &peer;
  request.desc = memory::Desc::none;
  request.sent = 0;
  request.header = make_header(kind, 0, cq_data);
  if ((flags & FI_REMOTE_CQ_DATA) != 0) request.header.flags = kHasData;
  request.begin_rma();
  return request;
}

int Tx::submit(Request& request) {
  request.entry.len = std::max(request.data.size(), request.reply_size());
  int result = 0;
  try {
    result = accept(request);
  } catch (const std::bad_alloc&) {
    protocols_.completions.discard(request);
    throw;
  }
  if (result != 0) protocols_.completions.discard(request);
  return result;
}

// A peer that closes drops what it has not taken, and a call that has no completion cannot tell.
// So the outcome must not depend on whether we had heard of the close. But a server may restart,
// and its client wants to know.
int Tx::refuse(Request& request) noexcept {
  const Peer& peer = *request.peer;
  if (request.has_no_completion() && !peer.drops_injects()) return -peer.failure.code();
  if (request.is_inject()) {
    ++protocols_.stats.injects_dropped;
    protocols_.completions.complete(request);
  } else {
    protocols_.completions.fail(request, peer.failure);
  }
  return 0;
}

inline int Tx::accept(Request& request) {
  Peer& peer = *request.peer;
  PeerState& state = peer.tx;
  if (peer.failure) [[unlikely]] {
    return refuse(request);
  }
  Stats& stats = protocols_.stats;
  uint64_t& accepted = request.kind() == Kind::message ? stats.messages_sent : stats.rma_operations;
  // A request that starts may end at once.
  uint64_t& bytes = request.kind() == Kind::read ? peer.bytes.received : peer.bytes.sent;
  const size_t size = request.entry.len;
  if (!state.queued_.empty() || start(request) != Attempt::started) {
    // An accepted inject must be on its way. It fits in one packet, so none of it has been sent.
    if (request.has_no_completion() || state.unsent_count_ >= queue_limit_) {
      KEEL_ASSERT(request.sent == 0);
      protocols_.nudges.note_eagain(peer);
      return -FI_EAGAIN;
    }
    request.keep_operands();
    enqueue(state.queued_, request, RequestState::queued);
    protocols_.cancellations.track(request);
    ++state.unsent_count_;
    protocols_.mark_busy(peer);
    protocols_.await(peer);
  }
  ++accepted;
  bytes += size;
  return 0;
}

inline bool Tx::may_start(Request& request) noexcept {
  Peer& peer = *request.peer;
  // Packets that the peer waits for go first.
  if (!peer.is_ready() || peer.replies.holds_any() || peer.rendezvous.has_pending()) return false;
  if (request.sent != 0) return true;
  if ((request.flags & FI_FENCE) != 0) {
    if (peer.replies.awaits_any() || peer.rendezvous.delays_fence() || peer.tx.has_unconfirmed() ||
        peer.one_sided.is_active())
      return false;
    OneSidedRma::note_fence(peer);
  }
  // Whether an RMA may follow those that are with the device depends on which way it goes.
  return !orders_rma_ || !(peer.rendezvous.has_own_rma() ||
                           (request.kind() == Kind::message && peer.one_sided.is_active()));
}

Attempt Tx::start(Request& request) {
  const bool is_message = request.kind() == Kind::message;
  const RequestQueue& older = request.peer->tx.awaiting_credit_;
  if (!older.empty() && &older.front() != &request) [[unlikely]] {
    if (orders_rma_ || (request.flags & FI_FENCE) != 0) return Attempt::no_room;
    if (is_message) return Attempt::no_credit;
  }
  if (!may_start(request)) return Attempt::no_room;
  return is_message ? protocols_.eager.send(request) : protocols_.rma.send(request);
}

void Tx::redo(Request& request) noexcept {
  PeerState& state = request.peer->tx;
  request.unlink();
  request.enter(RequestState::queued);
  request.extras().is_redone = true;
  // Any fence has been satisfied.
  request.flags &= ~FI_FENCE;
  state.queued_.insert(std::ranges::find_if_not(state.queued_, &Request::is_redone), request);
  ++state.unsent_count_;
  protocols_.mark_busy(*request.peer);
}

// Even the lowest completion level waits until the message has left this process, so that the
// sender may compute without holding its receiver up.
static bool is_confirmed(const Request& request) noexcept {
  const LinkCounts counts = request.peer->link->counts();
  return ((request.flags & FI_TRANSMIT_COMPLETE) != 0 ? counts.arrived : counts.left) >=
         request.stream_end;
}

void Tx::await_confirmation(Request& request) noexcept {
  Peer& peer = *request.peer;
  request.stream_end = peer.link->counts().sent;
  if (is_confirmed(request)) return protocols_.completions.complete(request);
  enqueue(peer.tx.unconfirmed_, request, RequestState::awaiting_confirmation);
  protocols_.cancellations.track_begun(request);
  protocols_.mark_busy(peer);
  protocols_.await(peer);
}

unsigned Tx::confirm(Peer& peer) noexcept {
  RequestQueue& unconfirmed = peer.tx.unconfirmed_;
  unsigned count = 0;
  for (; !unconfirmed.empty() && peer.is_open() && is_confirmed(unconfirmed.front()); ++count)
    protocols_.completions.complete(unconfirmed.front());
  return count;
}

void Tx::renew_places(Peer& peer) noexcept {
  for (Request& request : peer.tx.unconfirmed_) request.stream_end = peer.on_link().last_packet;
}

// A request that starts leaves its list: it joins another, or is freed.
void Tx::flush(Peer& peer, unsigned& work) {
  PeerState& state = peer.tx;
  work += confirm(peer);
  while (!state.awaiting_credit_.empty() &&
         start(state.awaiting_credit_.front()) == Attempt::started) {
    --state.unsent_count_;
    ++work;
  }
  while (!state.queued_.empty()) {
    Request& request = state.queued_.front();
    const Attempt attempt = start(request);
    if (attempt == Attempt::no_room) return;
    if (attempt == Attempt::no_credit) {
      // Any fence has been satisfied, and must not now wait for the RMA that passes it.
      request.flags &= ~FI_FENCE;
      enqueue(state.awaiting_credit_, request, RequestState::awaiting_credit);
    } else {
      --state.unsent_count_;
      ++work;
    }
  }
}

bool Tx::withdraw(Request& request) noexcept {
  const bool is_queued = request.state == RequestState::queued;
  if ((!is_queued && request.state != RequestState::awaiting_credit) || request.sent != 0)
    return false;
  PeerState& state = request.peer->tx;
  // The requests behind a fence rely on it, so the next one inherits it.
  if (is_queued && &request != &state.queued_.back())
    std::next(state.queued_.iterator_to(request))->flags |= request.flags & FI_FENCE;
  --state.unsent_count_;
  protocols_.completions.fail(request, {FI_ECANCELED, "cancelled before it was sent"});
  return true;
}

void Tx::fail_unsent(Peer& peer, const Error& cause) noexcept {
  for (RequestQueue* queue : {&peer.tx.awaiting_credit_, &peer.tx.queued_})
    while (!queue->empty()) protocols_.completions.fail(queue->front(), cause);
  peer.tx.unsent_count_ = 0;
}

// An inject is queued only if it is being redone. Its caller believes it sent, so it is kept.
void Tx::drop_unsent(Peer& peer) noexcept {
  PeerState& state = peer.tx;
  RequestQueue injects;
  for (auto each = state.queued_.begin(); each != state.queued_.end();)
    if (Request& request = *each++; request.has_no_completion()) move_to(injects, request);
  fail_unsent(peer, Error(FI_ECANCELED));
  state.unsent_count_ = injects.size();
  state.queued_.swap(injects);
}

void Tx::fail_unconfirmed(Peer& peer, const Error& cause) noexcept {
  while (peer.tx.has_unconfirmed())
    protocols_.completions.fail(peer.tx.unconfirmed_.front(), cause);
}

}  // namespace keel::proto
