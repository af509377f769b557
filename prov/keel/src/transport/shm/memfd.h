// Shared memory without a name: it takes no room in /dev/shm and ends with its last user.
#pragma once

#include "base/handles.h"

namespace keel::shm {

UniqueFd create_memory(const char* label, size_t size);

// Throws unless the file has this size and cannot shrink, so touching it cannot raise SIGBUS.
Mapping map_peer_memory(int fd, size_t size);

}  // namespace keel::shm
