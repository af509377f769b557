// Shared memory, for the peers on this node and for an endpoint's sends to itself.
#pragma once

#include "transport/transport.h"

namespace keel::shm {

std::unique_ptr<Driver> open_driver(const DriverContext& context);

}  // namespace keel::shm
