// What the stream carries after the handshake. docs/protocol.md describes it.
#pragma once

#include <memory>

#include "transport/transport.h"

namespace keel::tcp {

constexpr uint32_t kPacketLimit = kLargestPacketLimit;

enum class FrameType : uint8_t {
  packet = 1,
  // Direct access: a request for bytes behind a key.
  read,
  // A chunk of the answer to the oldest `read`.
  read_data,
  // A chunk of a direct write.
  write_data,
  // `span.size` bytes of the stream have arrived.
  ack,
  // `span.size` more answers whose pages were lent have arrived whole.
  receipt,
  // The reply to a receipt: the buffers of `span.size` more lent answers were unchanged until then.
  // A sender that gives up hands its buffer back, and what is on its way may then change.
  seal,
  goodbye,
};

enum FrameFlags : uint8_t {
  kWantsAckFrame = 1,
  // The sender's kernel holds small packets back until TCP has acknowledged this frame.
  kWantsQuickAck = 2,
  // This chunk may be lent, and not copied, so its answer counts only with a seal.
  kLent = 4,
};

struct Span {
  uint64_t key;
  uint64_t address;
  uint64_t size;
};

struct Frame {
  FrameType type;
  uint8_t flags;
  uint16_t reserved;
  // The bytes that follow.
  uint32_t size;
  union {
    PacketHeader header;
    Span span;
  };

  static Frame of(FrameType type, Span span, size_t size = 0) {
    Frame frame{type, 0, 0, static_cast<uint32_t>(size), {}};
    frame.span = span;
    return frame;
  }
};
static_assert(sizeof(Frame) == 32);

// Bytes on their way to or from a socket.
struct Buffer {
  static constexpr size_t kCapacity = 2 * (kPacketLimit + sizeof(Frame));

  std::byte* front() { return bytes + begin; }
  std::byte* back() { return bytes + end; }
  size_t size() const { return end - begin; }
  size_t room() const { return kCapacity - end; }

  size_t begin = 0;
  size_t end = 0;
  alignas(64) std::byte bytes[kCapacity];
};

// A link has a buffer only while it has bytes to keep, so an idle peer costs none.
class BufferPool {
 public:
  // Returns false if there is no memory.
  bool fill(std::unique_ptr<Buffer>& holder) noexcept {
    if (!holder) holder = count_ != 0 ? std::move(spare_[--count_]) : make();
    return holder != nullptr;
  }
  void take_if_empty(std::unique_ptr<Buffer>& holder) noexcept {
    if (!holder || holder->size() != 0) return;
    holder->begin = holder->end = 0;
    // The buffer just returned is always kept, even in a full pool, since its last packet may have
    // yet to be copied for replay.
    count_ = std::min(count_ + 1, spare_.size());
    spare_[count_ - 1] = std::move(holder);
  }

 private:
  // The bytes are not initialised, so small messages make only a page of the buffer resident.
  static std::unique_ptr<Buffer> make() {
    return std::unique_ptr<Buffer>(new (std::nothrow) Buffer);
  }

  std::array<std::unique_ptr<Buffer>, 4> spare_;
  size_t count_ = 0;
};

}  // namespace keel::tcp
