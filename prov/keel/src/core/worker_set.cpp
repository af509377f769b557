#include "core/worker_set.h"

namespace keel::core {

WorkerSet::WorkerSet(proto::Alarm& alarm, bool can_sleep, Poller poller)
    : gate(alarm.lock.enabled()), alarm_(alarm), poller_(poller) {
  if (can_sleep) events_.emplace().add(alarm.enable());
}

WorkerSet::~WorkerSet() { detach_all(); }

void WorkerSet::detach_all() noexcept {
  while (!workers_.empty()) detach(*workers_.back());
}

void WorkerSet::attach(Worker& worker) {
  const std::lock_guard guard(lock_);
  if (std::ranges::find(workers_, &worker) != workers_.end()) return;
  const std::lock_guard worker_guard(worker.lock);
  workers_.reserve(workers_.size() + 1);
  worker.alarms.reserve(worker.alarms.size() + 1);
  if (events_) events_->add(worker.wait_fd());
  worker.alarms.push_back(&alarm_);
  workers_.push_back(&worker);
  find_sole();
  // A sleeper has not prepared this worker.
  const std::lock_guard alarm_guard(alarm_.lock);
  alarm_.ring();
}

void WorkerSet::detach(Worker& worker) noexcept {
  const std::lock_guard guard(lock_);
  if (std::erase(workers_, &worker) == 0) return;
  find_sole();
  const std::lock_guard worker_guard(worker.lock);
  std::erase(worker.alarms, &alarm_);
  if (events_) events_->remove(worker.wait_fd());
}

// The alarm is armed first. Another thread may undo a worker's preparation as soon as that
// worker's lock is free, and the ring that says so must not be lost.
std::unique_lock<OptionalLock> WorkerSet::prepare_to_sleep() noexcept {
  const std::lock_guard guard(lock_);
  std::unique_lock alarm_guard(alarm_.lock);
  if (!alarm_.arm()) return {};
  const unsigned rings = alarm_.rings();
  alarm_guard.unlock();
  for (Worker* worker : workers_) {
    const std::lock_guard worker_guard(worker->lock);
    if (!as_poller(*worker, &Worker::prepare_to_sleep)) return {};
  }
  alarm_guard.lock();
  if (alarm_.rings() != rings) return {};
  return alarm_guard;
}

bool WorkerSet::sleep(std::unique_lock<OptionalLock> alarm_guard, int timeout_ms) noexcept {
  ++alarm_.sleepers;
  alarm_guard.unlock();
  const bool is_undisturbed = await_readable(events_->fd(), timeout_ms);
  alarm_guard.lock();
  --alarm_.sleepers;
  return is_undisturbed;
}

}  // namespace keel::core
