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

inline void Cancellations::track_begun(Request& request) noexcept {
  if (protocols_.is_server) track(request);
}

inline void Replies::acknowledge(Peer& peer) noexcept {
  owe_ack(peer);
  protocols_.mark_busy(peer);
}

inline void Replies::owe_ack(Peer& peer) noexcept { ++peer.replies.acks_owed_; }

template <class ConcreteLink>
void Replies::send_acks(Peer& peer, ConcreteLink& link) noexcept {
  uint64_t& owed = peer.replies.acks_owed_;
  if (owed == 0) return;
  // With no detour, no earlier answer is waiting.
  const auto try_send = [&](const PacketHeader& header) {
    if constexpr (std::is_final_v<ConcreteLink>) return link.put_small(header, nullptr, 0);
    return peer.try_send(header, {}, {}, Urgency::unhurried);
  };
  if (peer.detours == 0 && try_send(make_header(Kind::ack, owed))) {
    owed = 0;
  } else {
    protocols_.mark_busy(peer);
  }
}

template <class Fill>
bool Replies::reply(Peer& peer, size_t size, Fill fill) {
  PeerState& state = peer.replies;
  const PacketHeader header = make_header(Kind::reply, state.acks_owed_);
  if (std::byte* payload = state.holds_any() ? nullptr : peer.reserve(size)) {
    peer.commit(with_status(header, fill(payload)), size);
  } else if (HeldReply* held = hold(peer, header, size)) {
    held->header = with_status(header, fill(held->payload.data()));
  } else {
    return false;
  }
  state.acks_owed_ = 0;
  return true;
}

inline bool Replies::has_room(const Peer& peer, size_t reply_size) const noexcept {
  return peer.replies.awaited_count_ < protocols_.windows.requests &&
         peer.replies.awaited_bytes_ + reply_size <= protocols_.windows.reply_bytes;
}

inline void Replies::await(Request& request) noexcept {
  PeerState& state = request.peer->replies;
  enqueue(state.awaited_, request, RequestState::awaiting_reply);
  protocols_.cancellations.track_begun(request);
  ++state.awaited_count_;
  state.awaited_bytes_ += request.reply_size();
  protocols_.await(*request.peer);
}

inline Request& Rx::make_receive(const ReceiveCall& call) {
  Request& receive = protocols_.completions.make_request(call.context, call.flags);
  receive.desc = call.desc;
  receive.data = call.into;
  return receive;
}

inline Request& Rx::make_posted(const ReceiveCall& call) {
  Request& receive = make_receive(call);
  receive.pattern = {call.tag, call.ignore, call.source};
  receive.enter(RequestState::posted);
  if (call.source != nullptr) ++call.source->rx.directed_receives_;
  return receive;
}

inline void Rx::enlist(const ReceiveCall& call) { queues_for(call).posted.add(make_posted(call)); }

inline void Rx::unpost(Request& receive) noexcept {
  KEEL_ASSERT(receive.state == RequestState::posted);
  match::PostedQueue::remove(receive);
  if (Peer* source = source_of(receive)) --source->rx.directed_receives_;
}

// Leaves to `post` every case that needs a function call, so that the caller has few registers to
// save.
inline bool Rx::try_post(const ReceiveCall& call) noexcept {
  Queues& queues = queues_for(call);
  if ((call.flags & FI_MULTI_RECV) != 0 || !queues.unexpected.empty() ||
      queues.posted.is_indexing() || (call.source != nullptr && call.source->failure) ||
      log::debugging || !protocols_.completions.has_spare_request())
    return false;
  queues.posted.add_unindexed(make_posted(call));
  return true;
}

inline bool Rx::try_miss(const ReceiveCall& call) noexcept {
  if (find_message(call) != nullptr || (call.source != nullptr && call.source->failure))
    return false;
  has_missed_peek_ = true;
  return protocols_.completions.report_miss(miss_of(call));
}

inline bool Protocols::fits_one_packet(const Peer& peer, size_t size) noexcept {
  KEEL_ASSERT(peer.detours == 0 && !peer.tx.is_busy());
  const CreditCost cost = CreditCost::of_eager(size);
  const LinkCaps& caps = peer.link->caps;
  return peer.flow.has_envelopes(cost) &&
         (size <= kFreePayload || (size <= caps.eager_limit && caps.eager_packet(size) == size &&
                                   size <= caps.prompt_limit && peer.flow.has_payload(cost)));
}

inline bool Protocols::may_send_at_once(Peer& peer, const SendCall& call) const noexcept {
  return (call.flags & Eager::kNeedsRequest) == 0 && fits_one_packet(peer, call.data.size()) &&
         ((call.flags & FI_COMPLETION) == 0 || !completions.has_unreported());
}

