// Starts the application's sends, RMA and atomics, in order for each peer.
#pragma once

#include "proto/transfers.h"

namespace keel::proto {

struct Message {
  IoList data;
  uint64_t tag;
  uint64_t cq_data;
  void* context;
  // The FI_* flags of the call, with FI_TAGGED or FI_MSG.
  uint64_t flags;
};

class Outbox {
 public:
  // `orders_rma` makes every operation wait for the large RMA before it.
  Outbox(Courier& courier, Transfers& transfers, Reporter& reporter, Stats& stats,
         size_t queue_limit, bool orders_rma)
      : courier_(courier),
        transfers_(transfers),
        reporter_(reporter),
        stats_(stats),
        queue_limit_(queue_limit),
        orders_rma_(orders_rma) {}

  // The path of a small message. Returns false, having done nothing, if it needs more than that.
  bool send_at_once(Peer& peer, const Message& message) {
    const size_t size = message.data.size();
    const Channel channel = peer.channel;
    if (peer.in_busy.is_linked() || (message.flags & kNeedsRecord) != 0 ||
        (orders_rma_ && peer.own_rma_transfers != 0) || !(channel.is_local() || channel))
      return false;
    if (size > kFreePayload &&
        size > std::min({channel.link().chunk_size, channel.link().eager_limit, peer.credit}))
      return false;
    std::byte* payload = channel.reserve(size);
    if (payload == nullptr) return false;
    channel.fill(payload, message.data, 0, size);
    channel.commit(header_of(message), size, urgency_of(message.flags));
    if (size > kFreePayload) peer.credit -= credit_cost(size);
    ++stats_.messages_sent;
    channel.count_eager(stats_, size);
    reporter_.sent(message.context, FI_SEND | (message.flags & (FI_TAGGED | FI_MSG)), size,
                   (message.flags & FI_COMPLETION) != 0);
    return true;
  }

  // Whatever `prepare` returns must be passed to `submit`.
  Operation& prepare(Kind kind, void* context, uint64_t flags, uint64_t completion_flags,
                     uint64_t cq_data);
  Operation& prepare(const Message& message);
  // Returns 0, -FI_EAGAIN, or for an operation that has no completion, the peer's failure.
  int submit(Peer& peer, Operation& operation);

  // Continues what had to wait. Returns how many operations moved on.
  unsigned flush(Peer& peer);
  void on_answer(Peer& peer, const Packet& packet);
  // Without a cause, nothing is reported.
  void end_all(Peer& peer, const Error& cause);

 private:
  static constexpr uint64_t kNeedsRecord =
      FI_FENCE | FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE;

  static PacketHeader header_of(const Message& message) {
    const auto flags =
        static_cast<uint8_t>(((message.flags & FI_TAGGED) != 0 ? kTagged : 0) |
                             ((message.flags & FI_REMOTE_CQ_DATA) != 0 ? kHasData : 0));
    return {static_cast<uint8_t>(Kind::message),        flags,       {},
            static_cast<uint32_t>(message.data.size()), message.tag, message.cq_data};
  }
  static Urgency urgency_of(uint64_t flags) {
    return (flags & FI_MORE) != 0 ? Urgency::more : Urgency::normal;
  }

  // Each returns whether the operation has left, in which case it may be gone.
  bool transmit(Peer& peer, Operation& operation);
  bool transmit_message(Peer& peer, Operation& operation);
  bool transmit_request(Peer& peer, Operation& operation);
  void offer(Peer& peer, Operation& operation);
  void await_answer(Peer& peer, Operation& operation);
  static void copy_buffers(Operation& operation);
  void finish(Peer& peer, Operation& operation, const Error& cause = {});

  Courier& courier_;
  Transfers& transfers_;
  Reporter& reporter_;
  Stats& stats_;
  const size_t queue_limit_;
  const bool orders_rma_;
  Pool<Operation> operations_;
};

}  // namespace keel::proto
