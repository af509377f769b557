#include "proto/fast_path.h"

namespace keel::proto {

Attempt Eager::send(Request& request) {
  Peer& peer = *request.peer;
  Link& link = *peer.link;
  const size_t size = request.data.size();
  const CreditCost cost = CreditCost::of_eager(size);
  const bool wants_ack = (request.header.flags & kWantsAck) != 0;
  if (request.sent == 0) {
    const size_t limit =
        std::max(link.caps.eager_limit, request.data.contiguous() ? 0 : link.caps.scattered_limit);
    const bool is_large = (size > std::max<size_t>(limit, kFreePayload) ||
                           link.caps.spares_copy(size, request.desc)) &&
                          (request.flags & FI_INJECT) == 0;
    // An inject's sender may end at once, so its payload cannot stay behind.
    if (is_large || (!peer.flow.has_payload(cost) && !request.has_no_completion()) ||
        (request.flags & FI_MATCH_COMPLETE) != 0)
      return protocols_.rendezvous.start_send(request);
    if (!peer.flow.has_envelopes(cost) || !peer.flow.has_payload(cost)) {
      protocols_.flow.ask(peer, cost);
      return Attempt::no_credit;
    }
    if (wants_ack && !protocols_.replies.has_room(peer, 0)) return Attempt::no_room;
  }

  const bool wants_confirmation = !wants_ack && (request.flags & FI_TRANSMIT_COMPLETE) != 0;
  const Urgency urgency = wants_confirmation ? Urgency::confirm : urgency_of(request.flags);
  do {
    const bool is_first = request.sent == 0;
    const PacketHeader header = is_first ? request.header : make_header(Kind::message_fragment);
    Range part{request.sent, std::min<size_t>(size, request.sent + link.caps.packet_limit)};
    if (!peer.offer(header, request.data, part, urgency)) {
      part.end = part.start + link.caps.eager_packet(size - part.start);
      if (!peer.try_send(header, request.data, part, urgency)) return Attempt::no_room;
    }
    if (is_first) peer.flow.spend(cost);
    link.eager_bytes += part.size();
    request.sent = part.end;
  } while (request.sent < size);

  if (wants_ack) {
    protocols_.replies.await(request);
  } else if (wants_confirmation || size > link.caps.prompt_limit) {
    protocols_.tx.await_confirmation(request);
  } else {
    protocols_.completions.complete(request);
  }
  return Attempt::started;
}

void Eager::on_message(Peer& peer, const Packet& packet, Request* found) {
  PeerState& state = peer.eager;
  const size_t size = packet.header.length;
  if (packet.size > size) return peer.reject("a message that is longer than it announced");
  Rx& rx = protocols_.rx;
  state.receive_ = rx.take_receive(peer, packet.header, size, found);
  state.message_ = state.receive_ == nullptr ? &rx.keep_eager(peer, packet.header) : nullptr;
  state.filled_ = 0;
  state.size_ = size;
  state.wants_ack_ = (packet.header.flags & kWantsAck) != 0;
  if (state.receive_ != nullptr) {
    state.receive_->enter(RequestState::assembling);
    protocols_.cancellations.track_begun(*state.receive_);
  }
  peer.flow.charge(CreditCost::of_eager(size));
  ++protocols_.stats.messages_received;
  peer.bytes.received += size;
  append(peer, packet);
}

void Eager::on_fragment(Peer& peer, const Packet& packet) noexcept {
  const PeerState& state = peer.eager;
  if (!state.is_assembling() || packet.size > state.size_ - state.filled_)
    return peer.reject("more of a message than it announced");
  append(peer, packet);
}

void Eager::append(Peer& peer, const Packet& packet) noexcept {
  PeerState& state = peer.eager;
  KEEL_ASSERT((state.receive_ == nullptr) != (state.message_ == nullptr));
  place(state.receive_ != nullptr ? state.receive_->data
                                  : IoList(state.message_->payload(), state.size_),
        state.filled_, packet.payload, packet.size);
  peer.link->eager_bytes += packet.size;
  state.filled_ += packet.size;
  if (state.is_assembling()) return;

  if (state.wants_ack_) protocols_.replies.acknowledge(peer);
  if (state.message_ != nullptr) {
    state.message_->form = UnexpectedMessage::Form::whole;
  } else {
    protocols_.completions.complete(*state.receive_);
    protocols_.flow.repay(peer, CreditCost::of_eager(state.size_));
  }
}

void Eager::redirect(Peer& peer, Request& receive, const std::byte* received) noexcept {
  PeerState& state = peer.eager;
  KEEL_ASSERT(state.is_assembling() && state.message_->payload() == received);
  place(receive.data, 0, received, state.filled_);
  receive.enter(RequestState::assembling);
  state.receive_ = &receive;
  state.message_ = nullptr;
}

// An unexpected message stays in its queue, and fails the receive that takes it.
void Eager::fail_assembly(Peer& peer, const Error& cause) noexcept {
  const PeerState state = std::exchange(peer.eager, {});
  if (state.is_assembling() && state.receive_ != nullptr)
    protocols_.completions.fail(*state.receive_, cause);
}

}  // namespace keel::proto
