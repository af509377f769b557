// The provider's entry points and its settings.
#pragma once

#include <rdma/fabric.h>

#include "base/settings.h"

namespace keel::ofi {

constexpr const char* kName = "keel";

// From the environment as it is now. Throws if a value is bad.
Settings current_settings();

// Prints to stderr, once per process and text. Only for a setting that the user got wrong:
// libfabric's log is off by default, and an MPI would quietly pick another transport.
void tell_user(const std::string& complaint);

int get_info(uint32_t version, const char* node, const char* service, uint64_t flags,
             const fi_info* hints, fi_info** info);

}  // namespace keel::ofi
