// Messages that are sent whole before they are matched, in one packet or in fragments.
#pragma once

#include "proto/rx.h"
#include "proto/tx.h"

namespace keel::proto {

class Eager {
 public:
  // The message whose remaining fragments come next.
  class PeerState {
   public:
    bool is_assembling() const { return filled_ != size_; }
    void each_request(auto visit) const {
      if (is_assembling() && receive_ != nullptr) visit(*receive_);
    }

   private:
    friend class Eager;

    // While a message is assembling, exactly one of `receive_` and `message_` is set.
    Request* receive_ = nullptr;
    UnexpectedMessage* message_ = nullptr;
    uint32_t filled_ = 0;
    uint32_t size_ = 0;
    bool wants_ack_ = false;
  };

  // A send with one of these flags does not end within its call.
  static constexpr uint64_t kNeedsRequest =
      FI_FENCE | FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE;

  explicit Eager(Protocols& protocols) : protocols_(protocols) {}

  static PacketHeader header_of(const SendCall& call) {
    const auto flags = static_cast<uint8_t>(
        ((call.flags & FI_TAGGED) != 0 ? kTagged : 0) |
        ((call.flags & FI_REMOTE_CQ_DATA) != 0 ? kHasData : 0) |
        ((call.flags & (FI_INJECT | FI_COMPLETION | kNeedsRequest)) == FI_INJECT ? kSilent : 0));
    return {static_cast<uint8_t>(Kind::message),     flags,    {},
            static_cast<uint32_t>(call.data.size()), call.tag, call.cq_data};
  }

  // Sends any message. One that is too large goes on to Rendezvous, as does one that lacks payload
  // credit and has a completion. Throws std::bad_alloc, having changed nothing.
  Attempt send(Request& request);

  // Takes the first packet of any message; fast_path.h handles the usual cases itself. `found` is
  // the first posted receive that matches. Throws std::bad_alloc, having taken nothing.
  void on_message(Peer& peer, const Packet& packet, Request* found);
  void on_fragment(Peer& peer, const Packet& packet) noexcept;

  // The unexpected message that is still assembling has met its receive.
  static void redirect(Peer& peer, Request& receive, const std::byte* received) noexcept;
  void fail_assembly(Peer& peer, const Error& cause) noexcept;

 private:
  void append(Peer& peer, const Packet& packet) noexcept;

  Protocols& protocols_;
};

}  // namespace keel::proto
