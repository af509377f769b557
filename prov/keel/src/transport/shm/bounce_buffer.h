// An endpoint's one long stretch of shared memory, which all its links write large payloads to.
#pragma once

#include <optional>

#include "transport/shm/ring.h"

namespace keel::shm {

// The buffer is handed out in blocks, in a circle. A block serves one ring at a time.
class BounceBuffer {
 public:
  explicit BounceBuffer(std::byte* memory) : memory_(memory) {}

  // Room for the ring's next packet, as an offset; or none if the next block is still unread, so
  // that a stalled peer holds up nobody.
  std::optional<uint32_t> place(RingWriter& ring, uint32_t size);
  std::byte* at(uint32_t offset) const { return memory_ + offset; }
  // Must be called before `ring` is destroyed. `has_ended` says that its reader has certainly
  // ended.
  void forget(RingWriter& ring, bool has_ended);

 private:
  struct Block {
    RingWriter* ring = nullptr;
    uint32_t last_packet = 0;
    // Its reader was given up, but may only seem dead, and must not find another peer's bytes here.
    bool abandoned = false;
  };
  static constexpr uint32_t kBlockBytes = kBouncePacketLimit;

  std::byte* const memory_;
  // Whether the pages could be allocated. Empty until the buffer's first use.
  std::optional<bool> has_pages_;
  uint32_t current_ = 0;
  uint32_t used_ = 0;
  Block blocks_[kBounceBytes / kBlockBytes];
};

// Takes the page faults of a bounce buffer's first lap now, where they spoil no measurement.
void populate_bounce(const std::byte* memory);
// Takes a peer's bounce buffer out of our page tables again. It keeps its bytes, since it is
// shared.
void depopulate_bounce(const std::byte* memory);

}  // namespace keel::shm
