// Every access here is sequentially consistent; PeerMemory::write has the argument.
#include "transport/shm/write_guard.h"

namespace keel::shm {

uint64_t WriteGuards::open(RingSegment& segment) {
  for (size_t index = 0; index < kGuardCount; ++index) {
    // A revoked writer keeps its guard until it notices.
    if (tickets_[index] != 0 || segment.guards[index].state.load() != 0) continue;
    was_revoked_[index] = false;
    tickets_[index] = ++tickets_issued_ * kGuardCount + index;
    segment.guards[index].state.store(tickets_[index]);
    return tickets_[index];
  }
  return 0;
}

bool WriteGuards::recall(RingSegment& segment, uint64_t ticket) {
  uint64_t seen = ticket;
  return guard_of(segment, ticket).state.compare_exchange_strong(seen, 0) || seen == 0 ||
         seen == (ticket | kFailed);
}

bool WriteGuards::was_written(RingSegment& segment, uint64_t ticket) {
  return guard_of(segment, ticket).state.load() == (ticket | kWritten);
}

void WriteGuards::revoke(RingSegment& segment, uint64_t ticket) {
  WriteGuard& guard = guard_of(segment, ticket);
  uint64_t expected = ticket | kWriting;
  if (recall(segment, ticket) || !guard.state.compare_exchange_strong(expected, ticket | kRevoked))
    return;
  guard.size.store(0);
  was_revoked_[ticket % kGuardCount] = true;
}

void WriteGuards::release(RingSegment& segment, uint64_t ticket) {
  revoke(segment, ticket);
  tickets_[ticket % kGuardCount] = 0;
  if (!was_revoked_[ticket % kGuardCount]) guard_of(segment, ticket).state.store(0);
}

void WriteGuards::revoke_all(RingSegment& segment) {
  for (const uint64_t ticket : tickets_)
    if (ticket != 0) revoke(segment, ticket);
}

bool WriteGuards::has_writer(const RingSegment& segment) const {
  for (size_t index = 0; index < kGuardCount; ++index)
    if (was_revoked_[index] && segment.guards[index].state.load() != 0) return true;
  return false;
}

}  // namespace keel::shm
