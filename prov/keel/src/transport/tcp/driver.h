#pragma once

#include "transport/transport.h"

namespace keel::tcp {

// Throws if the settings name an interface that is not there. With `must_introduce`, the driver
// carries another transport's handshakes even if the settings exclude TCP.
std::unique_ptr<Driver> open_driver(const DriverContext& context, bool must_introduce);

}  // namespace keel::tcp
