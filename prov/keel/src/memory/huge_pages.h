// Moves buffers that large transfers use again and again into huge pages.
//
// The kernel's copy between two processes spends more time on walking small pages than on copying.
// MADV_COLLAPSE ends that, and changes no byte. A collapse can take milliseconds, so a block is
// collapsed only once its small pages have cost as much time, and only by a background thread.
#pragma once

#include <memory>
#include <mutex>

#include "base/range.h"
#include "base/wakeup_timer.h"

namespace keel::memory {

class HugePages {
 public:
  static constexpr size_t kBlockSize = size_t{2} << 20;
  // Below this size, two copies beat a single copy whatever the page size.
  static constexpr size_t kSmallestUse = size_t{256} << 10;

  // Nothing is collapsed until a timer is given. The timer is set when `collapse_next` has work.
  void wake_by(WakeupTimer* wakeup_timer);
  // Any thread may call these.
  void note_use(Range range) noexcept;
  // Whether the block at the middle of `range` has been collapsed into a huge page.
  bool is_collapsed(Range range) noexcept;
  uint64_t blocks_made() const { return blocks_made_.load(std::memory_order_relaxed); }
  // Collapses one block, if one is due.
  void collapse_next() noexcept;

 private:
  struct Block {
    uintptr_t start = 0;
    // The bytes of this block that transfers have moved since the last try.
    uint64_t bytes : 56 = 0;
    uint64_t tries : 7 = 0;
    uint64_t was_made : 1 = 0;
  };
  // The table is direct-mapped, so a contiguous array of up to 8 GiB has no collisions.
  static constexpr size_t kBlocks = 4096;
  static constexpr size_t kMostDue = 16;

  Block& place_of(uintptr_t start) { return blocks_[start / kBlockSize % kBlocks]; }

  // No other lock is taken under it, and it is not held during a collapse.
  std::mutex mutex_;
  WakeupTimer* wakeup_timer_ = nullptr;
  std::unique_ptr<Block[]> blocks_;
  uintptr_t due_[kMostDue];
  size_t due_count_ = 0;
  // What a collapse has lately taken.
  Nanos cost_ = kMillisecond;
  // Relaxed, since it is only a counter.
  std::atomic<uint64_t> blocks_made_{0};
};

// Whether the kernel's settings let a program ask for huge pages of HugePages::kBlockSize.
bool system_allows_huge_pages();

}  // namespace keel::memory
