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

int describe_wait_object(int command, void* argument, int fd) {
  if (command != FI_GETWAIT && command != FI_GETWAITOBJ) return -FI_ENOSYS;
  require(argument != nullptr, FI_EINVAL, "fi_control: the argument is null");
  if (fd < 0) return -FI_ENODATA;
  *static_cast<int*>(argument) = command == FI_GETWAIT ? fd : FI_WAIT_FD;
  return 0;
}

const char* give_text(const char* text, char* copy, size_t size) {
  if (copy == nullptr || size == 0) return text;
  std::snprintf(copy, size, "%s", text);
  return copy;
}

Waitable::Waitable(Domain& domain, int wait_object, proto::Alarm& alarm)
    : domain_(domain), alarm_(alarm) {
  if (wants_descriptor(wait_object)) events_.emplace().add(alarm.enable());
}

// Only a region's counter can close before the endpoints that it drives.
Waitable::~Waitable() {
  const std::lock_guard lock(domain_->lock);
  domain_->stop_following(*this);
  for (proto::Engine* engine : engines_) std::erase(engine->alarms, &alarm_);
}

void Waitable::attach(proto::Engine& engine) {
  if (std::find(engines_.begin(), engines_.end(), &engine) != engines_.end()) return;
  if (events_) events_->add(engine.wait_fd());
  engine.alarms.push_back(&alarm_);
  engines_.push_back(&engine);
  alarm_.ring();
}

void Waitable::detach(proto::Engine& engine) {
  if (std::erase(engines_, &engine) != 0 && events_) events_->remove(engine.wait_fd());
}

bool Waitable::prepare_to_sleep() {
  require(events_.has_value(), FI_EINVAL, "fi_trywait: the object has no wait descriptor");
  for (proto::Engine* engine : engines_)
    if (!engine->prepare_to_sleep()) return false;
  return alarm_.arm();
}

bool Waitable::wait(int timeout_ms, const std::function<bool()>& ready) {
  const Deadline deadline(timeout_ms);
  for (Nanos last_work = now();;) {
    std::unique_lock lock(domain_->lock);
    if (ready()) return true;
    const bool worked = progress();
    if (ready()) return true;
    if (deadline.passed()) return false;
    if (worked) {
      last_work = now();
    } else if (events_ && now() - last_work > kSpinBeforeSleep && prepare_to_sleep()) {
      if (ready()) return true;
      sleep(lock, deadline);
    }
    lock.unlock();
    pace(worked);
  }
}

void Waitable::sleep(std::unique_lock<OptionalLock>& lock, const Deadline& deadline) {
  ++alarm_.sleepers;
  lock.unlock();
  events_->wait(deadline.milliseconds_left());
  lock.lock();
  --alarm_.sleepers;
}

}  // namespace keel::ofi
