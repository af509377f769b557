#include "proto/outbox.h"

namespace keel::proto {
namespace {

// Bounds the answers that a target may have to hold for us.
constexpr size_t kMostUnanswered = 256;

// No completion will tell the application when to stop driving progress for it.
bool is_silent(const Operation& operation) {
  return (operation.flags & (FI_INJECT | FI_COMPLETION)) == FI_INJECT;
}

}  // namespace

Operation& Outbox::prepare(Kind kind, void* context, uint64_t flags, uint64_t completion_flags,
                           uint64_t cq_data) {
  Operation& operation = operations_.make();
  operation.header = make_header(kind, 0, cq_data);
  if ((flags & FI_REMOTE_CQ_DATA) != 0) operation.header.flags = kHasData;
  operation.flags = flags;
  operation.report = {
      {context, completion_flags, 0, nullptr, 0, 0}, (flags & FI_COMPLETION) != 0, nullptr, 0};
  return operation;
}

Operation& Outbox::prepare(const Message& message) {
  Operation& operation = prepare(Kind::message, message.context, message.flags,
                                 FI_SEND | (message.flags & (FI_TAGGED | FI_MSG)), 0);
  operation.header = header_of(message);
  if ((message.flags & FI_DELIVERY_COMPLETE) != 0) operation.header.flags |= kWantsAck;
  operation.data = message.data;
  return operation;
}

int Outbox::submit(Peer& peer, Operation& operation) {
  operation.report.entry.len = std::max(operation.data.size(), operation.result.size());
  uint64_t& accepted =
      operation.kind() == Kind::message ? stats_.messages_sent : stats_.rma_operations;
  if (peer.failure) [[unlikely]] {
    if (!is_silent(operation)) return finish(peer, operation, peer.failure), 0;
    operations_.destroy(operation);
    return -peer.failure.code();
  }
  if (peer.queued_count != 0 || !transmit(peer, operation)) {
    // An accepted inject is on its way: its caller may never drive progress again.
    if (is_silent(operation) || peer.queued_count >= queue_limit_) {
      operations_.destroy(operation);
      return -FI_EAGAIN;
    }
    copy_buffers(operation);
    peer.queued.push_back(operation);
    ++peer.queued_count;
    courier_.mark_busy(peer);
  }
  ++accepted;
  return 0;
}

void Outbox::copy_buffers(Operation& operation) {
  if ((operation.flags & FI_INJECT) == 0 || operation.copy) return;
  const size_t size = operation.data.size();
  const size_t compare_size = operation.compare.size();
  operation.copy = std::make_unique<std::byte[]>(size + compare_size);
  std::byte* copy = operation.copy.get();
  operation.data.copy_out(0, copy, size);
  operation.compare.copy_out(0, copy + size, compare_size);
  operation.data = {copy, size};
  operation.compare = {copy + size, compare_size};
}

bool Outbox::transmit(Peer& peer, Operation& operation) {
  if (!peer.channel.is_ready() || !peer.held.empty()) return false;
  if (operation.sent == 0) {
    const bool earlier_unfinished =
        peer.unanswered_count != 0 || peer.own_transfers != 0 || !peer.unconfirmed.empty();
    if (((operation.flags & FI_FENCE) != 0 && earlier_unfinished) ||
        (orders_rma_ && peer.own_rma_transfers != 0) || peer.unanswered_count >= kMostUnanswered)
      return false;
  }
  return operation.kind() == Kind::message ? transmit_message(peer, operation)
                                           : transmit_request(peer, operation);
}

bool Outbox::transmit_message(Peer& peer, Operation& operation) {
  const Channel channel = peer.channel;
  const size_t size = operation.data.size();
  const bool is_inject = (operation.flags & FI_INJECT) != 0;
  if (operation.sent == 0 &&
      ((size > std::max<size_t>(channel.link().eager_limit, kFreePayload) && !is_inject) ||
       credit_cost(size) > peer.credit || (operation.flags & FI_MATCH_COMPLETE) != 0))
    return offer(peer, operation), true;

  const bool needs_answer = (operation.header.flags & kWantsAck) != 0;
  const bool needs_confirmation = !needs_answer && (operation.flags & FI_TRANSMIT_COMPLETE) != 0;
  do {
    const size_t part = std::min<size_t>(size - operation.sent, channel.link().chunk_size);
    std::byte* payload = channel.reserve(part);
    if (payload == nullptr) return false;
    channel.fill(payload, operation.data, operation.sent, part);
    if (operation.sent == 0) peer.credit -= credit_cost(size);
    channel.commit(operation.sent == 0 ? operation.header : make_header(Kind::more), part,
                   needs_confirmation ? Urgency::confirm : urgency_of(operation.flags));
    channel.count_eager(stats_, part);
    operation.sent += part;
  } while (operation.sent < size);

  operation.ticket = channel.sent();
  if (needs_answer) {
    await_answer(peer, operation);
  } else if (needs_confirmation && channel.arrived() < operation.ticket) {
    operation.hook.unlink();
    peer.unconfirmed.push_back(operation);
    courier_.mark_busy(peer);
  } else {
    finish(peer, operation);
  }
  return true;
}

bool Outbox::transmit_request(Peer& peer, Operation& operation) {
  const Channel channel = peer.channel;
  const size_t ranges = operation.header.length * sizeof(TargetRange);
  const size_t operands = operation.data.size() + operation.compare.size();
  if (operands > channel.link().packet_limit - ranges) return offer(peer, operation), true;
  if (operation.result.size() > channel.link().packet_limit) {
    transfers_.request_read(peer, operation);
    operations_.destroy(operation);
    return true;
  }
  std::byte* payload = channel.reserve(ranges + operands);
  if (payload == nullptr) return false;
  for (size_t i = 0; i < operation.header.length; ++i)
    std::memcpy(payload + i * sizeof(TargetRange), &operation.ranges[i], sizeof(TargetRange));
  channel.fill(payload + ranges, operation.data, 0, operation.data.size());
  operation.compare.copy_out(0, payload + ranges + operation.data.size(), operation.compare.size());
  channel.commit(operation.header, ranges + operands, urgency_of(operation.flags));
  channel.count_eager(stats_, operands);
  await_answer(peer, operation);
  return true;
}

void Outbox::offer(Peer& peer, Operation& operation) {
  copy_buffers(operation);
  if (is_silent(operation) && (operation.flags & kNeedsRecord) == 0) {
    reporter_.succeed(operation.report, peer);
    operation.report.entry.flags = 0;
  }
  transfers_.offer(peer, operation);
  operations_.destroy(operation);
}

void Outbox::await_answer(Peer& peer, Operation& operation) {
  operation.hook.unlink();
  peer.unanswered.push_back(operation);
  ++peer.unanswered_count;
}

void Outbox::finish(Peer& peer, Operation& operation, const Error& cause) {
  if (cause) {
    reporter_.fail(operation.report, &peer, cause);
  } else {
    reporter_.succeed(operation.report, peer);
  }
  operations_.destroy(operation);
}

unsigned Outbox::flush(Peer& peer) {
  unsigned moved = 0;
  for (; !peer.unconfirmed.empty() && peer.unconfirmed.front().ticket <= peer.channel.arrived();
       ++moved)
    finish(peer, peer.unconfirmed.front());
  for (; peer.queued_count != 0 && transmit(peer, peer.queued.front()); ++moved)
    --peer.queued_count;
  return moved;
}

// `tag` counts plain successes. A reply then answers one more request.
void Outbox::on_answer(Peer& peer, const Packet& packet) {
  for (uint64_t left = packet.header.tag; left != 0; --left, --peer.unanswered_count) {
    if (peer.unanswered.empty() || peer.unanswered.front().result.size() != 0)
      return peer.reject("an acknowledgement that fits no request");
    finish(peer, peer.unanswered.front());
  }
  if (static_cast<Kind>(packet.header.kind) == Kind::ack) return;

  const uint8_t status = packet.header.detail[0];
  if (peer.unanswered.empty() ||
      (status == 0 && packet.size != peer.unanswered.front().result.size()))
    return peer.reject("a reply that fits no request");
  Operation& operation = peer.unanswered.front();
  --peer.unanswered_count;
  if (status != 0) return finish(peer, operation, status_error(status));
  operation.result.copy_in(0, packet.payload, packet.size);
  peer.channel.count_eager(stats_, packet.size);
  reporter_.succeed(operation.report, peer);
  operations_.destroy(operation);
}

void Outbox::end_all(Peer& peer, const Error& cause) {
  for (List<Operation>* list : {&peer.unconfirmed, &peer.unanswered, &peer.queued}) {
    while (!list->empty()) {
      if (cause) reporter_.fail(list->front().report, &peer, cause);
      operations_.destroy(list->front());
    }
  }
  peer.queued_count = peer.unanswered_count = 0;
}

}  // namespace keel::proto
