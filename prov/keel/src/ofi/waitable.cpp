#include "ofi/waitable.h"

#include <cstdio>

namespace keel::ofi {
namespace {

// Falling asleep and being woken cost about this much, so a shorter wait is better spent polling.
constexpr Nanos kSpinBeforeSleep = 50 * kMicrosecond;

}  // namespace

bool wants_descriptor(int wait_object) {
  const bool descriptor = wait_object == FI_WAIT_UNSPEC || wait_object == FI_WAIT_FD;
  require(descriptor || wait_object == FI_WAIT_NONE || wait_object == FI_WAIT_YIELD, FI_ENOSYS,
          "wait_obj must be FI_WAIT_NONE, FI_WAIT_UNSPEC, FI_WAIT_FD or FI_WAIT_YIELD");
  return descriptor;
}

int describe_wait_object(int command, void* argument, int wait_object, int fd) {
  if (command != FI_GETWAIT && command != FI_GETWAITOBJ) return -FI_ENOSYS;
  require(argument != nullptr, FI_EINVAL, "fi_control: the argument is null");
  if (command == FI_GETWAIT && fd < 0) return -FI_ENODATA;
  *static_cast<int*>(argument) = command == FI_GETWAIT ? fd : fd < 0 ? wait_object : FI_WAIT_FD;
  return 0;
}

const char* give_text(const char* text, char* copy, size_t size) {
  if (copy == nullptr || size == 0) return text;
  std::snprintf(copy, size, "%s", text);
  return copy;
}

Waitable::Waitable(Domain& domain, int wait_object, proto::Wakeup& wakeup)
    : domain_(domain),
      wakeup_(wakeup),
      workers_(wakeup, wants_descriptor(wait_object)),
      membership_(domain.resources.bias, wakeup.lock),
      gate_membership_(domain.resources.bias, workers_.gate),
      wait_object_(wait_object) {}

// Only a counter that was bound to a region can close before the endpoints that it drives.
Waitable::~Waitable() { domain_->workers.unsubscribe(workers_); }

bool Waitable::may_sleep_unless(const std::function<bool()>& ready) {
  require(workers_.wait_fd() >= 0, FI_EINVAL, "fi_trywait: the object has no wait descriptor");
  std::unique_lock guard = workers_.prepare_to_sleep();
  const bool is_prepared = guard.owns_lock();
  if (!is_prepared) guard = std::unique_lock(wakeup_.lock);
  return !ready() && is_prepared;
}

bool Waitable::wait(int timeout_ms, OnSignal on_signal, const std::function<bool()>& ready) {
  const Deadline deadline(timeout_ms);
  const auto is_ready = [&] {
    const std::lock_guard guard(wakeup_.lock);
    return ready();
  };
  for (Nanos last_work = now(); !is_ready();) {
    const bool worked = workers_.progress();
    if (is_ready()) break;
    if (deadline.passed()) return false;
    if (worked) {
      last_work = now();
    } else if (workers_.wait_fd() >= 0 && now() - last_work > kSpinBeforeSleep) {
      if (std::unique_lock guard = workers_.prepare_to_sleep()) {
        if (ready()) break;
        if (!workers_.sleep(std::move(guard), deadline.milliseconds_left()) &&
            on_signal == OnSignal::end)
          return false;
      }
    }
    pace(worked);
  }
  return true;
}

}  // namespace keel::ofi
