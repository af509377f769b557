#include "stale/changes.h"

#include <alloca.h>
#include <fcntl.h>
#include <malloc.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <future>
#include <stdexcept>

#include "client/map_apart.h"

namespace keel::stale {
namespace {

constexpr int kPrivate = MAP_PRIVATE | MAP_ANONYMOUS;
constexpr size_t kHugePage = 2 << 20;
// MADV_PAGEOUT, MADV_DONTNEED_LOCKED and MREMAP_DONTUNMAP, which older headers lack.
constexpr int kPageout = 21;
constexpr int kDontneedLocked = 24;
constexpr int kDontUnmap = 4;

void must(bool succeeded) {
  if (!succeeded) throw std::runtime_error("a memory call failed, errno " + std::to_string(errno));
}

void* map(void* at, size_t size, int flags, int fd = -1) {
  return mmap(at, size, PROT_READ | PROT_WRITE, flags, fd, 0);
}

// `change` gets one mapping, and says whether this system could change it.
template <class Changer>
bool on_mapping(const Trial& trial, size_t size, int flags, int fd, Changer change) {
  void* memory = client::map_apart(size, flags, fd);
  if (memory == MAP_FAILED) return false;
  bool possible = true;
  for (size_t round = 0; possible && round < trial.rounds; ++round)
    if ((possible = change(static_cast<std::byte*>(memory))))
      trial.use(static_cast<std::byte*>(memory));
  munmap(memory, size);
  return possible;
}

template <class Changer>
bool on_private(const Trial& trial, Changer change) {
  return on_mapping(trial, trial.size, kPrivate, -1, change);
}

// Fails rather than overwrite a mapping that another thread has put at the address.
bool refill(void* at, size_t size) { return map(at, size, kPrivate | MAP_FIXED_NOREPLACE) == at; }

template <int Advice>
bool advised(const Trial& trial) {
  return on_private(trial, [&](std::byte* memory) {
    // Lazily freed pages go only under pressure.
    return madvise(memory, trial.size, Advice) == 0 &&
           (Advice != MADV_FREE || madvise(memory, trial.size, kPageout) == 0);
  });
}

template <int MmapThreshold>
bool freed(const Trial& trial) {
  mallopt(M_MMAP_THRESHOLD, MmapThreshold);
  for (size_t round = 0; round < trial.rounds; ++round) {
    void* block = std::malloc(trial.size + (1 << 20));
    must(block != nullptr);
    trial.use(static_cast<std::byte*>(block) + (1 << 20));
    std::free(block);
    malloc_trim(0);
  }
  return true;
}

bool reallocated(const Trial& trial) {
  mallopt(M_MMAP_THRESHOLD, 4096);
  void* block = nullptr;
  for (size_t round = 0; round < trial.rounds; ++round) {
    for (const size_t size : {size_t{8192}, 4 * trial.size})
      must((block = std::realloc(block, size)) != nullptr);
    trial.use(static_cast<std::byte*>(block) + trial.size);
  }
  std::free(block);
  return true;
}

bool break_moved(const Trial& trial) {
  const auto growth = static_cast<intptr_t>(trial.size);
  for (size_t round = 0; round < trial.rounds; ++round) {
    auto* memory = static_cast<std::byte*>(sbrk(growth));
    if (reinterpret_cast<intptr_t>(memory) == -1) return false;
    trial.use(memory);
    // Unless malloc has built on top of it.
    if (sbrk(0) == memory + growth) sbrk(-growth);
  }
  return true;
}

template <int Flags>
bool remapped(const Trial& trial) {
  return on_private(trial, [&](std::byte* memory) {
    void* other = map(nullptr, trial.size, kPrivate);
    const bool moves_away = Flags == kDontUnmap;
    const bool moved =
        mremap(moves_away ? memory : other, trial.size, trial.size,
               MREMAP_MAYMOVE | MREMAP_FIXED | Flags, moves_away ? other : memory) != MAP_FAILED;
    if (moves_away || !moved) munmap(other, trial.size);
    return moved;
  });
}

bool attach_segment(std::byte* at, size_t size) {
  const int segment = shmget(IPC_PRIVATE, size, 0600);
  const bool attached = segment >= 0 && shmat(segment, at, SHM_REMAP) == at;
  shmctl(segment, IPC_RMID, nullptr);
  return attached;
}

// Every other round, a segment takes the place of cached private memory. The kernel reports no
// unmap event for that.
bool segment_laid_over(const Trial& trial) {
  bool is_segment = true;
  return on_private(trial, [&](std::byte* memory) {
    is_segment = !is_segment;
    // keel remembers for a moment that the address could not be cached.
    if (!is_segment) usleep(300000);
    return is_segment ? attach_segment(memory, trial.size)
                      : map(memory, trial.size, kPrivate | MAP_FIXED) == memory;
  });
}

template <int Sharing, bool Punches>
bool file_emptied_by_another_process(const Trial& trial) {
  const int fd = memfd_create("keel-stale-check", MFD_CLOEXEC);
  const auto size = static_cast<off_t>(trial.size);
  must(ftruncate(fd, size) == 0);
  const bool possible = on_mapping(trial, trial.size, Sharing, fd, [&](std::byte*) {
    const pid_t child = fork();
    must(child >= 0);
    if (child == 0)
      _exit(Punches ? fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, size)
                    : ftruncate(fd, 0) | ftruncate(fd, size));
    int status = -1;
    return waitpid(child, &status, 0) == child && status == 0;
  });
  close(fd);
  return possible;
}

// The C library discards a finished thread's stack and gives it to the next thread.
bool stack_reused(const Trial& trial) {
  if (trial.size > (4 << 20)) return false;
  for (size_t round = 0; round < trial.rounds; ++round)
    std::async(std::launch::async, [&] {
      trial.use(static_cast<std::byte*>(alloca(trial.size + 65536)));
    }).get();
  return true;
}

template <bool Transparent>
bool huge_pages(const Trial& trial) {
  const size_t size = (trial.size / kHugePage + 2) * kHugePage;
  return on_mapping(trial, size, kPrivate | (Transparent ? 0 : MAP_HUGETLB), -1,
                    [&](std::byte* memory) {
                      return (!Transparent || madvise(memory, size, MADV_HUGEPAGE) == 0) &&
                             madvise(memory, size, MADV_DONTNEED) == 0;
                    });
}

constexpr Change kChanges[] = {
    {"free-and-malloc", true, freed<4096>},
    {"heap-trim", true, freed<32 << 20>},
    {"realloc", true, reallocated},
    {"brk", true, break_moved},
    {"munmap", true,
     [](const Trial& trial) {
       return on_private(trial, [&](std::byte* at) {
         return munmap(at, trial.size) == 0 && refill(at, trial.size);
       });
     }},
    {"munmap-part", true,
     [](const Trial& trial) {
       const auto page = static_cast<size_t>(getpagesize());
       return on_private(trial, [&](std::byte* at) {
         return munmap(at + page, page) == 0 && refill(at + page, page);
       });
     }},
    {"munmap-system-call", true,
     [](const Trial& trial) {
       return on_private(trial, [&](std::byte* at) {
         return syscall(SYS_munmap, at, trial.size) == 0 &&
                syscall(SYS_mmap, at, trial.size, PROT_READ | PROT_WRITE,
                        kPrivate | MAP_FIXED_NOREPLACE, -1, 0) != -1;
       });
     }},
    {"map-fixed", true,
     [](const Trial& trial) {
       return on_private(
           trial, [&](std::byte* at) { return map(at, trial.size, kPrivate | MAP_FIXED) == at; });
     }},
    {"mremap-onto", true, remapped<0>},
    {"mremap-dontunmap", true, remapped<kDontUnmap>},
    {"madvise-dontneed", true, advised<MADV_DONTNEED>},
    {"madvise-dontneed-locked", true, advised<kDontneedLocked>},
    {"madvise-free", true, advised<MADV_FREE>},
    {"madvise-remove", false,
     [](const Trial& trial) {
       return on_mapping(trial, trial.size, MAP_SHARED | MAP_ANONYMOUS, -1,
                         [&](std::byte* at) { return madvise(at, trial.size, MADV_REMOVE) == 0; });
     }},
    {"sysv-segment", false,
     [](const Trial& trial) {
       return on_private(trial, [&](std::byte* at) {
         shmdt(at);
         return attach_segment(at, trial.size);
       });
     }},
    {"sysv-over-private", true, segment_laid_over},
    {"file-truncated", false, file_emptied_by_another_process<MAP_SHARED, false>},
    {"file-punched", false, file_emptied_by_another_process<MAP_SHARED, true>},
    {"private-file-truncated", false, file_emptied_by_another_process<MAP_PRIVATE, false>},
    {"thread-stack", true, stack_reused},
    {"sent-before-written", true,
     [](const Trial& trial) {
       return on_private(trial, [&](std::byte* at) {
         if (map(at, trial.size, kPrivate | MAP_FIXED) != at) return false;
         trial.prime(at);
         return true;
       });
     }},
    {"transparent-huge-pages", true, huge_pages<true>},
    {"hugetlb", false, huge_pages<false>},
};

}  // namespace

std::span<const Change> changes() { return kChanges; }

}  // namespace keel::stale
