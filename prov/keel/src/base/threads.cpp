#include "base/threads.h"

#include <pthread.h>
#include <sched.h>

#include <csignal>
#include <system_error>

#include "base/clock.h"
#include "base/error.h"

namespace keel {

std::thread start_thread(const char* name, std::function<void()> body) {
  sigset_t all;
  sigset_t previous;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &previous);
  std::thread thread;
  int failure = 0;
  try {
    thread = std::thread(std::move(body));
  } catch (const std::system_error& error) {
    failure = error.code().value();
  }
  pthread_sigmask(SIG_SETMASK, &previous, nullptr);
  if (failure != 0) throw system_error("start a thread", failure);
  pthread_setname_np(thread.native_handle(), name);
  return thread;
}

void Backoff::pause() {
  ++rounds_;
  if (rounds_ <= 16) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  } else if (rounds_ <= 256) {
    sched_yield();
  } else {
    const timespec nap = to_timespec(20 * kMicrosecond);
    nanosleep(&nap, nullptr);
  }
}

void OptionalLock::wait() {
  Backoff backoff;
  do backoff.pause();
  while (held_.load(std::memory_order_relaxed) || held_.exchange(true, std::memory_order_acquire));
}

}  // namespace keel
