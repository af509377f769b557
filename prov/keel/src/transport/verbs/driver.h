// RDMA verbs, for peers on other nodes. Needs no verbs header, so that any build can list it.
#pragma once

#include "transport/transport.h"

namespace keel::verbs {

// Throws if the settings insist on a device and there is none.
// The second, if there is one, is for a spare port.
std::vector<std::unique_ptr<Driver>> open_drivers(const DriverContext& context);
std::optional<Nic> find_nic(const DriverContext& context);

}  // namespace keel::verbs
