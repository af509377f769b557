// The parts of the protocols that a small message passes through, which callers inline.
#pragma once

#include "proto/protocols.h"

namespace keel::proto {

inline void FlowControl::repay(Peer& peer, CreditCost cost) noexcept {
  CreditCost& freed = peer.flow.freed_;
  freed.envelopes += cost.envelopes;
  const bool has_payload_batch =
      cost.payload != 0 && (freed.payload += cost.payload) >= batch_.payload;
  if (has_payload_batch || freed.envelopes >= batch_.envelopes) [[unlikely]]
    repay_batch(peer);
}

inline void Replies::acknowledge(Peer& peer) noexcept {
  ++peer.replies.acks_owed_;
  protocols_.mark_busy(peer);
}

template <class Fill>
bool Replies::reply(Peer& peer, Status status, size_t size, Fill fill) {
  PeerState& state = peer.replies;
  const PacketHeader header = with_status(make_header(Kind::reply, state.acks_owed_), status);
  if (std::byte* payload = state.holds_any() ? nullptr : peer.link->reserve(size)) {
    fill(payload);
    peer.link->commit(header, size, Urgency::normal);
  } else if (HeldReply* held = hold(peer, header, size)) {
    fill(held->payload.data());
  } else {
    return false;
  }
  state.acks_owed_ = 0;
  return true;
}

inline Request& Rx::make_receive(const ReceiveCall& call) {
  Request& receive = protocols_.completions.make_request(call.context, call.flags);
  receive.data = call.into;
  return receive;
}

inline void Rx::enlist(const ReceiveCall& call) {
  Request& receive = make_receive(call);
  receive.pattern = {call.tag, call.ignore, call.source};
  receive.enter(RequestState::posted);
  if (call.source != nullptr) ++call.source->rx.directed_receives_;
  queues_for(call).posted.add(receive);
}

inline void Rx::unpost(Request& receive) noexcept {
  KEEL_ASSERT(receive.state == RequestState::posted);
  match::PostedQueue::remove(receive);
  if (Peer* source = source_of(receive)) --source->rx.directed_receives_;
}

inline void Rx::post(const ReceiveCall& call) {
  if ((call.flags & FI_MULTI_RECV) != 0 || !queues_for(call).unexpected.empty() ||
      (call.source != nullptr && call.source->failure))
    return post_any(ReceiveCall(call));
  enlist(call);
}

template <class ConcreteLink>
bool Protocols::send_at_once(Peer& peer, ConcreteLink& link, const SendCall& call) noexcept {
  KEEL_ASSERT(peer.detours == 0 && peer.link == &link && !peer.tx.is_busy());
  const size_t size = call.data.size();
  const CreditCost cost = CreditCost::of_eager(size);
  const bool to_queue = (call.flags & FI_COMPLETION) != 0;
  if ((call.flags & Eager::kNeedsRequest) != 0 || !peer.flow.has_envelopes(cost) ||
      (to_queue && completions.has_backlog()))
    return false;
  if (size > kFreePayload && (size > std::min(link.caps.packet_limit, link.caps.eager_limit) ||
                              !peer.flow.has_payload(cost)))
    return false;
  std::byte* payload = link.reserve(size);
  if (payload == nullptr) return false;
  link.fill(payload, call.data, 0, size);
  link.commit(Eager::header_of(call), size, urgency_of(call.flags));
  peer.flow.spend(cost);
  ++stats.messages_sent;
  link.eager_bytes += size;
  completions.report_send(
      {call.context, FI_SEND | (call.flags & (FI_TAGGED | FI_MSG)), size, nullptr, 0, 0}, to_queue);
  return true;
}

// Takes a whole message to a plain receive that has room for it, and leaves the rest to Eager.
inline void Protocols::on_message(Peer& peer, const Packet& packet, CreditCost cost) {
  const PacketHeader& header = packet.header;
  const size_t size = header.length;
  if (peer.eager.is_assembling() || !peer.flow.admits(cost)) [[unlikely]] {
    if (!is_closing_) peer.reject("a message that is out of turn or beyond its credit");
    return;
  }
  Request* receive = rx.find_receive(peer, header);
  if (receive == nullptr || packet.size != size || (receive->flags & FI_MULTI_RECV) != 0 ||
      size > receive->data.size()) {
    if (!is_closing_) eager.on_message(peer, Packet(packet), receive);
    return;
  }

  Rx::unpost(*receive);
  receive->data.copy_in(0, packet.payload, size);
  completions.complete_receive(
      *receive,
      {receive->entry.op_context, Rx::completion_flags(receive->flags, header.flags), size,
       receive->data.front(), header.data, header.tag},
      peer);
  ++stats.messages_received;
  peer.link->eager_bytes += size;
  peer.flow.charge(cost);
  flow.repay(peer, cost);
  if ((header.flags & kWantsAck) != 0) replies.acknowledge(peer);
}

inline void Protocols::dispatch(Peer& peer, const Packet& packet) {
  if (kind_of(packet.header) == Kind::message) [[likely]] {
    // Two copies, so that small messages get one that knows nothing of payload credit.
    packet.header.length <= kFreePayload
        ? on_message(peer, packet, CreditCost::of_eager(0))
        : on_message(peer, packet, CreditCost::of_eager(packet.header.length));
  } else {
    dispatch_other(peer, Packet(packet));
  }
}

}  // namespace keel::proto
