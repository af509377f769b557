// How much a transport has of what its links need, such as queue pairs. The transport keeps the
// counts, and its worker closes links when they fall short.
#pragma once

#include <algorithm>
#include <cstddef>

namespace keel {

struct LinkQuota {
  bool has_vacancy() const { return used < limit; }
  // Peers' calls come first, since each holds room at its caller meanwhile. But not for ever: when
  // it is our turn, the transport lets its worker call before it answers.
  bool is_our_turn() const { return answered_in_a_row >= kMostAnsweredInARow; }
  bool may_connect() const {
    return has_vacancy() && (callers == 0 || is_our_turn()) && calls_left() != 0;
  }
  // How much must be freed for the callers, for so many more, and for so many calls of ours.
  size_t shortfall(size_t calls = 0, size_t more_callers = 0) const {
    const size_t needed = used + callers + more_callers + std::min(calls, calls_left());
    return needed - std::min(needed, limit);
  }

  size_t limit = 2;
  size_t used = 0;
  // The links that are not up yet, and the peers' calls that wait for room.
  size_t connecting = 0;
  size_t callers = 0;
  size_t answered_in_a_row = 0;

 private:
  static constexpr size_t kMostAnsweredInARow = 4;

  // If calls could take all the room, a ring of endpoints would each wait for the next to answer.
  size_t calls_left() const {
    const size_t most = std::max<size_t>(limit, 2) - 1;
    return most - std::min(most, connecting);
  }
};

}  // namespace keel
