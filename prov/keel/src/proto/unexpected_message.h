// A message that came before its receive, and the memory that it waits in.
#pragma once

#include <array>

#include "base/pool.h"
#include "match/unexpected.h"
#include "proto/wire.h"

namespace keel::proto {

struct Peer;

struct KeptRts {
  RequestId source;
  RemoteBuffer buffer;
  // Association::links_ended when the RTS came.
  uint32_t links_ended;
  memory::Samples::Digest digest;
};

// There may be millions, so it is no Request, and has no member that it can do without.
struct UnexpectedMessage : match::Unexpected {
  enum class Form : uint32_t {
    // An eager message with some fragments missing.
    partial,
    // An eager message with all its payload.
    whole,
    // The payload is still with the sender.
    rts,
    // Its sender is closing, so the payload is being fetched.
    fetching,
    fetched,
    // Its sender has been succeeded by another endpoint, so its receive fails.
    orphaned,
  };
  static constexpr size_t kInlinePayload = 32;
  static constexpr unsigned kSeenAtBits = 20;

  UnexpectedMessage() {}  // NOLINT(modernize-use-equals-default): the union needs it

  Peer& peer() const { return *static_cast<Peer*>(const_cast<void*>(source)); }
  CheckedRts rts() const { return {{kept.source, size, kept.buffer}, kept.digest}; }
  bool has_room() const { return form != Form::rts && form != Form::orphaned; }
  std::byte* payload() { return size <= kInlinePayload ? small : outside; }

  Form form : 3;
  // The PacketFlags of its first packet.
  uint32_t flags : 5;
  uint32_t is_claimed : 1;
  // See FlowControl::hold.
  uint32_t epoch : 3;
  // Rx::second_of the last poll before the message came. It wraps after 12 days.
  uint32_t seen_at : kSeenAtBits;
  uint64_t cq_data;
  size_t size;
  union {
    std::byte small[kInlinePayload];
    std::byte* outside;
    KeptRts kept;
  };
};
static_assert(sizeof(UnexpectedMessage) <= 72);

class UnexpectedStore {
 public:
  explicit UnexpectedStore(Stats& stats) : stats_(stats) {}

  // Throws std::bad_alloc, having changed nothing. A new message has Form::rts.
  UnexpectedMessage& make(size_t size) {
    UnexpectedMessage& message = messages_.make();
    message.form = UnexpectedMessage::Form::rts;
    message.size = size;
    return message;
  }
  // Throws std::bad_alloc, having changed nothing.
  void make_room(UnexpectedMessage& message, UnexpectedMessage::Form form) {
    if (message.size > kFreePayload) {
      message.outside = new std::byte[message.size];
      stats_.unexpected_bytes = bytes_ += message.size;
    } else if (message.size > UnexpectedMessage::kInlinePayload) {
      message.outside = free_payloads_.make().data();
    }
    message.form = form;
  }

  // The caller must then give the message a form for which `has_room` is false.
  void free_room(UnexpectedMessage& message) noexcept {
    const size_t room = message.has_room() ? message.size : 0;
    if (room > kFreePayload) {
      delete[] message.outside;
      stats_.unexpected_bytes = bytes_ -= room;
    } else if (room > UnexpectedMessage::kInlinePayload) {
      free_payloads_.destroy(*reinterpret_cast<FreePayload*>(message.outside));
    }
  }
  void destroy(UnexpectedMessage& message) noexcept {
    free_room(message);
    messages_.destroy(message);
  }

  size_t bytes() const { return bytes_; }

 private:
  using FreePayload = std::array<std::byte, kFreePayload>;

  Stats& stats_;
  size_t bytes_ = 0;
  Pool<UnexpectedMessage> messages_;
  Pool<FreePayload> free_payloads_;
};

}  // namespace keel::proto
