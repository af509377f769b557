// What one end of a link tells the other apart from packets: an empty send with immediate data.
#pragma once

#include <arpa/inet.h>

#include <cstdint>

namespace keel::verbs {

struct Notice {
  enum class Type : uint8_t {
    // It is sent as a solicited event, and has done its work by arriving.
    nudge = 1,
    // For RmaChannel. The first two name the sender's queue pair.
    open,
    opened,
    declined,
  };

  static Notice of(uint32_t immediate) {
    return {static_cast<Type>(ntohl(immediate) >> 24), ntohl(immediate) & 0xffffff};
  }
  uint32_t immediate() const { return htonl(static_cast<uint32_t>(type) << 24 | queue_pair); }

  Type type;
  // These numbers have 24 bits.
  uint32_t queue_pair = 0;
};

}  // namespace keel::verbs
