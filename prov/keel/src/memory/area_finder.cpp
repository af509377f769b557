#include "memory/area_finder.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cinttypes>
#include <cstdio>

namespace keel::memory {
namespace {

// Another thread may be changing the area.
constexpr int kAttempts = 3;

// No area can grow to fill the address space, so mremap does nothing. But it says EFAULT unless the
// range lies in one area. The system call is made directly, since MPIs hook the function.
//
// For hugetlb the kernel rounds the new length up, to 0, and would then unmap the range. It checks
// the unused new address first, so that must be misaligned.
bool is_in_one_area(uintptr_t start, size_t size) {
  constexpr uintptr_t kMisaligned = 1;
  return syscall(SYS_mremap, start, size, -page_size(), 0UL, kMisaligned) < 0 &&
         (errno == ENOMEM || errno == EAGAIN);
}

// The most bytes, in whole pages, for which `fits` holds.
size_t longest(auto fits) {
  size_t length = 0;
  size_t step = page_size();
  for (; fits(length + step); step *= 2) length += step;
  while ((step /= 2) >= page_size())
    if (fits(length + step)) length += step;
  return length;
}

Range area_around(uintptr_t page) {
  const size_t above = longest([&](size_t size) { return is_in_one_area(page, size); });
  if (above == 0) return {};
  const size_t below = longest(
      [&](size_t size) { return size <= page && is_in_one_area(page - size, size + above); });
  return {page - below, page + above};
}

bool is_whole_area(Range area) {
  return is_in_one_area(area.start, area.size()) &&
         !is_in_one_area(area.start, area.size() + page_size()) &&
         !is_in_one_area(area.start - page_size(), area.size() + page_size());
}

}  // namespace

AreaFinder::AreaFinder()
    : mapped_files_(open("/proc/self/map_files", O_PATH | O_DIRECTORY | O_CLOEXEC)),
      works_(passes_trial()) {}

bool AreaFinder::passes_trial() const {
  const size_t page = page_size();
  void* const data = mmap(nullptr, 6 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) return false;
  const uintptr_t start = Range::of(data, 0).start;
  const Range own{start + page, start + 4 * page};
  const Range shared{own.end, own.end + page};
  const bool passes = mprotect(own.pointer(), own.size(), PROT_READ) == 0 &&
                      mmap(shared.pointer(), page, PROT_READ,
                           MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != MAP_FAILED &&
                      anonymous_area_at(own.start + page) == own &&
                      !anonymous_area_at(shared.start);
  munmap(data, 6 * page);
  return passes;
}

// An area that has a file, as all shared ones do, is a link under its exact bounds. The name may
// outlast the file, so the link must be read.
std::optional<Range> AreaFinder::anonymous_area_at(uintptr_t address) const {
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    const Range area = area_around(address & ~(page_size() - 1));
    char name[40];
    std::snprintf(name, sizeof name, "%" PRIxPTR "-%" PRIxPTR, area.start, area.end);
    char letter = 0;
    if (area.empty() || readlinkat(mapped_files_.get(), name, &letter, 1) >= 0 || errno != ENOENT)
      break;
    if (is_whole_area(area)) return area;
  }
  return {};
}

}  // namespace keel::memory
