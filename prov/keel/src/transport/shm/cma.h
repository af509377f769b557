// Copying straight between two address spaces (cross-memory attach).
#pragma once

#include <sys/types.h>

#include <algorithm>
#include <string>

#include "transport/shm/handshake.h"
#include "transport/shm/ring.h"

namespace keel::shm {

// Our access to one peer's memory. A PID can be reused or mean another process in our
// namespace, so every copy also reads the peer's token, which the peer erases when it closes.
class PeerMemory {
 public:
  // Rules single copy out by the facts, or in by a trial.
  void examine(const ProcessFacts& self, const Hello& hello, pid_t pid);
  bool allowed() const { return allowed_; }
  const std::string& refusal() const { return refusal_; }

  // A failure that will last also ends `allowed`.
  bool read(std::byte* to, uint64_t from, size_t size);
  bool write(WriteGuard& guard, uint64_t ticket, const std::byte* from, uint64_t to, size_t size);

 private:
  // Returns 0 or an errno value.
  int read_piece(std::byte* to, uint64_t from, size_t size) const;
  bool succeeded(int failure);

  bool allowed_ = false;
  pid_t pid_ = 0;
  uint64_t token_ = 0;
  uint64_t token_address_ = 0;
  ProcessFacts facts_;
  std::string refusal_;
};

// The owner's side of the guards, through which a peer writes to our memory. A guard can always
// be shut, even on a writer that is stopped, so the buffer is ours again afterwards.
class WriteGuards {
 public:
  // A ticket for the peer, or 0 if every guard is taken.
  uint64_t open(RingSegment& segment);
  bool has_free() const {
    return std::find(std::begin(taken_), std::end(taken_), false) != std::end(taken_);
  }
  static WriteGuard& guard_of(RingSegment& segment, uint64_t ticket) {
    return segment.guards[ticket % kGuardCount];
  }
  // Shuts the guard only if the peer has not used it.
  static bool recall(RingSegment& segment, uint64_t ticket);
  // Whether the peer has written all that it was asked to.
  static bool was_written(RingSegment& segment, uint64_t ticket);
  void shut(RingSegment& segment, uint64_t ticket, bool peer_is_dead);

 private:
  uint64_t tickets_issued_ = 0;
  bool taken_[kGuardCount] = {};
};

}  // namespace keel::shm
