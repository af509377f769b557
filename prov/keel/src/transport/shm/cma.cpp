#include "transport/shm/cma.h"

#include <sys/uio.h>

#include <algorithm>

namespace keel::shm {
namespace {

// The kernel moves less than 2 GiB per call.
constexpr size_t kLargestRead = size_t{1} << 30;
// A writer looks at its guard between calls, so this bounds the wait of an owner that revokes it.
constexpr size_t kLargestWrite = size_t{4} << 20;

static_assert(offsetof(WriteGuard, size) - offsetof(WriteGuard, address) ==
              offsetof(iovec, iov_len));

int outcome(ssize_t copied, size_t size) {
  if (copied < 0) return errno;
  return static_cast<size_t>(copied) == size ? 0 : EFAULT;
}

}  // namespace

void PeerMemory::examine(const ProcessFacts& self, const Hello& hello, pid_t pid) noexcept {
  pid_ = pid;
  token_ = hello.token;
  token_address_ = hello.token_address;
  facts_ = hello.facts;
  try {
    refusal_ = rule_out_single_copy(self, facts_, pid);
    if (!refusal_.empty()) return;
  } catch (const std::bad_alloc&) {
    // Single copy has been ruled out, and only the text of the reason is missing.
    return;
  }
  const int failure = read_piece(nullptr, 0, 0);
  allowed_ = failure == 0;
  if (!allowed_) refuse("", failure);
}

void PeerMemory::refuse(const char* prefix, int failure) noexcept {
  allowed_ = false;
  try {
    refusal_ = prefix + explain_refused_copy(facts_, failure);
  } catch (const std::bad_alloc&) {
    refusal_.clear();
  }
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
  // EFAULT concerns one buffer, such as device memory, and ENOMEM one moment.
  if (failure != 0 && failure != EFAULT && failure != ENOMEM)
    refuse("permission was lost: ", failure);
  return failure == 0;
}

bool PeerMemory::read(std::byte* to, uint64_t from, size_t size) {
  for (size_t done = 0; done < size; done += kLargestRead)
    if (!succeeded(read_piece(to + done, from + done, std::min(size - done, kLargestRead))))
      return false;
  return true;
}

// The kernel reads the target from the guard itself. We store the target and then check the state;
// the owner changes the state and then empties the target. All four accesses are sequentially
// consistent, so either we see the revocation or a call that has not begun yet writes nothing.
bool PeerMemory::write(WriteGuard& guard, uint64_t key, const std::byte* from, uint64_t to,
                       size_t size) {
  uint64_t expected = key;
  if (key == 0 || !guard.state.compare_exchange_strong(expected, key | kWriting)) return false;
  bool written = true;
  for (size_t done = 0; written && done < size; done += kLargestWrite) {
    const iovec local{const_cast<std::byte*>(from + done), std::min(size - done, kLargestWrite)};
    guard.address.store(to + done);
    guard.size.store(local.iov_len);
    const auto* remote = reinterpret_cast<const iovec*>(&guard.address);
    written = guard.state.load() == (key | kWriting) && succeeded(read_piece(nullptr, 0, 0)) &&
              succeeded(outcome(process_vm_writev(pid_, &local, 1, remote, 1, 0), local.iov_len));
  }
  expected = key | kWriting;
  if (guard.state.compare_exchange_strong(expected, key | (written ? kWritten : kFailed)))
    return written;
  guard.state.store(0);
  return false;
}

}  // namespace keel::shm
