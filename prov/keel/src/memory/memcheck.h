// What Valgrind's memcheck cannot see for itself.
#pragma once

#include <valgrind/memcheck.h>

#include <cstddef>

namespace keel::memory {

// For bytes that a device or another process has written. It costs a few instructions.
inline void note_written([[maybe_unused]] const void* data, [[maybe_unused]] size_t size) {
  VALGRIND_MAKE_MEM_DEFINED_IF_ADDRESSABLE(data, size);
}

// For a system call that only asks about whole pages, which memcheck takes for a read of them.
inline auto unchecked(auto call) {
  VALGRIND_DISABLE_ERROR_REPORTING;
  const auto result = call();
  VALGRIND_ENABLE_ERROR_REPORTING;
  return result;
}

}  // namespace keel::memory
