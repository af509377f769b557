// Moves buffers that large transfers use again and again into huge pages.
//
// The kernel's copy between two processes spends more time on walking small pages than on copying.
// MADV_COLLAPSE ends that, and changes no byte. It can take milliseconds, so a block gets it only
// once as much has been lost without it, and only a background thread asks.
#pragma once

#include <memory>
#include <mutex>

#include "base/range.h"
#include "base/wakeup_timer.h"

namespace keel::memory {

class HugePages {
 public:
  static constexpr size_t kBlockSize = size_t{2} << 20;
  // Below this, two copies win whatever the pages.
  static constexpr size_t kSmallestUse = size_t{256} << 10;

  // Nothing happens until this is given. It is set when `collapse_next` has work.
  void wake_by(WakeupTimer* wakeup_timer);
  // Any thread may call these.
  void note_use(Range range) noexcept;
  // Whether that has got a huge page, as far as its middle shows.
  bool has_moved(Range range) noexcept;
  uint64_t blocks_made() const { return blocks_made_.load(std::memory_order_relaxed); }
  // Takes one block, if one is due.
  void collapse_next() noexcept;

 private:
  struct Block {
    uintptr_t start = 0;
    // What transfers have moved of it since the last try.
    uint64_t bytes : 56 = 0;
    uint64_t tries : 7 = 0;
    uint64_t was_made : 1 = 0;
  };
  // Neighbours never share a place, so an array of 8 GiB is followed whole.
  static constexpr size_t kBlocks = 4096;
  static constexpr size_t kMostDue = 16;

  Block& place_of(uintptr_t start) { return blocks_[start / kBlockSize % kBlocks]; }

  // It is taken last, and is not held during a collapse.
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

// Whether the kernel's settings let a program ask for huge pages of that size.
bool system_allows_huge_pages();

}  // namespace keel::memory
