#pragma once

#include "transport/transport.h"

namespace keel::tcp {

// Throws if the settings name an interface that is not there. With `must_introduce`, it carries
// another transport's handshakes even if the settings exclude it.
std::unique_ptr<Driver> open_driver(const DriverContext& context, bool must_introduce);

}  // namespace keel::tcp
