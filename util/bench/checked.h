// Every kind of operation at one size, with each byte checked.
#pragma once

#include "client/endpoint.h"

namespace keel::bench {

// Both processes call it. Throws if a byte is wrong, or one beside a buffer has changed.
void check_operations(client::Endpoint& endpoint, fi_addr_t peer, size_t size);

}  // namespace keel::bench
