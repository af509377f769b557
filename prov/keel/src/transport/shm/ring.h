// One direction of a pair: a ring with one writer and one reader, who share no lock.
//
// Each packet takes one cache-line slot. A payload that does not fit in the slot goes in a byte
// ring, whose position both sides derive from the sizes. Stamps therefore always lie at the same
// offsets, and old payload can never be mistaken for a new packet. A large payload may lie in the
// writer's bounce buffer instead, and its slot then says where.
#pragma once

#include <sys/uio.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "transport/transport.h"

namespace keel::shm {

constexpr size_t kLine = 64;
constexpr uint32_t kSlotCount = 128;
constexpr uint32_t kSlotPayload = 32;
constexpr uint32_t kDataBytes = 51 << 10;
constexpr uint32_t kPacketLimit = 16 << 10;
constexpr uint32_t kEagerFragment = 8 << 10;
constexpr size_t kGuardCount = 4;
// From this size on, a slot holds a BulkNote.
constexpr uint32_t kSmallestBulk = 1025;
// The lines of a larger payload would hold up those of a message that comes the other way.
constexpr uint32_t kMostPrefetched = 256;
// Twice a large L2 cache.
constexpr uint32_t kBounceBytes = 2 << 20;
// What one ring may have unread in the bounce buffer.
constexpr uint32_t kBounceWindow = 256 << 10;
// A packet in the bounce buffer may be this large. Long copies are faster, but the ring has no room
// for them.
constexpr uint32_t kBouncePacketLimit = 32 << 10;

// Where a large payload waits for its reader; copy_chooser.h chooses.
enum class Staging : uint32_t {
  // The pair's own ring.
  ring,
  // The writer's bounce buffer, which is long enough to have left the reader's core when it comes
  // round.
  bounce,
  // The bounce buffer, written past the caches with non-temporal stores.
  streamed,
};
#ifdef __x86_64__
constexpr uint32_t kStagings = 3;
#else
constexpr uint32_t kStagings = 2;
#endif

constexpr uint32_t whole_lines(uint32_t size) { return (size + kLine - 1) & ~uint32_t{kLine - 1}; }

inline void touch_every(size_t stride, const std::byte* data, size_t size) {
  for (size_t at = 0; at < size; at += stride)
    [[maybe_unused]] const std::byte seen = static_cast<const volatile std::byte*>(data)[at];
}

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

inline void prefetch_to_write(const auto& slot) {
#ifdef __x86_64__
  // The builtin emits this only with -mprfchw, though older processors just ignore it.
  asm volatile("prefetchw %0" : : "m"(slot));
#else
  __builtin_prefetch(&slot, 1);
#endif
}

// See offer.h. Only the writer sets `open` and `copied`.
enum class OfferState : uint32_t { open, claimed, taken, refused, copied };

constexpr uint32_t kOfferSentinel = 1;

struct BulkNote {
  Staging staging = Staging::ring;
  uint32_t bounce_offset = 0;
  // In nanoseconds, or 0 if the packet was not timed.
  uint32_t write_time = 0;
  // `state` and `offered` count only if `staging` is `ring` and `bounce_offset` is kOfferSentinel.
  // The payload then lies at the address `offered` in the writer, and may not be in the ring yet.
  // Both sides change `state` in the slot itself.
  OfferState state = OfferState::open;
  uint64_t offered = 0;
};

inline std::atomic_ref<OfferState> offer_state(Slot& slot) {
  return std::atomic_ref(*reinterpret_cast<OfferState*>(slot.payload + offsetof(BulkNote, state)));
}

// What a reader tells its writer. It is only advice, so it needs no ordering.
struct Advice {
  // The fastest so far.
  Staging fastest = Staging::ring;
  // Whether the writer may try offers and the other stagings, for which the reader has to map the
  // bounce buffer.
  bool admits_trials = false;
  bool prefers_offers = false;

