#include "memory/mappings.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cinttypes>
#include <cstdio>
#include <string>

#include "base/error.h"
#include "memory/memcheck.h"

namespace keel::memory {
namespace {

// PROCMAP_QUERY, from Linux 6.11. The kernel accepts this prefix of its structure.
struct AreaQuery {
  uint64_t size;
  uint64_t query_flags;
  uint64_t query_address;
  uint64_t start;
  uint64_t end;
  uint64_t flags;
  uint64_t page_size;
  uint64_t offset;
  uint64_t inode;
  uint32_t device_major;
  uint32_t device_minor;
};
constexpr unsigned kFullQuerySize = 104;
constexpr unsigned long kQueryRequest = _IOC(_IOC_READ | _IOC_WRITE, 'f', 17, kFullQuerySize);
constexpr uint64_t kAreaReadable = 0x01;
constexpr uint64_t kAreaWritable = 0x02;
constexpr uint64_t kAreaShared = 0x08;
constexpr uint64_t kCoveringOrNext = 0x10;

// MADV_POPULATE_READ and MADV_POPULATE_WRITE, from Linux 5.14.
constexpr int kPopulateRead = 22;
constexpr int kPopulateWrite = 23;

bool parse_line(const char* line, Area& area) {
  char rights[5] = {};
  unsigned major = 0;
  unsigned minor = 0;
  uint64_t inode = 0;
  if (std::sscanf(line, "%" SCNxPTR "-%" SCNxPTR " %4s %*x %x:%x %" SCNu64, &area.range.start,
                  &area.range.end, rights, &major, &minor, &inode) != 6)
    return false;
  area.anonymous = rights[3] == 'p' && (inode | major | minor) == 0;
  area.readable = rights[0] == 'r';
  area.writable = rights[1] == 'w';
  return true;
}

// The kernel touches a word of each page for us. It reads one to compare it, and writes one by
// adding 0 atomically, so that no other thread's store is lost.
bool touch_each_page(Range pages, bool writes) {
  // A word that holds this gets a spurious wake-up, which any user of futexes must bear.
  constexpr int kRareValue = 0x801;
  const size_t step = page_size();
  uint32_t unused = 0;
  for (uintptr_t page = pages.start; page != pages.end; page += step) {
    const long result =
        writes ? syscall(SYS_futex, &unused, FUTEX_WAKE_OP_PRIVATE, 0, 0L, page,
                         FUTEX_OP(FUTEX_OP_ADD, 0, FUTEX_OP_CMP_EQ, kRareValue))
               : syscall(SYS_futex, page, FUTEX_CMP_REQUEUE_PRIVATE, 0, 0L, &unused, 0);
    if (result < 0 && errno == EFAULT) return false;
  }
  return true;
}

}  // namespace

MemoryMap::MemoryMap(std::pmr::memory_resource* heap)
    : heap_(heap),
      file_(checked(open("/proc/self/maps", O_RDONLY | O_CLOEXEC), "open /proc/self/maps")) {
  Areas first(heap_);
  can_query_ = query({}, first);
}

Areas MemoryMap::areas_from(Range range) {
  Areas areas(heap_);
  can_query_ = can_query_ && query(range, areas);
  if (!can_query_) {
    areas.clear();
    parse(range, areas);
  }
  return areas;
}

bool MemoryMap::allows(Range range, bool writes) {
  for (const Area& area : areas_from(range)) {
    if (range.empty() || area.range.start > range.start ||
        !(writes ? area.writable : area.readable))
      break;
    range.start = area.range.end;
  }
  return range.empty();
}

bool MemoryMap::query(Range range, Areas& areas) const {
  for (uintptr_t address = range.start;;) {
    AreaQuery query{};
    query.size = sizeof query;
    query.query_flags = kCoveringOrNext;
    query.query_address = address;
    if (ioctl(file_.get(), kQueryRequest, &query) != 0) return errno == ENOENT;
    const bool has_file = (query.inode | query.device_major | query.device_minor) != 0;
    areas.push_back({{query.start, query.end},
                     (query.flags & kAreaShared) == 0 && !has_file,
                     (query.flags & kAreaReadable) != 0,
                     (query.flags & kAreaWritable) != 0});
    if (query.start >= range.end) return true;
    address = query.end;
  }
}

void MemoryMap::parse(Range range, Areas& areas) const {
  std::pmr::string pending(heap_);
  char block[4096];
  lseek(file_.get(), 0, SEEK_SET);
  for (ssize_t size; (size = read(file_.get(), block, sizeof block)) > 0;) {
    pending.append(block, static_cast<size_t>(size));
    size_t start = 0;
    for (size_t end; (end = pending.find('\n', start)) != std::string::npos; start = end + 1) {
      pending[end] = '\0';
      Area area;
      if (!parse_line(&pending[start], area) || area.range.end <= range.start) continue;
      // The map can change between two reads, which then repeat an area that has grown.
      while (!areas.empty() && areas.back().range.end > area.range.start) areas.pop_back();
      areas.push_back(area);
      if (area.range.start >= range.end) return;
    }
    pending.erase(0, start);
  }
}

bool is_mapped(Range range) noexcept {
  const Range pages = range.whole_pages();
  return pages.contains(range) &&
         (unchecked([&] { return msync(pages.pointer(), pages.size(), MS_ASYNC); }) == 0 ||
          errno != ENOMEM);
}

bool is_accessible(Range range, bool writes) noexcept {
  // With a length of 0 the kernel checks only that it knows the advice.
  static const bool can_populate = madvise(nullptr, 0, kPopulateRead) == 0;
  const Range pages = range.whole_pages();
  if (!pages.contains(range)) return false;
  if (!can_populate) return touch_each_page(pages, writes);
  if (madvise(pages.pointer(), pages.size(), writes ? kPopulateWrite : kPopulateRead) == 0)
    return true;
  if (errno == EFAULT || errno == EHWPOISON) return false;
  if (errno != EINVAL) return is_mapped(range);
  // The access is not allowed, or the pages are a device's, which cannot be faulted in this way.
  try {
    return MemoryMap().allows(pages, writes);
  } catch (const std::exception&) {
    return false;
  }
}

}  // namespace keel::memory
