// Copying straight between two address spaces (CMA, cross-memory attach).
#pragma once

#include <sys/types.h>

#include <string>

#include "transport/shm/handshake.h"
#include "transport/shm/write_guard.h"

namespace keel::shm {

// Our access to one peer's memory. A PID can be reused or mean another process in our
// namespace, so every copy also reads the peer's token, which the peer erases when it closes.
class PeerMemory {
 public:
  // Rules single copy out by the facts, or in by a trial.
  void examine(const ProcessFacts& self, const Hello& hello, pid_t pid) noexcept;
  // The peer's PID in our namespace, or 0 if it has none there.
  pid_t pid() const { return pid_; }
  bool allowed() const { return allowed_; }
  const std::string& refusal() const { return refusal_; }

  // A failure that will last also ends `allowed`.
  bool read(std::byte* to, uint64_t from, size_t size);
  bool write(WriteGuard& guard, uint64_t key, const std::byte* from, uint64_t to, size_t size);

 private:
  // Returns 0 or an errno value.
  int read_piece(std::byte* to, uint64_t from, size_t size) const;
  bool succeeded(int failure);
  void refuse(const char* prefix, int failure) noexcept;

  bool allowed_ = false;
  pid_t pid_ = 0;
  uint64_t token_ = 0;
  uint64_t token_address_ = 0;
  ProcessFacts facts_;
  std::string refusal_;
};

}  // namespace keel::shm
