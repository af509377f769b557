// RDMA verbs, for peers on other nodes. Needs no verbs header, so that any build can list it.
#pragma once

#include "transport/transport.h"

namespace keel::verbs {

// Throws if the settings insist on a device and there is none.
std::unique_ptr<Driver> open_driver(const DriverContext& context);
std::optional<Nic> find_nic(const DriverContext& context);

}  // namespace keel::verbs
