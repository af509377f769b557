// Tells the user of a peer that is lost. An MPI often shows no more than an error code.
#pragma once

#include <string>

#include "base/error.h"

namespace keel::core {

// A process prints only its first few reports. `lost` says what was lost with the peer, and may be
// empty. Throws std::bad_alloc.
void report_loss(const std::string& name, const Error& cause, const std::string& lost);

}  // namespace keel::core
