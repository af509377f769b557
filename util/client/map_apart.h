// Memory whose addresses stay free while it is unmapped, whatever other threads map meanwhile.
#pragma once

#include <sys/mman.h>

#include <atomic>
#include <cerrno>
#include <cstdint>

namespace keel::client {

// The kernel fills the highest gap first, so this maps far below the thread's own data.
inline void* map_apart(size_t size, int flags, int fd = -1) {
  constexpr uintptr_t kStep = 2 << 20;
  constexpr uintptr_t kDistance = uintptr_t{64} << 30;
  static std::atomic<uintptr_t> next{reinterpret_cast<uintptr_t>(&errno) / kStep * kStep -
                                     kDistance};
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  void* hint = reinterpret_cast<void*>(next -= (size / kStep + 1) * kStep);
  return mmap(hint, size, PROT_READ | PROT_WRITE, flags, fd, 0);
}

}  // namespace keel::client
