// Copies of the packets that the peer has not acknowledged, to be sent again if the link breaks.
#pragma once

#include <memory>

#include "base/list.h"
#include "base/stats.h"
#include "transport/link.h"

namespace keel::association {

// Packets, one after another, each with its size and header in front.
struct ReplayBlock {
  ListHook hook;
  std::unique_ptr<std::byte[]> bytes;
  uint32_t capacity = 0;
  // It holds the packets from number `start + 1` to the next block's `start`, or to Replay::sent.
  uint64_t start = 0;
};

// An endpoint's blocks. The block last given back is taken first, while it is in the CPU's cache.
class ReplayPool {
 public:
  // Beyond this, only a peer with no unacknowledged packet gets a block. So a stalled peer holds up
  // no other.
  static constexpr size_t kMostBytes = size_t{64} << 20;

  explicit ReplayPool(Stats& stats) : in_use_(stats.replay_bytes) {}
  ReplayPool(const ReplayPool&) = delete;
  ReplayPool& operator=(const ReplayPool&) = delete;
  ~ReplayPool() { trim(); }

  size_t in_use() const { return in_use_; }
  // Null if there is no memory.
  ReplayBlock* take(size_t room) noexcept;
  void give_back(ReplayBlock& block) noexcept;
  void trim() noexcept;

 private:
  uint64_t& in_use_;
  List<ReplayBlock> spare_[3];
};

// Packets are numbered from 1, by counting. No number travels with them.
class Replay {
 public:
  static constexpr size_t kMostBytes = size_t{4} << 20;
  // So that the low 16 bits of a count say which packet it means.
  static constexpr uint64_t kMostPackets = 1 << 15;

  Replay() = default;
  Replay(const Replay&) = delete;
  Replay& operator=(const Replay&) = delete;
  ~Replay() { blocks_.clear_and_dispose(std::default_delete<ReplayBlock>()); }

  uint64_t sent() const { return sent_; }
  uint64_t acknowledged() const { return acknowledged_; }
  bool empty() const { return acknowledged_ == sent_; }
  // If so, ask for the peer's count now, so that it comes before the room runs out.
  bool is_half_full() const {
    return bytes_ > kMostBytes / 2 || sent_ - acknowledged_ > kMostPackets / 2;
  }

  bool has_room(size_t size) const { return room_ >= room_for(size); }
  // Makes room for a payload of `size`. Returns false if the peer must acknowledge some packets
  // first, or there is no memory.
  bool grow(ReplayPool& pool, size_t size) noexcept;
  // Writes the next packet's header, for which there must be room. The payload goes right after it.
  PacketHeader* prepare(const PacketHeader& header, size_t size) noexcept {
    return &(new (next_) Record{size, header})->header;
  }
  // Adds the packet that `prepare` has begun.
  void append(size_t size) noexcept {
    next_ += room_for(size);
    room_ -= room_for(size);
    ++sent_;
  }
  // Frees the packets up to `count`, which must lie between `acknowledged()` and `sent()`. It may
  // keep one empty block for the next packet, until `trim`.
  void acknowledge(ReplayPool& pool, uint64_t count) noexcept;
  void trim(ReplayPool& pool) noexcept;
  void reset(ReplayPool& pool) noexcept;

  // Calls `send(packet, is_last)` for each packet after number `resent`, until `send` returns
  // false. It advances `resent` past each packet that is taken.
  template <class Send>
  void resend(uint64_t& resent, Send send) const {
    for (auto block = blocks_.begin(); block != blocks_.end(); ++block) {
      const uint64_t last = last_of(block);
      const std::byte* next = block->bytes.get();
      for (uint64_t number = block->start + 1; number <= last && resent < last; ++number) {
        Record record;
        std::memcpy(&record, next, sizeof record);
        if (number > resent) {
          if (!send(Packet{record.header, next + sizeof record, record.size}, number == sent_))
            return;
          resent = number;
        }
        next += room_for(record.size);
      }
    }
  }

 private:
  struct Record {
    size_t size;
    PacketHeader header;
  };

  static size_t room_for(size_t size) { return sizeof(Record) + (size + 31) / 32 * 32; }
  uint64_t last_of(List<ReplayBlock>::const_iterator block) const {
    return ++block != blocks_.end() ? block->start : sent_;
  }
  void give_back(ReplayPool& pool, ReplayBlock& block) noexcept;

  List<ReplayBlock> blocks_;
  // What is left of the last block.
  std::byte* next_ = nullptr;
  uint32_t room_ = 0;
  uint32_t bytes_ = 0;
  uint64_t sent_ = 0;
  uint64_t acknowledged_ = 0;
};

}  // namespace keel::association
