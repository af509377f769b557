#pragma once

#include "transport/transport.h"

namespace keel::tcp {

// Throws if the settings name an interface that is not there.
std::unique_ptr<Driver> open_driver(const DriverContext& context);

}  // namespace keel::tcp
