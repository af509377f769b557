#include "ofi/progress_thread.h"

#include <sched.h>

#include <mutex>

#include "ofi/object.h"

namespace keel::ofi {

ProgressThread::ProgressThread(OptionalLock& lock, const std::vector<proto::Engine*>& engines)
    : lock_(lock), engines_(engines) {
  events_.add(alarm_.enable());
  thread_ = start_thread("keel-progress", [this] { run(); });
}

ProgressThread::~ProgressThread() {
  {
    const std::lock_guard guard(lock_);
    stopping_ = true;
    alarm_.ring();
  }
  thread_.join();
}

void ProgressThread::add(proto::Engine& engine) {
  events_.add(engine.wait_fd());
  engine.alarms.push_back(&alarm_);
  alarm_.ring();
}

void ProgressThread::remove(proto::Engine& engine) { events_.remove(engine.wait_fd()); }

bool ProgressThread::may_sleep() {
  bool idle = true;
  for (proto::Engine* engine : engines_) idle = !engine->progress() && idle;
  for (proto::Engine* engine : engines_) idle = idle && engine->prepare_to_sleep();
  return idle && alarm_.arm();
}

void ProgressThread::run() {
  for (;;) {
    std::unique_lock guard(lock_);
    if (stopping_) return;
    const bool sleeps = guarded([&] { return may_sleep() ? 1 : 0; }) == 1;
    guard.unlock();
    // The yield lets the application's threads take the lock.
    sleeps ? void(events_.wait(-1)) : void(sched_yield());
  }
}

}  // namespace keel::ofi
