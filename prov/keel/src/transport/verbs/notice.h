// What one end of a link tells the other apart from packets: an empty send with immediate data.
// A packet may carry a `credit` in the same way.
#pragma once

#include <arpa/inet.h>

#include <cstdint>

namespace keel::verbs {

struct Notice {
  enum class Type : uint8_t {
    // It is sent as a solicited event, and has done its work by arriving. A `credit` answers it.
    nudge = 1,
    // Grants `value` credits; see credits.h.
    credit,
    // Asks for all credit above kLeastWindow back.
    recall,
    // Answers `recall`: gives back `value` credits.
    surrender,
    // Asks for the peer's end of an RmaChannel. `value` is the number of the sender's queue pair.
    open,
    // Accepts an `open`. `value` is the number of the sender's queue pair.
    opened,
    // Refuses an `open`.
    declined,
  };

  static Notice of(uint32_t immediate) {
    return {static_cast<Type>(ntohl(immediate) >> 24), ntohl(immediate) & 0xffffff};
  }
  uint32_t immediate() const { return htonl(static_cast<uint32_t>(type) << 24 | value); }

  Type type;
  // A count or a queue pair's number, in 24 bits.
  uint32_t value = 0;
};

}  // namespace keel::verbs
