// fi_cancel. FI_ECANCELED means that the operation has had no effect.
//
// A posted receive, and what has not been sent, just end. A peer that has no receive for a large
// message is asked to drop it. Anything else runs to its true end.
//
// Only a server cannot wait for that end. If its peer is silent, the operation is abandoned: it is
// reported with FI_ETIMEDOUT and gives up its buffer, while its request goes on for the peer's
// sake.
#pragma once

#include "proto/request.h"

namespace keel::proto {

class Protocols;

class Cancellations {
 public:
  explicit Cancellations(Protocols& protocols) : protocols_(protocols) {}

  // For a request that waits, and may yet end without effect.
  void track(Request& request) noexcept {
    if (!request.is_tracked()) unindexed_.push_back(request.begin_tracking());
  }
  // For a request that has begun, which only a server can abandon. Defined in fast_path.h.
  inline void track_begun(Request& request) noexcept;

  // Cancels one operation that has the context, if there is any. An FI_MULTI_RECV buffer shares
  // its context with the messages on their way into it. Throws std::bad_alloc.
  void cancel(void* context);
  void tick() noexcept;
  bool needs_ticks() const { return !all_.empty(); }
  // For an endpoint that closes.
  void forget_all() noexcept { all_.clear(); }

 private:
  void update_index() noexcept;
  void step(Cancellation& cancellation) noexcept;
  void abandon_if_overdue(Cancellation& cancellation) noexcept;
  static LetGo let_go(Request& request) noexcept;

  Protocols& protocols_;
  List<Cancellation> all_;
  // Only a cancellation fills the index, so a program that makes none does not pay for it.
  List<Tracking> unindexed_;
  Index<Tracking, &Tracking::in_index, KeyIn<Tracking, void*, &Tracking::context>> index_;
};

}  // namespace keel::proto
