// fi_cancel, for all but a posted receive.
//
// What has not begun just ends. Anything else may be in its peer's hands, so it is given time to
// end truly, and a peer that has no receive for a large message is asked to drop it. If the peer
// is silent, the operation is abandoned: reported as cancelled and parted from its buffer, while
// its request goes on for the peer's sake.
#pragma once

#include "proto/request.h"

namespace keel::proto {

class Protocols;

class Cancellations {
 public:
  explicit Cancellations(Protocols& protocols) : protocols_(protocols) {}

  // Cancels one operation that has the context, unless `has_found` is set, and then sets that.
  // Parts of an FI_MULTI_RECV buffer are all cancelled. Throws std::bad_alloc.
  void begin(Peer& peer, void* context, bool& has_found);
  void tick() noexcept;
  bool needs_ticks() const { return !all_.empty(); }
  // For an endpoint that closes.
  void forget_all() noexcept { all_.clear(); }

 private:
  Request* find(Peer& peer, void* context, bool only_parts) const;
  void step(Cancellation& cancellation) noexcept;
  static LetGo let_go(Request& request) noexcept;

  Protocols& protocols_;
  List<Cancellation> all_;
};

}  // namespace keel::proto
