// A process may end without closing its endpoints, and what it was told is sent must still arrive.
#pragma once

#include "core/worker.h"

namespace keel::core {

// The exit may come from a signal handler, in a thread that holds the lock. So the wait has a
// limit, and the returned guard may not own the lock. The limit is on tries, about a second's
// worth, so that time for which the process is stopped does not count.
template <class Lock>
std::unique_lock<Lock> lock_at_exit(Lock& lock) {
  constexpr unsigned kTries = 10000;
  std::unique_lock guard(lock, std::defer_lock);
  Backoff backoff;
  for (unsigned tries = 0; !guard.try_lock() && tries < kTries; ++tries) backoff.pause();
  if (!guard) log::warn("exiting while a call is under way; what it has yet to send is lost");
  return guard;
}

// The workers' locks must be switched on. Returns false if some worker had to be left out, because
// a thread is stuck inside it.
bool flush_at_exit(std::vector<Worker*> workers);

}  // namespace keel::core
