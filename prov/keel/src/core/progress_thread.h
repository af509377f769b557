// FI_PROGRESS_AUTO: a thread that drives a domain's workers and sleeps when they are idle.
#pragma once

#include <thread>

#include "core/worker_set.h"

namespace keel::core {

class ProgressThread {
 public:
  ProgressThread();
  ProgressThread(const ProgressThread&) = delete;
  ProgressThread& operator=(const ProgressThread&) = delete;
  ~ProgressThread();

  WorkerSet& workers() { return workers_; }

 private:
  void run() noexcept;

  proto::Alarm alarm_{true};
  WorkerSet workers_{alarm_, true, Poller::automatic_progress};
  // Set under the alarm's lock, so that the thread sees it or is woken.
  std::atomic<bool> is_stopping_{false};
  std::thread thread_;
};

}  // namespace keel::core
