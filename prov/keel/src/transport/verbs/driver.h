// RDMA verbs, for peers on other nodes. Needs no verbs header, so that any build can list it.
#pragma once

#include "transport/transport.h"

namespace keel::verbs {

// The first driver is for the rank's own port. Any others are for a spare port and for rails.
// Throws if the settings insist on a device and there is none.
std::vector<std::unique_ptr<Driver>> open_drivers(const DriverContext& context);
std::optional<Nic> find_nic(const DriverContext& context);

}  // namespace keel::verbs
