// FI_PROGRESS_AUTO: a thread that drives a domain's endpoints and sleeps when they are idle.
#pragma once

#include <thread>
#include <vector>

#include "base/threads.h"
#include "proto/engine.h"

namespace keel::ofi {

class ProgressThread {
 public:
  ProgressThread(OptionalLock& lock, const std::vector<proto::Engine*>& engines);
  ProgressThread(const ProgressThread&) = delete;
  ProgressThread& operator=(const ProgressThread&) = delete;
  ~ProgressThread();

  // Both need the lock.
  void add(proto::Engine& engine);
  void remove(proto::Engine& engine);

 private:
  void run();
  bool may_sleep();

  OptionalLock& lock_;
  const std::vector<proto::Engine*>& engines_;
  EventSet events_;
  proto::Alarm alarm_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace keel::ofi