  uint32_t word() const {
    return static_cast<uint32_t>(fastest) | (admits_trials ? 0x100U : 0) |
           (prefers_offers ? 0x200U : 0);
  }
  static Advice of(uint32_t word) {
    return {static_cast<Staging>((word & 0xff) % kStagings), (word & 0x100) != 0,
            (word & 0x200) != 0};
  }
  bool operator==(const Advice&) const = default;
};

// Admits the ring's reader to one write into its writer's memory; see write_guard.h.
struct alignas(kLine) WriteGuard {
  std::atomic<uint64_t> state;
  std::atomic<uint64_t> address;
  std::atomic<uint64_t> size;
};

// Lines that change at different rates are two apart, because prefetchers fetch them in pairs.
struct RingSegment {
  static constexpr uint32_t kReaderGone = UINT32_MAX;

  // First, because copies to and from whole pages are the fastest.
  std::byte data[kDataBytes];
  // Slots consumed in the high half, bytes in the low. The release store frees both.
  alignas(2 * kLine) std::atomic<uint64_t> consumed;
  // It only throttles the writer: what frees a part of the bounce buffer is its slot.
  std::atomic<uint32_t> bounce_consumed;
  // Set while the reader copies straight from the writer's memory.
  std::atomic<uint32_t> is_reading;
  // 0 while the reader polls this ring, else 1 + the doorbell bit to ring, or kReaderGone.
  alignas(2 * kLine) std::atomic<uint32_t> attention;
  std::atomic<uint32_t> advice;
  // The writer's rare announcements.
  alignas(2 * kLine) std::atomic<uint32_t> wants_space;
  std::atomic<uint32_t> knows_doorbell;
  std::atomic<uint32_t> can_single_copy;
  // A change ends every key that the reader has for reading the writer's memory.
  std::atomic<uint32_t> read_epoch;
  alignas(2 * kLine) WriteGuard guards[kGuardCount];
  alignas(1024) Slot slots[kSlotCount];
};
static_assert(sizeof(RingSegment) == 60 << 10);

// The position in the byte ring, which writer and reader advance in the same way.
class DataCursor {
 public:
  // The bytes that placing a payload uses up, skipped ones included.
  uint32_t cost(uint32_t size) const {
    return whole_lines(size) + (wraps(size) ? kDataBytes - offset_ : 0);
  }
  uint32_t offset_for(uint32_t size) const { return wraps(size) ? 0 : offset_; }
  void advance(uint32_t size) {
    total_ += cost(size);
    offset_ = offset_for(size) + whole_lines(size);
  }
  uint32_t total() const { return total_; }

 private:
  bool wraps(uint32_t size) const { return offset_ + whole_lines(size) > kDataBytes; }

  uint32_t offset_ = 0;
  uint32_t total_ = 0;
};

class RingWriter {
 public:
  RingWriter() = default;
  explicit RingWriter(RingSegment* segment) : segment_(segment) {}

  RingSegment* segment() const { return segment_; }

  // Where to put a payload of at most kPacketLimit bytes, or null while the ring is full.
  std::byte* reserve(uint32_t size) {
    if (!fits(size) && !(refresh() && fits(size))) return nullptr;
    return size <= kSlotPayload ? next_slot().payload : segment_->data + cursor_.offset_for(size);
  }

  // A whole packet whose payload fits in its slot. Returns false if the ring was full when last
  // seen.
  bool put_small(const PacketHeader& header, const std::byte* payload, uint32_t size) {
    if (unread() >= kSlotCount) return false;
    const Position at = position();
    copy_bytes(at.slot().payload, payload, size);
    publish(at, header, size);
    return true;
  }

  // For a payload below kSmallestBulk.
  void commit(const PacketHeader& header, uint32_t size) {
    publish(position(), header, size);
    if (size <= kSlotPayload) return;
    cursor_.advance(size);
    // The next payload is likely to be of the same size, and the reader has long left its place.
    const std::byte* next = segment_->data + cursor_.offset_for(size);
    if (size <= kMostPrefetched && fits(2 * size))
      for (uint32_t at = 0; at < size; at += kLine) prefetch_to_write(next[at]);
  }
  void commit(const PacketHeader& header, uint32_t size, const BulkNote& note) {
    note.staging == Staging::ring ? cursor_.advance(size) : void(bounce_written_ += size);
    std::memcpy(next_slot().payload, &note, sizeof note);
    publish(position(), header, size);
  }

  // Reads the reader's progress, which costs a cache miss. Returns whether it has moved.
  bool refresh() {
    const uint64_t consumed = segment_->consumed.load(std::memory_order_acquire);
    bounce_consumed_ = segment_->bounce_consumed.load(std::memory_order_relaxed);
    return std::exchange(consumed_, consumed) != consumed;
  }

