#include "base/threads.h"

#include <pthread.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <csignal>
#include <optional>
#include <system_error>

#include "base/clock.h"
#include "base/error.h"

namespace keel {
namespace {

// The kernel's sched_attr, which glibc declares only from version 2.41.
struct SchedulingAttributes {
  uint32_t size;
  uint32_t policy;
  uint64_t flags;
  int32_t nice;
  uint32_t priority;
  uint64_t runtime;
  uint64_t deadline;
  uint64_t period;
};
constexpr Nanos kShortestSlice = 100 * kMicrosecond;

// Not thread_local: in a library that is loaded late, reading one may allocate, and abort.
const std::optional<pthread_key_t>& background_key() {
  static const auto key = []() -> std::optional<pthread_key_t> {
    pthread_key_t made{};
    return pthread_key_create(&made, nullptr) == 0 ? std::optional(made) : std::nullopt;
  }();
  return key;
}

}  // namespace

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
  } catch (const std::bad_alloc&) {
    failure = ENOMEM;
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

bool become_background_thread() noexcept {
  // The first exception allocates thread-local storage, and aborts if there is no memory by then.
  [[maybe_unused]] const std::exception_ptr none = std::current_exception();
  return background_key() && pthread_setspecific(*background_key(), &background_key()) == 0;
}

bool is_background_thread() noexcept {
  return background_key() && pthread_getspecific(*background_key()) != nullptr;
}

// From Linux 6.12 a thread with a shorter time slice preempts at once. It gets no larger share of
// the core for that. Earlier kernels ignore the field.
void ask_for_prompt_wakeups() noexcept {
  prctl(PR_SET_TIMERSLACK, kMicrosecond);
  SchedulingAttributes attributes{};
  if (syscall(SYS_sched_getattr, 0, &attributes, sizeof attributes, 0) != 0 ||
      attributes.policy != SCHED_OTHER)
    return;
  attributes.runtime = kShortestSlice;
  syscall(SYS_sched_setattr, 0, &attributes, 0);
}

}  // namespace keel
