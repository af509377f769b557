// How much memory this process may pin.
#pragma once

#include <cstddef>

namespace keel::memory {

// RLIMIT_MEMLOCK, or SIZE_MAX where it is unlimited or does not bind this process.
size_t memlock_limit();
size_t physical_memory();

}  // namespace keel::memory
