#include "transport/shm/cma.h"

#include <sys/uio.h>

#include "base/clock.h"
#include "base/threads.h"

namespace keel::shm {
namespace {

// A guard's state is 0, or a ticket with at most one of these.
constexpr uint64_t kWriting = uint64_t{1} << 63;
constexpr uint64_t kRevoked = uint64_t{1} << 62;
constexpr uint64_t kWritten = uint64_t{1} << 61;
constexpr uint64_t kFailed = uint64_t{1} << 60;

// The kernel moves less than 2 GiB per call.
constexpr size_t kLargestRead = size_t{1} << 30;
// Short enough that a revoked writer leaves the kernel long before kRevokePatience.
constexpr size_t kLargestWrite = size_t{4} << 20;
constexpr Nanos kRevokePatience = kSecond;

static_assert(offsetof(WriteGuard, size) - offsetof(WriteGuard, address) ==
              offsetof(iovec, iov_len));

int outcome(ssize_t copied, size_t size) {
  if (copied < 0) return errno;
  return static_cast<size_t>(copied) == size ? 0 : EFAULT;
}

}  // namespace

void PeerMemory::examine(const ProcessFacts& self, const Hello& hello, pid_t pid) {
  pid_ = pid;
  token_ = hello.token;
  token_address_ = hello.token_address;
  facts_ = hello.facts;
  refusal_ = rule_out_single_copy(self, facts_, pid);
  if (!refusal_.empty()) return;
  const int failure = read_piece(nullptr, 0, 0);
  allowed_ = failure == 0;
  if (!allowed_) refusal_ = explain_refused_copy(facts_, failure);
}

int PeerMemory::read_piece(std::byte* to, uint64_t from, size_t size) const {
  // The token comes last: if it is still there, the peer had not closed while the data was read.
  uint64_t token = 0;
  const iovec local[] = {{to, size}, {&token, sizeof token}};
  const iovec remote[] = {{reinterpret_cast<void*>(from), size},
                          {reinterpret_cast<void*>(token_address_), sizeof token}};
  const int failure = outcome(process_vm_readv(pid_, local, 2, remote, 2, 0), size + sizeof token);
  return failure == 0 && token != token_ ? ESRCH : failure;
}

bool PeerMemory::succeeded(int failure) {
  // These two concern one buffer, such as device memory, or one moment.
  if (failure != 0 && failure != EFAULT && failure != ENOMEM) {
    allowed_ = false;
    refusal_ = "permission was lost: " + explain_refused_copy(facts_, failure);
  }
  return failure == 0;
}

bool PeerMemory::read(std::byte* to, uint64_t from, size_t size) {
  for (size_t done = 0; done < size; done += kLargestRead)
    if (!succeeded(read_piece(to + done, from + done, std::min(size - done, kLargestRead))))
      return false;
  return true;
}

// The kernel reads the target from the guard itself. We store it and then check the state; the
// owner changes the state and then empties the target. All four are sequentially consistent,
// so either we see the revocation or a call that has not begun yet writes nothing.
bool PeerMemory::write(WriteGuard& guard, uint64_t ticket, const std::byte* from, uint64_t to,
                       size_t size) {
  uint64_t expected = ticket;
  if (ticket == 0 || !guard.state.compare_exchange_strong(expected, ticket | kWriting))
    return false;
  bool written = true;
  for (size_t done = 0; written && done < size; done += kLargestWrite) {
    const iovec local{const_cast<std::byte*>(from + done), std::min(size - done, kLargestWrite)};
    guard.address.store(to + done);
    guard.size.store(local.iov_len);
    const auto* remote = reinterpret_cast<const iovec*>(&guard.address);
    written = guard.state.load() == (ticket | kWriting) && succeeded(read_piece(nullptr, 0, 0)) &&
              succeeded(outcome(process_vm_writev(pid_, &local, 1, remote, 1, 0), local.iov_len));
  }
  expected = ticket | kWriting;
  if (guard.state.compare_exchange_strong(expected, ticket | (written ? kWritten : kFailed)))
    return written;
  guard.state.store(0);
  return false;
}

uint64_t WriteGuards::open(RingSegment& segment) {
  for (size_t index = 0; index < kGuardCount; ++index) {
    // A revoked writer keeps its guard until it notices.
    if (taken_[index] || segment.guards[index].state.load() != 0) continue;
    taken_[index] = true;
    const uint64_t ticket = ++tickets_issued_ * kGuardCount + index;
    segment.guards[index].state.store(ticket);
    return ticket;
  }
  return 0;
}

bool WriteGuards::recall(RingSegment& segment, uint64_t ticket) {
  uint64_t expected = ticket;
  return guard_of(segment, ticket).state.compare_exchange_strong(expected, 0) || expected == 0;
}

bool WriteGuards::was_written(RingSegment& segment, uint64_t ticket) {
  return guard_of(segment, ticket).state.load() == (ticket | kWritten);
}

void WriteGuards::shut(RingSegment& segment, uint64_t ticket, bool peer_is_dead) {
  taken_[ticket % kGuardCount] = false;
  if (recall(segment, ticket)) return;
  WriteGuard& guard = guard_of(segment, ticket);
  uint64_t expected = ticket | kWriting;
  if (!guard.state.compare_exchange_strong(expected, ticket | kRevoked)) {
    guard.state.store(0);
    return;
  }
  guard.size.store(0);
  // A signal cannot stop a copy half way, so a writer that outlasts this has not begun.
  const Nanos deadline = now() + kRevokePatience;
  for (Backoff backoff; !peer_is_dead && guard.state.load() != 0 && now() < deadline;)
    backoff.pause();
}

}  // namespace keel::shm
