#include "memory/huge_pages.h"

#include <fcntl.h>
#include <linux/mempolicy.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>

#include "base/files.h"

namespace keel::memory {
namespace {

// MADV_COLLAPSE, from Linux 6.1.
constexpr int kCollapse = 25;
// Huge pages at both ends save 10 us for each MiB, so each end saves 1 ns for this many bytes.
constexpr uint64_t kBytesPerNanosecond = 200;
// A block that was huge already takes no time, and says nothing of the others.
constexpr Nanos kLeastCost = 250 * kMicrosecond;
// Each try doubles the wait for the next, since the address may hold new pages every time.
constexpr uint64_t kMostDoublings = 16;
// The kernel refuses while a transfer has a page pinned.
constexpr int kTriesWhileBusy = 8;
constexpr size_t kPageSize = 4096;

// Whether every page of the block is present and private. A collapse would otherwise fill the
// holes, or copy what is shared with a child.
bool has_all_pages_to_itself(uintptr_t start) {
  constexpr uint64_t kPresent = uint64_t{1} << 63;
  constexpr uint64_t kFileOrShared = uint64_t{1} << 61;
  constexpr uint64_t kExclusive = uint64_t{1} << 56;
  uint64_t pages[HugePages::kBlockSize / kPageSize];
  const UniqueFd map(open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC));
  return pread(map.get(), pages, sizeof pages,
               static_cast<off_t>(start / kPageSize * sizeof *pages)) == sizeof pages &&
         std::ranges::all_of(pages, [](uint64_t page) {
           return (page & (kPresent | kFileOrShared | kExclusive)) == (kPresent | kExclusive);
         });
}

// A huge page lies on one NUMA node, which would defeat interleaving. Without NUMA, get_mempolicy
// fails and leaves MPOL_DEFAULT.
bool is_interleaved(uintptr_t start) {
  const auto spreads = [](uintptr_t address) {
    int mode = MPOL_DEFAULT;
    syscall(SYS_get_mempolicy, &mode, nullptr, 0, address, address != 0 ? MPOL_F_ADDR : 0);
    mode &= ~MPOL_MODE_FLAGS;
    return mode == MPOL_INTERLEAVE || mode > MPOL_LOCAL;
  };
  return spreads(0) || spreads(start);
}

// The kernel itself heeds MADV_NOHUGEPAGE and PR_SET_THP_DISABLE.
bool collapse(uintptr_t start) {
  if (!system_allows_huge_pages() || is_interleaved(start) || !has_all_pages_to_itself(start))
    return false;
  for (int tries = 0; tries < kTriesWhileBusy; ++tries) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    if (madvise(reinterpret_cast<void*>(start), HugePages::kBlockSize, kCollapse) == 0) return true;
    if (errno != EAGAIN) break;
  }
  return false;
}

}  // namespace

// MADV_COLLAPSE does not heed "never" in these settings, so we must.
bool system_allows_huge_pages() {
  const auto setting = [](const char* name) {
    return read_small_file(std::string("/sys/kernel/mm/transparent_hugepage/") + name);
  };
  const auto chooses = [](const std::string& text, const char* word) {
    return text.find(word) != std::string::npos;
  };
  std::string enabled = setting("hugepages-2048kB/enabled");
  if (enabled.empty() || chooses(enabled, "[inherit]")) enabled = setting("enabled");
  return setting("hpage_pmd_size") == std::to_string(HugePages::kBlockSize) &&
         !chooses(enabled, "[never]") && !chooses(setting("defrag"), "[never]");
}

void HugePages::wake_by(WakeupTimer* wakeup_timer) {
  const std::lock_guard guard(mutex_);
  wakeup_timer_ = wakeup_timer;
}

void HugePages::note_use(Range range) noexcept {
  const std::lock_guard guard(mutex_);
  if (wakeup_timer_ == nullptr) return;
  if (!blocks_) blocks_.reset(new (std::nothrow) Block[kBlocks]);
  const size_t due_before = due_count_;
  const uint64_t price = static_cast<uint64_t>(cost_) * kBytesPerNanosecond;
  for (uintptr_t start = range.start / kBlockSize * kBlockSize; blocks_ && start < range.end;
       start += kBlockSize) {
    Block& block = place_of(start);
    if (block.start != start) block = {start};
    block.bytes += std::min(range.end, start + kBlockSize) - std::max(range.start, start);
    if (block.bytes >> block.tries < price || due_count_ == kMostDue) continue;
    block.bytes = 0;
    block.tries = std::min<uint64_t>(block.tries + 1, kMostDoublings);
    due_[due_count_++] = start;
  }
  if (due_count_ != due_before) wakeup_timer_->set();
}

bool HugePages::is_collapsed(Range range) noexcept {
  if (blocks_made() == 0) return false;
  const uintptr_t start = (range.start + range.size() / 2) / kBlockSize * kBlockSize;
  const std::lock_guard guard(mutex_);
  return place_of(start).start == start && place_of(start).was_made != 0;
}

void HugePages::collapse_next() noexcept try {
  std::unique_lock guard(mutex_);
  if (due_count_ == 0) return;
  const uintptr_t start = due_[--due_count_];
  guard.unlock();
  const Nanos began = now();
  const bool is_huge = collapse(start);
  const Nanos cost = std::max(now() - began, kLeastCost);
  guard.lock();
  if (Block& block = place_of(start); is_huge && block.start == start && block.was_made == 0) {
    block.was_made = 1;
    cost_ += (cost - cost_) / 4;
    blocks_made_.fetch_add(1, std::memory_order_relaxed);
  }
  if (due_count_ != 0 && wakeup_timer_ != nullptr) wakeup_timer_->set();
} catch (const std::bad_alloc&) {
  // The block comes due again if it stays in use.
}

}  // namespace keel::memory
