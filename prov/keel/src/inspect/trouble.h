// What is wrong with a peer, as far as its endpoint can tell.
#pragma once

#include <cstdint>

namespace keel::core {
struct PeerEntry;
}

namespace keel::inspect {

enum class Trouble : uint8_t {
  none,
  closed,
  failed,
  out_of_reach,
  // It gives us none; and it has none from us.
  no_credit,
  out_of_credit,
  not_reading,
  not_answering,
};

// `second` is as in proto::Rx::second_of.
Trouble trouble_of(core::PeerEntry& peer, uint32_t second);

}  // namespace keel::inspect
