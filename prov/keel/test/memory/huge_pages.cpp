#include "memory/huge_pages.h"

#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <fstream>

#include "client/pattern.h"
#include "fabtests/harness/runner.h"

namespace {

using keel::Range;
using keel::memory::HugePages;

constexpr size_t kBlock = HugePages::kBlockSize;

// One block, in a mapping of its own, with all its pages.
struct HotBlock {
  HotBlock() {
    CHECK(mapping != MAP_FAILED);
    // Where the system gives huge pages unasked, it does so only to a whole block of one mapping.
    for (std::byte* half : {data, data + kBlock / 2}) {
      CHECK_EQ(mprotect(half, kBlock / 2, PROT_READ | PROT_WRITE), 0);
      keel::client::fill_pattern(half, kBlock / 2, 1);
    }
    pages.wake_by(&wakeup_timer);
  }
  HotBlock(const HotBlock&) = delete;
  HotBlock& operator=(const HotBlock&) = delete;
  ~HotBlock() { munmap(mapping, 3 * kBlock); }

  void use(size_t times) {
    for (; times != 0; --times) {
      pages.note_use(Range::of(data + kBlock / 4, kBlock / 2));
      pages.collapse_next();
    }
  }
  // A line of the mapping's entry in smaps.
  size_t kib_of(const std::string& field) const {
    std::ifstream entries("/proc/self/smaps");
    std::string word;
    while (entries >> word && !word.starts_with(keel::format("%lx-", Range::of(data, 0).start))) {
    }
    while (entries >> word && word != field) {
    }
    size_t kib = SIZE_MAX;
    entries >> kib;
    return kib;
  }

  void* const mapping = mmap(nullptr, 3 * kBlock, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  std::byte* const data =
      static_cast<std::byte*>(mapping) + kBlock - reinterpret_cast<uintptr_t>(mapping) % kBlock;
  keel::WakeupTimer wakeup_timer{keel::kSecond};
  HugePages pages;
};

// Any kernel that knows MADV_COLLAPSE accepts it for no bytes.
bool can_have_huge_pages() {
  constexpr int kMadviseCollapse = 25;
  return keel::memory::system_allows_huge_pages() && madvise(nullptr, 0, kMadviseCollapse) == 0;
}

}  // namespace

TEST(a_block_gets_a_huge_page_only_once_it_has_been_used_much) {
  HotBlock block;
  block.use(100);
  CHECK(block.pages.blocks_made() == 0 && block.kib_of("AnonHugePages:") == 0);
  block.use(10000);
  CHECK_EQ(block.pages.blocks_made(), can_have_huge_pages() ? 1 : 0);
  CHECK(block.pages.is_collapsed(Range::of(block.data, kBlock)) == can_have_huge_pages() &&
        !block.pages.is_collapsed(Range::of(block.data + kBlock, kBlock)));
  CHECK_EQ(block.kib_of("AnonHugePages:"), can_have_huge_pages() ? 2048 : 0);
  CHECK_EQ(block.kib_of("Rss:"), 2048);
  for (const std::byte* half : {block.data, block.data + kBlock / 2})
    CHECK(keel::client::has_pattern(half, kBlock / 2, 1));
}

TEST(no_huge_page_fills_a_hole_or_goes_against_the_programs_wishes) {
  enum Obstacle { kHole, kZeroPage, kSharedWithChild, kAdvice, kProcessFlag };
  for (const Obstacle obstacle : {kHole, kZeroPage, kSharedWithChild, kAdvice, kProcessFlag}) {
    HotBlock block;
    if (obstacle <= kZeroPage) CHECK_EQ(madvise(block.data, 4096, MADV_DONTNEED), 0);
    if (obstacle == kZeroPage)
      CHECK_EQ(*static_cast<volatile std::byte*>(block.data), std::byte{0});
    if (obstacle == kAdvice) madvise(block.data, kBlock, MADV_NOHUGEPAGE);
    if (obstacle == kProcessFlag) CHECK_EQ(prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0), 0);
    const pid_t child = obstacle == kSharedWithChild ? fork() : -1;
    if (child == 0) _exit(pause());
    const size_t resident = block.kib_of("Rss:");
    block.use(10000);
    prctl(PR_SET_THP_DISABLE, 0, 0, 0, 0);
    if (child > 0) kill(child, SIGKILL), waitpid(child, nullptr, 0);
    CHECK_EQ(block.pages.blocks_made(), 0);
    CHECK(block.kib_of("AnonHugePages:") == 0 && block.kib_of("Rss:") == resident);
  }
}
