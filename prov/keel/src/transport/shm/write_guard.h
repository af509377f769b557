// The owner's side of the write guards, through which a peer writes to our memory by CMA.
//
// The kernel reads the target of a write from the guard itself. So once a guard is revoked, a
// writer that has not yet entered the kernel writes nothing. A writer that has entered it cannot be
// stopped, and the owner must wait for it.
#pragma once

#include "transport/shm/ring.h"

namespace keel::shm {

// A guard's state is 0, or a key with at most one of these.
constexpr uint64_t kWriting = uint64_t{1} << 63;
constexpr uint64_t kRevoked = uint64_t{1} << 62;
constexpr uint64_t kWritten = uint64_t{1} << 61;
constexpr uint64_t kFailed = uint64_t{1} << 60;

class WriteGuards {
 public:
  static WriteGuard& guard_of(RingSegment& segment, uint64_t key) {
    return segment.guards[key % kGuardCount];
  }

  // A key for the peer, or 0 if every guard is taken.
  uint64_t open(RingSegment& segment);
  bool has_free() const { return std::ranges::find(keys_, 0) != std::end(keys_); }
  // Shuts the guard, unless the peer is writing through it or has done so.
  static bool recall(RingSegment& segment, uint64_t key);
  // Whether the peer has written all that it was asked to.
  static bool was_written(RingSegment& segment, uint64_t key);
  void release(RingSegment& segment, uint64_t key);

  // After `revoke` or `revoke_all`, no further write can begin. A write that is under way may go on
  // while `has_writer` is true.
  void revoke(RingSegment& segment, uint64_t key);
  void revoke_all(RingSegment& segment);
  bool has_writer(const RingSegment& segment) const;

 private:
  uint64_t keys_issued_ = 0;
  uint64_t keys_[kGuardCount] = {};
  // Kept here, so that a peer cannot make us wait by changing a guard that was never opened.
  bool was_revoked_[kGuardCount] = {};
};

}  // namespace keel::shm