inline void Protocols::count_sent(Peer& peer, Link& link, size_t size) noexcept {
  peer.flow.spend(CreditCost::of_eager(size));
  ++stats.messages_sent;
  peer.bytes.sent += size;
  link.eager_bytes += size;
}

inline void Protocols::sent_at_once(Peer& peer, Link& link, const SendCall& call) noexcept {
  count_sent(peer, link, call.data.size());
  completions.report_send(completion_of(call), (call.flags & FI_COMPLETION) != 0);
}

template <class Sender>
bool Protocols::send_at_once(Peer& peer, Sender& out, const SendCall& call) noexcept {
  Link& link = *peer.link;
  const bool wants_ack =
      (call.flags & Eager::kNeedsRequest & ~FI_TRANSMIT_COMPLETE) == FI_DELIVERY_COMPLETE;
  if (wants_ack ? !fits_one_packet(peer, call.data.size()) || !completions.has_spare_request() ||
                      !replies.has_room(peer, 0)
                : !may_send_at_once(peer, call))
    return false;
  const size_t size = call.data.size();
  PacketHeader header = Eager::header_of(call);
  if (wants_ack) header.flags |= kWantsAck;
  if (size <= kFreePayload || !out.offer(header, call.data, {0, size}, urgency_of(call.flags))) {
    std::byte* payload = out.reserve(size);
    if (payload == nullptr) return false;
    out.fill(payload, call.data, 0, size);
    out.commit(header, size, urgency_of(call.flags));
  }
  if (!wants_ack) {
    sent_at_once(peer, link, call);
    return true;
  }
  // The request is made while the packet is on its way.
  count_sent(peer, link, size);
  Request& request = completions.make_request(call.context, call.flags);
  request.entry = completion_of(call);
  request.peer = &peer;
  request.header.kind = header.kind;
  replies.await(request);
  return true;
}

// What holds for the whole run is checked once, and the counts are updated once.
template <class ConcreteLink, class Packets>
uint32_t Protocols::receive_at_once(Peer& peer, ConcreteLink& link, Packets packets) noexcept {
  const std::span<fi_cq_tagged_entry> room = completions.room_for_receives();
  const size_t most = std::min<size_t>(room.size(), peer.flow.envelopes_granted());
  if (most == 0 || peer.eager.is_assembling()) return 0;
  fi_cq_tagged_entry* next = room.data();
  size_t bytes = 0;
  const uint32_t count =
      packets(static_cast<uint32_t>(most),
              [&](const PacketHeader& header, const std::byte* payload, size_t size) {
                KEEL_ASSERT(size <= kFreePayload);
                if (kind_of(header) != Kind::message || header.length != size) return false;
                Request* receive = rx.find_receive(peer, header);
                if (receive == nullptr || (receive->flags & FI_MULTI_RECV) != 0 ||
                    !receive->data.contiguous() || size > receive->data.size())
                  return false;
                Rx::unpost(*receive);
                if ((receive->flags & FI_COMPLETION) != 0) [[likely]]
                  *next++ = {receive->entry.op_context,
                             Rx::completion_flags(receive->flags, header.flags),
                             size,
                             receive->data.front(),
                             header.data,
                             header.tag};
                copy_bytes(receive->data.front(), payload, size);
                completions.discard(*receive);
                bytes += size;
                if ((header.flags & kWantsAck) != 0) [[unlikely]]
                  Replies::owe_ack(peer);
                return true;
              });
  if (count == 0) return 0;
  completions.receive_queue->use_loan(static_cast<size_t>(next - room.data()));
  stats.messages_received += count;
  peer.bytes.received += bytes;
  link.eager_bytes += bytes;
  replies.send_acks(peer, link);
  peer.flow.charge({count, 0});
  flow.repay(peer, {count, 0});
  return count;
}

// Delivers a whole message to a plain receive that has room for it, and leaves other cases to
// Eager.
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
  peer.bytes.received += size;
  peer.link->eager_bytes += size;
  peer.flow.charge(cost);
  flow.repay(peer, cost);
  if ((header.flags & kWantsAck) != 0) replies.acknowledge(peer);
}

inline void Protocols::dispatch(Peer& peer, const Packet& packet) {
  if (kind_of(packet.header) == Kind::message) [[likely]] {
    // Two inlined copies, so that the copy for small messages has no code for payload credit.
    packet.header.length <= kFreePayload
        ? on_message(peer, packet, CreditCost::of_eager(0))
        : on_message(peer, packet, CreditCost::of_eager(packet.header.length));
  } else {
    dispatch_other(peer, Packet(packet));
  }
}

}  // namespace keel::proto
