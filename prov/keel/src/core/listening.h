// Opens an endpoint's transports, at one port that they share.
#pragma once

#include "association/associations.h"

namespace keel::core {

// It completes `context.self`. If `service` is set, the endpoint also answers to that number, or
// to a free one for 0.
std::vector<association::TransportSlot> listen(std::span<const std::unique_ptr<Driver>> drivers,
                                               const TransportContext& context,
                                               std::optional<uint16_t> service);

}  // namespace keel::core
