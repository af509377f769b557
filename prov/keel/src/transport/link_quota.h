// A transport's limit on what its links need, such as queue pairs, and its use of that resource.
// The transport keeps the counts, and its worker closes links when too little is left.
#pragma once

#include <algorithm>
#include <cstddef>

namespace keel {

struct LinkQuota {
  bool has_vacancy() const { return used < limit; }
  // Peers' requests come first, since each holds room at its initiator meanwhile. But not for ever:
  // when it is our turn, the transport lets its worker connect before it accepts.
  bool is_our_turn() const { return accepted_in_a_row >= kMostAcceptedInARow; }
  bool may_connect() const {
    return has_vacancy() && (waiting == 0 || is_our_turn()) && requests_left() != 0;
  }
  // How much must be freed to serve the peers that wait, `more_waiting` further peers, and
  // `requests` of our own.
  size_t shortfall(size_t requests = 0, size_t more_waiting = 0) const {
    const size_t needed = used + waiting + more_waiting + std::min(requests, requests_left());
    return needed - std::min(needed, limit);
  }

  size_t limit = 2;
  size_t used = 0;
  // The links that are not up yet.
  size_t connecting = 0;
  // The peers' requests that wait for room.
  size_t waiting = 0;
  size_t accepted_in_a_row = 0;

 private:
  static constexpr size_t kMostAcceptedInARow = 4;

  // If our requests could take all the room, a ring of endpoints would each wait for the next to
  // answer.
  size_t requests_left() const {
    const size_t most = std::max<size_t>(limit, 2) - 1;
    return most - std::min(most, connecting);
  }
};

}  // namespace keel
