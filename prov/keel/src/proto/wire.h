// The packets that every link carries. docs/protocol.md describes the exchanges.
#pragma once

#include <cstdint>
#include <cstring>

#include "memory/samples.h"
#include "transport/transport.h"

namespace keel::proto {

enum class Kind : uint8_t {
  // eager.h
  message = 1,
  message_fragment,
  // flow_control.h
  credit,
  credit_request,
  // rendezvous.h
  rts,
  early_fragment,
  cts,
  data_fragment,
  written,
  fin,
  // rma.h
  write,
  read,
  atomic,
  write_rts,
  read_cts,
  // replies.h
  ack,
  reply,
  // linger.h
  closing,
  // cancellations.h
  cancel,
  // rendezvous.h
  read_rts,
};

enum PacketFlags : uint8_t {
  kTagged = 1,
  kHasData = 2,
  kWantsAck = 4,
  // A credit_request that is for payload, and not for envelopes.
  kLacksPayload = 8,
  // A read_cts whose sink would rather read the bytes itself, and so asks for a read_rts.
  kPulls = 8,
  // A message that has neither a completion nor a completion level. Only its sender reads this
  // flag, from its copy for replay.
  kSilent = 8,
  kFetches = 16,
  // A CTS from a sink that keeps the early fragments which followed the RTS.
  kTakesEarly = 32,
  // A CTS for bytes that a device has moved once, and that were wrong.
  kRedone = 64,
  // The highest bit is association::kCarriesCount.
};

// In detail[0] of `reply`, `written` and `fin`. The values up to `not_permitted` equal those of
// memory::Verdict.
enum class Status : uint8_t {
  ok,
  unknown_key,
  out_of_range,
  not_permitted,
  region_closed,
  not_mapped,
  // A message was dropped at its sender's wish, before any receive had it.
  cancelled,
  // A server took its buffer back in the middle of the transfer.
  abandoned
};

// Names a request in packets. Only the side that made the id can interpret it.
enum class RequestId : uint64_t {};

constexpr size_t kInjectLimit = 4096;
// Per operand, so that a compare and its operand fit in any link's packet.
constexpr size_t kAtomicLimit = 2048;
// A payload of up to this size counts as part of its envelope, and takes no payload credit.
constexpr size_t kFreePayload = 64;

// What one endpoint may have outstanding at another. Only the simulation uses other values, so as
// to reach the limits often.
struct Windows {
  // Messages that no receive has taken yet.
  uint32_t envelopes = 4096;
  // The eager payload of unmatched messages, in bytes.
  uint32_t payload = 1 << 20;
  // Requests that await a reply. Large RMAs are counted separately, against the same number.
  uint32_t requests = 256;
  // The payload of all awaited replies.
  uint32_t reply_bytes = 512 << 10;
};
static_assert(kLargestEagerLimit <= Windows().payload * 3 / 4);

struct Rts {
  RequestId source;
  uint64_t size;
  RemoteBuffer buffer;
};

// If a device will read a message, its RTS carries the digest of the source's samples in the
// header's `length`.
struct CheckedRts : Rts {
  memory::Samples::Digest digest = 0;
};

// Asks for bytes [start, end), to be written to `buffer` if there is one and sent otherwise.
struct Cts {
  RequestId sink;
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

inline PacketHeader make_header(Kind kind, RequestId request, uint64_t data = 0) {
  return make_header(kind, static_cast<uint64_t>(request), data);
}

inline Kind kind_of(const PacketHeader& header) { return static_cast<Kind>(header.kind); }
inline Status status_of(const PacketHeader& header) {
  return static_cast<Status>(header.detail[0]);
}
inline PacketHeader with_status(PacketHeader header, Status status) {
  header.detail[0] = static_cast<uint8_t>(status);
  return header;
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

inline Error status_error(Status status) noexcept {
  switch (status) {
    case Status::ok:
      return {};
    case Status::unknown_key:
      return {FI_EKEYREJECTED, "the target has no region with this key"};
    case Status::out_of_range:
      return {FI_EACCES, "the range lies outside the target's region"};
    case Status::not_permitted:
      return {FI_EACCES, "the target's region or endpoint does not grant this access"};
    case Status::region_closed:
      return {FI_EKEYREJECTED, "the target closed the region during the transfer"};
    case Status::not_mapped:
      return {FI_EFAULT, "the target has no memory there that allows this access"};
    case Status::cancelled:
      return {FI_ECANCELED, "cancelled before any receive had it"};
    case Status::abandoned:
      return {FI_EREMOTEIO, "the peer, a server, gave the transfer up after it had begun"};
    default:
      return Error::formatted(FI_EREMOTEIO, "the target reported status %d",
                              static_cast<int>(status));
  }
}

}  // namespace keel::proto
