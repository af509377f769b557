// What Valgrind's memcheck cannot see for itself.
#pragma once

#include <valgrind/memcheck.h>

#include <cstddef>

namespace keel::memory {

// For bytes that a device or another process has written. It costs a few instructions.
inline void note_written([[maybe_unused]] const void* data, [[maybe_unused]] size_t size) {
  VALGRIND_MAKE_MEM_DEFINED_IF_ADDRESSABLE(data, size);
}

}  // namespace keel::memory
