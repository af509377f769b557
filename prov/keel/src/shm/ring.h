// One direction of a pair: a ring with one writer and one reader, who share no lock.
//
// Each packet takes one cache-line slot. A payload that does not fit in the slot goes in a byte
// ring, whose position both sides derive from the sizes. Stamps therefore always lie at the same
// offsets, and old payload can never be mistaken for a new packet.
#pragma once

#include <sys/uio.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "base/link.h"

namespace keel::shm {

constexpr size_t kLine = 64;
constexpr uint32_t kSlotCount = 128;
constexpr uint32_t kSlotPayload = 32;
constexpr uint32_t kDataBytes = 51 << 10;
constexpr uint32_t kPacketLimit = 16 << 10;
constexpr size_t kGateCount = 4;

// A payload never wraps, so up to one packet's worth of the byte ring may be skipped.
static_assert(2 * kPacketLimit <= kDataBytes && kPacketLimit >= kSmallestPacketLimit);

struct alignas(kLine) Slot {
  // The packet's number, from 1. Its release store publishes the slot and the payload.
  std::atomic<uint32_t> stamp;
  std::atomic<uint32_t> size;
  PacketHeader header;
  std::byte payload[kSlotPayload];
};
static_assert(sizeof(Slot) == kLine);

// Admits the ring's reader to one write into its writer's memory; see single_copy.h.
struct alignas(kLine) Gate {
  std::atomic<uint64_t> state;
  std::atomic<uint64_t> address;
  std::atomic<uint64_t> size;
};

// Lines that change at different rates are two apart, because prefetchers fetch them in pairs.
struct Segment {
  static constexpr uint32_t kReaderGone = UINT32_MAX;

  // First, because copies to and from whole pages are the fastest.
  std::byte data[kDataBytes];
  // Slots consumed in the high half, bytes in the low. The release store frees both.
  alignas(2 * kLine) std::atomic<uint64_t> consumed;
  // 0 while the reader polls this ring, else 1 + the doorbell bit to ring, or kReaderGone.
  alignas(2 * kLine) std::atomic<uint32_t> attention;
  // The writer's rare announcements.
  alignas(2 * kLine) std::atomic<uint32_t> wants_space;
  std::atomic<uint32_t> knows_doorbell;
  std::atomic<uint32_t> can_single_copy;
  alignas(2 * kLine) Gate gates[kGateCount];
  alignas(1024) Slot slots[kSlotCount];
};
static_assert(sizeof(Segment) == 60 << 10);

// The position in the byte ring, which writer and reader advance in the same way.
class DataCursor {
 public:
  // The bytes that placing a payload uses up, skipped ones included.
  uint32_t cost(uint32_t size) const {
    return padded(size) + (wraps(size) ? kDataBytes - offset_ : 0);
  }
  uint32_t offset_for(uint32_t size) const { return wraps(size) ? 0 : offset_; }
  void advance(uint32_t size) {
    total_ += cost(size);
    offset_ = offset_for(size) + padded(size);
  }
  uint32_t total() const { return total_; }

 private:
  static uint32_t padded(uint32_t size) { return (size + kLine - 1) & ~uint32_t{kLine - 1}; }
  bool wraps(uint32_t size) const { return offset_ + padded(size) > kDataBytes; }

  uint32_t offset_ = 0;
  uint32_t total_ = 0;
};

class RingWriter {
 public:
  RingWriter() = default;
  explicit RingWriter(Segment* segment) : segment_(segment) {}

  Segment* segment() const { return segment_; }

  // Where to put a payload of at most kPacketLimit bytes, or null while the ring is full.
  std::byte* reserve(uint32_t size) {
    if (!fits(size) && !(refresh() && fits(size))) return nullptr;
    return size <= kSlotPayload ? next_slot().payload : segment_->data + cursor_.offset_for(size);
  }

  void commit(const PacketHeader& header, uint32_t size) {
    Slot& slot = next_slot();
    if (size > kSlotPayload) cursor_.advance(size);
    slot.header = header;
    slot.size.store(size, std::memory_order_relaxed);
    slot.stamp.store(++written_, std::memory_order_release);
  }

  // Reads the reader's progress, which costs a cache miss. Returns whether it has moved.
  bool refresh() {
    const uint64_t consumed = segment_->consumed.load(std::memory_order_acquire);
    return std::exchange(consumed_, consumed) != consumed;
  }

 private:
  Slot& next_slot() const { return segment_->slots[written_ % kSlotCount]; }
  bool fits(uint32_t size) const {
    if (written_ - static_cast<uint32_t>(consumed_ >> 32) >= kSlotCount) return false;
    return size <= kSlotPayload ||
           cursor_.total() - static_cast<uint32_t>(consumed_) + cursor_.cost(size) <= kDataBytes;
  }

  Segment* segment_ = nullptr;
  uint64_t consumed_ = 0;
  uint32_t written_ = 0;
  DataCursor cursor_;
};

class RingReader {
 public:
  RingReader() = default;
  explicit RingReader(Segment* segment) : segment_(segment) {}

  Segment* segment() const { return segment_; }
  bool has_packet() const { return next_slot().stamp.load(std::memory_order_acquire) == read_ + 1; }

  void prefetch() const { __builtin_prefetch(&next_slot()); }

  // Takes the next packet, whose payload stays in the ring until `release`. Returns false if
  // its size is impossible.
  bool take(Packet& packet) {
    const Slot& slot = next_slot();
    const uint32_t size = slot.size.load(std::memory_order_relaxed);
    if (size > kPacketLimit) return false;
    packet.header = slot.header;
    packet.size = size;
    if (size <= kSlotPayload) {
      packet.payload = slot.payload;
    } else {
      packet.payload = segment_->data + cursor_.offset_for(size);
      cursor_.advance(size);
    }
    ++read_;
    return true;
  }

  void release() {
    segment_->consumed.store(uint64_t{read_} << 32 | cursor_.total(), std::memory_order_release);
  }

 private:
  const Slot& next_slot() const { return segment_->slots[read_ % kSlotCount]; }

  Segment* segment_ = nullptr;
  uint32_t read_ = 0;
  DataCursor cursor_;
};

// One per endpoint, mapped by all its peers.
struct Doorbell {
  // A peer whose ring is not being polled sets its bit. Peers beyond 64 share bits.
  alignas(2 * kLine) std::atomic<uint64_t> bits;
  // Set while the owner may be asleep. Whoever clears it wakes the owner.
  std::atomic<uint32_t> sleeping;
};

}  // namespace keel::shm
