// The one back-off for attempts to reach a peer.
#pragma once

#include <algorithm>

#include "base/clock.h"
#include "base/hash.h"

namespace keel {

// The pause after `failures` earlier failures. Its limit doubles from 10 ms to 250 ms, so that a
// mended network is soon in use. The ranks of a job fail together, and must not all retry together,
// so `seed` picks a pause between half the limit and the limit.
inline Nanos retry_pause(unsigned failures, uint64_t seed) {
  const Nanos half = std::min(5 * kMillisecond << std::min(failures, 5U), 125 * kMillisecond);
  return half + static_cast<Nanos>(mix(seed + failures) % static_cast<uint64_t>(half));
}

}  // namespace keel
