// A process may end without closing its endpoints, and what it was told is sent must still arrive.
#pragma once

#include "core/worker.h"

namespace keel::core {

// The exit may come from a signal handler, in a thread that holds the lock. So it is not waited
// for without limit, and the result may not own it.
template <class Lock>
std::unique_lock<Lock> lock_at_exit(Lock& lock) {
  std::unique_lock guard(lock, std::defer_lock);
  const Nanos deadline = now() + kSecond;
  for (Backoff backoff; !guard.try_lock() && now() < deadline;) backoff.pause();
  if (!guard) log::warn("exiting while a call is under way; what it has yet to send is lost");
  return guard;
}

// Their locks must be switched on. Returns false if some worker had to be left out, because a
// thread is stuck inside it.
bool flush_at_exit(std::vector<Worker*> workers);

}  // namespace keel::core
