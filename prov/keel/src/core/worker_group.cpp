#include "core/worker_group.h"

#include "base/threads.h"
#include "memory/cache.h"

namespace keel::core {
namespace {

// After this long, the links that keep a region in use are cut.
constexpr Nanos kRevokePatience = 2 * kSecond;

}  // namespace

void WorkerGroup::add(Worker& worker) {
  workers_.reserve(workers_.size() + 1);
  subscribed_.reserve(subscribed_.size() + 1);
  try {
    for (WorkerSet* subscriber : subscribers_) subscriber->attach(worker);
  } catch (...) {
    withdraw(worker);
    throw;
  }
  workers_.push_back(&worker);
  subscribed_.push_back(&worker);
}

void WorkerGroup::withdraw(Worker& worker) noexcept {
  std::erase(subscribed_, &worker);
  for (WorkerSet* subscriber : subscribers_) subscriber->detach(worker);
}

void WorkerGroup::close(Worker& worker, const std::function<void()>& drive_elsewhere) noexcept {
  for (Backoff backoff;; backoff.pause()) {
    if (const std::lock_guard guard(worker.lock); worker.close_step()) break;
    drive_open_ones();
    drive_elsewhere();
  }
  const std::lock_guard guard(mutex_);
  std::erase(workers_, &worker);
  closed_stats_ += without_gauges(worker.stats());
}

// A worker that is locked is being driven already.
void WorkerGroup::drive_open_ones() noexcept {
  const std::lock_guard guard(mutex_);
  for (Worker* worker : workers_) {
    const std::unique_lock worker_guard(worker->lock, std::try_to_lock);
    if (worker_guard && worker->is_open()) worker->progress();
  }
}

void WorkerGroup::subscribe(WorkerSet& subscriber) {
  const LockBias::Visit visiting(resources_.bias);
  const std::lock_guard guard(mutex_);
  if (std::ranges::find(subscribers_, &subscriber) == subscribers_.end())
    subscribers_.push_back(&subscriber);
  for (Worker* worker : subscribed_) subscriber.attach(*worker);
}

// Detaches under the mutex, so that none of the subscriber's workers closes meanwhile.
void WorkerGroup::unsubscribe(WorkerSet& subscriber) noexcept {
  const LockBias::Visit visiting(resources_.bias);
  const std::lock_guard guard(mutex_);
  std::erase(subscribers_, &subscriber);
  subscriber.detach_all();
}

void WorkerGroup::revoke(const memory::Region& region) noexcept {
  const LockBias::Visit visiting(resources_.bias);
  const Nanos deadline = now() + kRevokePatience;
  for (Backoff backoff;; backoff.pause()) {
    const std::lock_guard guard(mutex_);
    bool is_clear = true;
    for (Worker* worker : workers_) {
      const std::lock_guard worker_guard(worker->lock);
      if (worker->revoke(region, now() > deadline)) continue;
      is_clear = false;
      if (worker->is_open()) worker->progress();
    }
    if (is_clear) return;
  }
}

void WorkerGroup::unpin(const memory::Region& region, memory::Unpin what) noexcept {
  const Nanos deadline = now() + kRevokePatience;
  const auto is_unpinned = [&](const auto& driver) { return driver->unpin(region, what); };
  for (Backoff backoff; !std::ranges::all_of(resources_.drivers, is_unpinned); backoff.pause()) {
    const LockBias::Visit visiting(resources_.bias);
    const std::lock_guard guard(mutex_);
    for (Worker* worker : workers_) {
      const std::lock_guard worker_guard(worker->lock);
      if (now() > deadline) worker->end_links_that_hold(region.desc);
      if (worker->is_open()) worker->progress();
    }
  }
}

Stats WorkerGroup::stats(bool may_lock) const {
  Stats sum = closed_stats_;
  sum.huge_pages += resources_.huge_pages.blocks_made();
  for (Worker* worker : workers_) {
    std::unique_lock guard(worker->lock, std::defer_lock);
    if (may_lock) guard.lock();
    sum += worker->stats();
  }
  for (const auto& driver : resources_.drivers) {
    if (memory::Cache* cache = driver->cache(); cache != nullptr && may_lock)
      sum += cache->counters();
    sum += driver->counters();
  }
  return sum;
}

}  // namespace keel::core