  // The reader's current count, at the cost of a cache miss.
  uint32_t packets_read() const {
    return static_cast<uint32_t>(segment_->consumed.load(std::memory_order_relaxed) >> 32);
  }
  bool is_all_read() const { return packets_read() == written_; }
  Advice advice() const { return Advice::of(segment_->advice.load(std::memory_order_relaxed)); }
  Slot& last_slot() const { return position().slot(kSlotCount - 1); }
  bool admits_to_bounce(uint32_t size) {
    return fits_bounce(size) || (refresh() && fits_bounce(size));
  }
  uint32_t next_packet() const { return written_ + 1; }
  bool was_read(uint32_t packet) {
    return written_ - packet >= unread() || (refresh() && written_ - packet >= unread());
  }

 private:
  // A copy of members, which the compiler would otherwise read again after each store of bytes.
  struct Position {
    Slot* slots;
    uint32_t written;

    Slot& slot(uint32_t ahead = 0) const { return slots[(written + ahead) % kSlotCount]; }
  };

  Position position() const { return {segment_->slots, written_}; }
  void publish(Position at, const PacketHeader& header, uint32_t size) {
    Slot& slot = at.slot();
    // Field by field. A whole copy reads the fresh header back with wider loads than wrote it, and
    // such loads wait for the payload's store to get its line from the reader.
    slot.header.kind = header.kind;
    slot.header.flags = header.flags;
    slot.header.detail[0] = header.detail[0];
    slot.header.detail[1] = header.detail[1];
    slot.header.length = header.length;
    slot.header.tag = header.tag;
    slot.header.data = header.data;
    slot.size.store(size, std::memory_order_relaxed);
    written_ = at.written + 1;
    slot.stamp.store(at.written + 1, std::memory_order_release);
    // Not the next slot, which the reader is about to poll.
    prefetch_to_write(at.slot(2));
  }

  uint32_t unread() const { return written_ - static_cast<uint32_t>(consumed_ >> 32); }
  bool fits_bounce(uint32_t size) const {
    return unread() < kSlotCount && bounce_written_ - bounce_consumed_ + size <= kBounceWindow;
  }
  Slot& next_slot() const { return position().slot(); }
  bool fits(uint32_t size) const {
    if (unread() >= kSlotCount) return false;
    return size <= kSlotPayload ||
           cursor_.total() - static_cast<uint32_t>(consumed_) + cursor_.cost(size) <= kDataBytes;
  }

  RingSegment* segment_ = nullptr;
  uint64_t consumed_ = 0;
  uint32_t written_ = 0;
  DataCursor cursor_;
  uint32_t bounce_written_ = 0;
  uint32_t bounce_consumed_ = 0;
};

class RingReader {
 public:
  RingReader() = default;
  RingReader(RingSegment* segment, const std::byte* bounce) : segment_(segment), bounce_(bounce) {
    await(1);
  }

  RingSegment* segment() const { return segment_; }
  const std::byte* bounce() const { return bounce_; }
  uint32_t bounce_read() const { return bounce_read_; }
  bool has_packet() const { return next_->stamp.load(std::memory_order_acquire) == awaited_; }

  // In a stream, the next packets' lines can be on their way while this one is delivered. A payload
  // is fetched only once it has been written, or its writer would have to take the lines back.
  void prefetch() const {
    if (!has_packet()) return;
    __builtin_prefetch(&segment_->slots[awaited_ % kSlotCount]);
    prefetch_payload();
  }
  // There must be a next packet.
  void prefetch_payload() const {
    const uint32_t size = next_->size.load(std::memory_order_relaxed);
    if (size <= kSlotPayload || size >= kSmallestBulk) return;
    const std::byte* payload = segment_->data + cursor_.offset_for(size);
    for (uint32_t at = 0; at < size; at += kLine) __builtin_prefetch(payload + at);
  }

