// The provider's entry points and its settings.
#pragma once

#include <rdma/fabric.h>

#include "base/settings.h"

namespace keel::ofi {

constexpr const char* kName = "keel";

// From the environment as it is now. Throws if a value is bad.
Settings current_settings();

int get_info(uint32_t version, const char* node, const char* service, uint64_t flags,
             const fi_info* hints, fi_info** info);

}  // namespace keel::ofi
