#include "core/exit.h"

namespace keel::core {

bool flush_at_exit(std::vector<Worker*> workers) {
  if (workers.empty()) return true;
  const bool has_all =
      std::erase_if(workers, [](Worker* each) { return !lock_at_exit(each->lock); }) == 0;

  const auto count = [&](bool (Worker::*step)()) {
    return static_cast<size_t>(std::ranges::count_if(workers, [&](Worker* worker) {
      const std::lock_guard guard(worker->lock);
      return (worker->*step)();
    }));
  };
  // Every worker is driven, since one may be the peer that another waits for.
  if (count(&Worker::has_unsent) != 0)
    for (Backoff backoff; count(&Worker::exit_step) != workers.size();) backoff.pause();
  return has_all;
}

}  // namespace keel::core
