// A process may end without closing its endpoints, and what it was told is sent must still arrive.
#pragma once

#include "core/worker.h"

namespace keel::core {

// Returns false if some worker had to be left out, because a thread is stuck inside it. That may
// be this thread, if it exits from a signal handler.
bool flush_at_exit(std::vector<Worker*> workers);

}  // namespace keel::core
