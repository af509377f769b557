// A domain's workers, and the steps that need all of them.
#pragma once

#include <mutex>

#include "core/worker_set.h"

namespace keel::core {

// Its calls take the domain's mutex themselves, unless they say otherwise.
class WorkerGroup {
 public:
  WorkerGroup(Resources& resources, std::mutex& mutex) : resources_(resources), mutex_(mutex) {}

  // `add` and `withdraw` need a LockBias::Visit and the mutex. After `withdraw`, the worker is only
  // to be closed.
  void add(Worker& worker);
  void withdraw(Worker& worker) noexcept;
  // This may take long. Meanwhile the other workers are driven, here and by `drive_elsewhere`,
  // since they may have to take what `worker` sends.
  void close(Worker& worker, const std::function<void()>& drive_elsewhere) noexcept;
  void drive_open_ones() noexcept;

  // A subscriber is attached to every worker, as a region's counter must be.
  void subscribe(WorkerSet& subscriber);
  void unsubscribe(WorkerSet& subscriber) noexcept;

  // Returns once no peer can reach a region that has left the table.
  void revoke(const memory::Region& region) noexcept;
  // Returns once no device serves the region.
  void unpin(const memory::Region& region, memory::Unpin what = memory::Unpin::all) noexcept;

  // Needs the mutex. Includes the workers that are closing.
  const std::vector<Worker*>& all() const { return workers_; }
  // Needs the mutex. Unless `may_lock`, the workers' counters may be slightly behind, and the
  // caches' are left out.
  Stats stats(bool may_lock) const;

 private:
  Resources& resources_;
  std::mutex& mutex_;
  std::vector<Worker*> workers_;
  // The workers that have not been withdrawn.
  std::vector<Worker*> subscribed_;
  std::vector<WorkerSet*> subscribers_;
  // The counters of the workers that have closed.
  Stats closed_stats_;
};

}  // namespace keel::core
