#include "transport/shm/bounce_buffer.h"

#include <sys/mman.h>

namespace keel::shm {
namespace {

// MADV_POPULATE_WRITE, from Linux 5.14.
constexpr int kPopulateWrite = 23;

// Where memory is short, this fails, whereas a store would raise SIGBUS.
bool take_pages(std::byte* memory) {
  if (madvise(memory, kBounceBytes, kPopulateWrite) == 0) return true;
  if (errno != EINVAL) return false;
  std::memset(memory, 0, kBounceBytes);
  return true;
}

}  // namespace

std::optional<uint32_t> BounceBuffer::place(RingWriter& ring, uint32_t size) {
  if (!has_pages_) has_pages_ = take_pages(memory_);
  if (!*has_pages_) return std::nullopt;
  if (blocks_[current_].ring != &ring || used_ + size > kBlockBytes) {
    current_ = (current_ + 1) % std::size(blocks_);
    Block& block = blocks_[current_];
    used_ = kBlockBytes;
    if (block.abandoned || (block.ring != nullptr && !block.ring->was_read(block.last_packet)))
      return std::nullopt;
    block.ring = &ring;
    used_ = 0;
  }
  blocks_[current_].last_packet = ring.next_packet();
  return current_ * kBlockBytes + std::exchange(used_, used_ + whole_lines(size));
}

void BounceBuffer::forget(RingWriter& ring, bool has_ended) {
  for (Block& block : blocks_) {
    if (block.ring != &ring) continue;
    block.ring = nullptr;
    block.abandoned = !has_ended && ring.segment()->attention.load() != RingSegment::kReaderGone &&
                      !ring.was_read(block.last_packet);
  }
}

void populate_bounce(const std::byte* memory) {
  constexpr size_t kSmallestPage = 4096;
  touch_every(kSmallestPage, memory, kBounceBytes);
}

void depopulate_bounce(const std::byte* memory) {
  madvise(const_cast<std::byte*>(memory), kBounceBytes, MADV_DONTNEED);
}

}  // namespace keel::shm
