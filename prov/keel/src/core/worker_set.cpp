#include "core/worker_set.h"

namespace keel::core {

WorkerSet::WorkerSet(proto::Wakeup& wakeup, bool can_sleep, Poller poller)
    : gate(wakeup.lock.enabled()), wakeup_(wakeup), poller_(poller) {
  if (can_sleep) events_.emplace().add(wakeup.enable());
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
  worker.wakeups.reserve(worker.wakeups.size() + 1);
  if (events_) events_->add(worker.wait_fd());
  worker.wakeups.push_back(&wakeup_);
  workers_.push_back(&worker);
  find_sole();
  // A thread that is already asleep has not prepared this worker, so wake it.
  const std::lock_guard wakeup_guard(wakeup_.lock);
  wakeup_.signal();
}

void WorkerSet::detach(Worker& worker) noexcept {
  const std::lock_guard guard(lock_);
  if (std::erase(workers_, &worker) == 0) return;
  find_sole();
  const std::lock_guard worker_guard(worker.lock);
  std::erase(worker.wakeups, &wakeup_);
  if (events_) events_->remove(worker.wait_fd());
}

// The wakeup is armed first. Another thread may undo a worker's preparation as soon as that
// worker's lock is free, and the signal that says so must not be lost.
std::unique_lock<OptionalLock> WorkerSet::prepare_to_sleep() noexcept {
  const std::lock_guard guard(lock_);
  std::unique_lock wakeup_guard(wakeup_.lock);
  if (!wakeup_.arm()) return {};
  const unsigned signals = wakeup_.signals();
  wakeup_guard.unlock();
  for (Worker* worker : workers_) {
    const std::lock_guard worker_guard(worker->lock);
    if (!as_poller(*worker, &Worker::prepare_to_sleep)) return {};
  }
  wakeup_guard.lock();
  if (wakeup_.signals() != signals) return {};
  return wakeup_guard;
}

bool WorkerSet::sleep(std::unique_lock<OptionalLock> wakeup_guard, int timeout_ms) noexcept {
  ++wakeup_.sleepers;
  wakeup_guard.unlock();
  const bool is_undisturbed = await_readable(events_->fd(), timeout_ms);
  wakeup_guard.lock();
  --wakeup_.sleepers;
  return is_undisturbed;
}

}  // namespace keel::core
