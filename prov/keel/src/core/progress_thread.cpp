#include "core/progress_thread.h"

#include <sched.h>

namespace keel::core {

ProgressThread::ProgressThread() : thread_(start_thread("keel-progress", [this] { run(); })) {}

ProgressThread::~ProgressThread() {
  {
    const std::lock_guard guard(alarm_.lock);
    is_stopping_ = true;
    alarm_.ring();
  }
  thread_.join();
}

void ProgressThread::run() noexcept {
  while (!is_stopping_) {
    if (!workers_.progress()) {
      if (auto guard = workers_.prepare_to_sleep(); guard && !is_stopping_) {
        workers_.sleep(std::move(guard), -1);
        continue;
      }
    }
    // This lets the application's threads take the workers' locks.
    sched_yield();
  }
}

}  // namespace keel::core
