// The packets that both transports carry. docs/protocol.md describes the exchanges.
#pragma once

#include <cstdint>
#include <cstring>

#include "base/io_list.h"
#include "base/link.h"

namespace keel::proto {

enum class Kind : uint8_t {
  message = 1,
  more,
  credit,
  offer,
  lead,
  pull,
  data,
  pushed,
  done,
  bequest,
  write,
  read,
  atomic,
  write_offer,
  read_offer,
  ack,
  reply,
};

enum PacketFlags : uint8_t {
  kTagged = 1,
  kHasData = 2,
  kWantsAck = 4,
  // An offer of an injected message, whose payload the sender will bequeath if it closes.
  kInjected = 8,
  kFetches = 16,
  // A pull from a sink that keeps the offer's lead packets.
  kTakesLead = 32,
};

// In detail[0] of `reply`, `pushed` and `done`. The first four are memory::Verdict.
enum class Status : uint8_t { ok, unknown_key, out_of_range, not_permitted, region_closed };

constexpr size_t kInjectLimit = 4096;
// Per operand, so that a compare and its operand fit in any link's packet.
constexpr size_t kAtomicLimit = 2048;

// The payload that one sender may have waiting for receives at one receiver.
constexpr uint32_t kEagerWindow = 1 << 20;
// A payload of this size fits in the record that every waiting message needs anyway.
constexpr size_t kFreePayload = 64;
constexpr uint32_t kCreditBatch = kEagerWindow / 4;
static_assert(kLargestEagerLimit + kCreditBatch <= kEagerWindow);

constexpr uint32_t credit_cost(size_t size) {
  return size > kFreePayload ? static_cast<uint32_t>(size) : 0;
}

struct Offer {
  uint64_t source;
  uint64_t size;
  RemoteBuffer buffer;
};

// Asks for bytes [start, end), to be written to `buffer` if there is one and sent otherwise.
struct Pull {
  uint64_t sink;
  uint64_t start;
  uint64_t end;
  RemoteBuffer buffer;
};

struct TargetRange {
  uint64_t address;
  uint64_t size;
  uint64_t key;
};
constexpr size_t kMostRanges = IoList::kCapacity;
static_assert(kInjectLimit + kMostRanges * sizeof(TargetRange) <= kSmallestPacketLimit);
static_assert(2 * kAtomicLimit <= kInjectLimit);

inline PacketHeader make_header(Kind kind, uint64_t tag = 0, uint64_t data = 0) {
  return {static_cast<uint8_t>(kind), 0, {}, 0, tag, data};
}

inline PacketHeader make_status(Kind kind, uint64_t tag, Status status) {
  return {static_cast<uint8_t>(kind), 0, {static_cast<uint8_t>(status), 0}, 0, tag, 0};
}

// Copies fields off the front of a payload. A field that is not all there reads as absent.
class PayloadReader {
 public:
  explicit PayloadReader(const Packet& packet) : next_(packet.payload), left_(packet.size) {}

  template <class Field>
  bool take(Field& field) {
    if (left_ < sizeof field) return false;
    std::memcpy(&field, next_, sizeof field);
    next_ += sizeof field;
    left_ -= sizeof field;
    return true;
  }

  const std::byte* rest() const { return next_; }
  size_t left() const { return left_; }

 private:
  const std::byte* next_;
  size_t left_;
};

inline Error status_error(uint8_t status) {
  switch (static_cast<Status>(status)) {
    case Status::unknown_key:
      return {FI_EKEYREJECTED, "the target has no region with this key"};
    case Status::out_of_range:
      return {FI_EACCES, "the range lies outside the target's region"};
    case Status::not_permitted:
      return {FI_EACCES, "the target's region does not grant this access"};
    case Status::region_closed:
      return {FI_EKEYREJECTED, "the target closed the region during the transfer"};
    default:
      return {FI_EREMOTEIO, format("the target reported status %u", status)};
  }
}

}  // namespace keel::proto
