// Every access here is sequentially consistent; PeerMemory::write has the argument.
#include "transport/shm/write_guard.h"

namespace keel::shm {

uint64_t WriteGuards::open(RingSegment& segment) {
  for (size_t index = 0; index < kGuardCount; ++index) {
    // A revoked writer keeps its guard until it notices.
    if (keys_[index] != 0 || segment.guards[index].state.load() != 0) continue;
    was_revoked_[index] = false;
    keys_[index] = ++keys_issued_ * kGuardCount + index;
    segment.guards[index].state.store(keys_[index]);
    return keys_[index];
  }
  return 0;
}

bool WriteGuards::recall(RingSegment& segment, uint64_t key) {
  uint64_t seen = key;
  return guard_of(segment, key).state.compare_exchange_strong(seen, 0) || seen == 0 ||
         seen == (key | kFailed);
}

bool WriteGuards::was_written(RingSegment& segment, uint64_t key) {
  return guard_of(segment, key).state.load() == (key | kWritten);
}

void WriteGuards::revoke(RingSegment& segment, uint64_t key) {
  WriteGuard& guard = guard_of(segment, key);
  uint64_t expected = key | kWriting;
  if (recall(segment, key) || !guard.state.compare_exchange_strong(expected, key | kRevoked))
    return;
  guard.size.store(0);
  was_revoked_[key % kGuardCount] = true;
}

void WriteGuards::release(RingSegment& segment, uint64_t key) {
  revoke(segment, key);
  keys_[key % kGuardCount] = 0;
  if (!was_revoked_[key % kGuardCount]) guard_of(segment, key).state.store(0);
}

void WriteGuards::revoke_all(RingSegment& segment) {
  for (const uint64_t key : keys_)
    if (key != 0) revoke(segment, key);
}

bool WriteGuards::has_writer(const RingSegment& segment) const {
  for (size_t index = 0; index < kGuardCount; ++index)
    if (was_revoked_[index] && segment.guards[index].state.load() != 0) return true;
  return false;
}

}  // namespace keel::shm