  // Offers packets that lie whole in their slots to `take(header, payload, size)`, until it returns
  // false or has taken `most`. There must be a next packet. Returns how many it took.
  template <class Take>
  uint32_t take_small(uint32_t most, Take take) {
    const uint32_t first = awaited_;
    const uint32_t end = first + most;
    uint32_t awaited = first;
    const Slot* slot = next_;
    do {
      const uint32_t size = slot->size.load(std::memory_order_relaxed);
      const Slot* following = &segment_->slots[awaited % kSlotCount];
      __builtin_prefetch(following);
      if (size > kSlotPayload || !take(slot->header, slot->payload, size)) break;
      slot = following;
    } while (++awaited != end && slot->stamp.load(std::memory_order_acquire) == awaited);
    next_ = slot;
    awaited_ = awaited;
    return awaited - first;
  }

  // Takes the next packet, whose payload stays where it is until `release`. Returns false if
  // its size or place is impossible. `note` must be empty, and stays so for a small payload.
  bool take(Packet& packet, BulkNote& note) {
    const Slot& slot = *next_;
    const uint32_t size = slot.size.load(std::memory_order_relaxed);
    packet.header = slot.header;
    packet.size = size;
    if (size <= kSlotPayload) {
      packet.payload = slot.payload;
    } else if (size >= kSmallestBulk && !read_note(slot, size, note)) {
      return false;
    } else if (note.staging == Staging::ring) {
      packet.payload = segment_->data + cursor_.offset_for(size);
      cursor_before_ = cursor_;
      cursor_.advance(size);
    } else {
      packet.payload = bounce_ + note.bounce_offset;
      bounce_read_ += size;
    }
    await(awaited_ + 1);
    return true;
  }

  // Undoes the last `take`.
  void put_back(size_t size, Staging staging) {
    await(awaited_ - 1);
    if (staging != Staging::ring) {
      bounce_read_ -= static_cast<uint32_t>(size);
    } else if (size > kSlotPayload) {
      cursor_ = cursor_before_;
    }
  }

  void release() {
    segment_->bounce_consumed.store(bounce_read_, std::memory_order_relaxed);
    segment_->consumed.store(uint64_t{awaited_ - 1} << 32 | cursor_.total(),
                             std::memory_order_release);
  }

  void advise(Advice advice) const {
    segment_->advice.store(advice.word(), std::memory_order_relaxed);
  }
  uint32_t packets_taken() const { return awaited_ - 1; }
  Slot& last_slot() const { return segment_->slots[(awaited_ - 2) % kSlotCount]; }

 private:
  static bool read_note(const Slot& slot, uint32_t size, BulkNote& note) {
    std::memcpy(&note, slot.payload, sizeof note);
    // The peer can change the slot, so the compiler must not read it again after the checks.
    std::atomic_signal_fence(std::memory_order_seq_cst);
    if (note.staging != Staging::ring || note.bounce_offset != kOfferSentinel) note.offered = 0;
    return size <= (note.staging == Staging::ring ? kPacketLimit : kBouncePacketLimit) &&
           static_cast<uint32_t>(note.staging) < kStagings &&
           note.bounce_offset <= kBounceBytes - size;
  }

  void await(uint32_t packet) {
    awaited_ = packet;
    next_ = &segment_->slots[(packet - 1) % kSlotCount];
  }

  // The next packet's slot and stamp, kept ready since every poll needs them.
  const Slot* next_ = nullptr;
  uint32_t awaited_ = 0;
  RingSegment* segment_ = nullptr;
  const std::byte* bounce_ = nullptr;
  DataCursor cursor_;
  uint32_t bounce_read_ = 0;
  DataCursor cursor_before_;
};

struct Doorbell {
  // A peer whose ring is not being polled sets its bit. Peers beyond 64 share bits.
  alignas(2 * kLine) std::atomic<uint64_t> bits;
  // Set while the owner may be asleep. Whoever clears it wakes the owner.
  std::atomic<uint32_t> sleeping;
  // Set when the owner closes in good order, before it drops its links or its sockets.
  std::atomic<uint32_t> has_closed;
  // A hint, set during a single copy: the owner is slow to answer, but is not away.
  alignas(2 * kLine) std::atomic<uint32_t> is_copying;
};

// One per endpoint, mapped by all its peers. The bounce buffer takes no memory until it is used.
struct SharedSegment {
  std::byte bounce[kBounceBytes];
  Doorbell doorbell;
};

}  // namespace keel::shm
