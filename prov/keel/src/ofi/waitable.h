// What completion queues and counters share: they drive endpoints, and can be waited for.
#pragma once

#include <optional>

#include "ofi/domain.h"

namespace keel::ofi {

// Throws for a wait object that keel lacks.
bool wants_descriptor(int wait_object);
// Answers FI_GETWAIT and FI_GETWAITOBJ. A negative descriptor means that there is none.
int describe_wait_object(int command, void* argument, int fd);
// Ends the strerror calls: copies the text if the caller gave room for it.
const char* give_text(const char* text, char* copy, size_t size);

class Deadline {
 public:
  // A negative timeout never passes.
  explicit Deadline(int timeout_ms)
      : end_(timeout_ms < 0 ? INT64_MAX : now() + timeout_ms * kMillisecond) {}

  bool passed() const { return now() >= end_; }
  int milliseconds_left() const {
    if (end_ == INT64_MAX) return -1;
    return static_cast<int>((std::max<Nanos>(end_ - now(), 0) + kMillisecond - 1) / kMillisecond);
  }

 private:
  Nanos end_;
};

class Waitable {
 public:
  Domain& domain() const { return *domain_; }
  // These two need the lock.
  void attach(proto::Engine& engine);
  void detach(proto::Engine& engine);

 protected:
  Waitable(Domain& domain, int wait_object, proto::Alarm& alarm);
  ~Waitable();

  // Needs the lock. Returns whether anything happened.
  bool progress() {
    bool worked = false;
    for (proto::Engine* engine : engines_) worked |= engine->progress();
    return worked;
  }
  // Must not have the lock, since it may yield.
  void pace(bool worked) { worked ? domain_->pacer.busy() : domain_->pacer.idle(); }

  // Needs the lock. Afterwards the caller must check once more that it has nothing to return.
  bool prepare_to_sleep();
  // Returns whether `ready`, which runs under the lock, came true in time.
  bool wait(int timeout_ms, const std::function<bool()>& ready);
  void also_wake_for(int fd) { events_->add(fd); }
  int wait_fd() const { return events_ ? events_->fd() : -1; }

 private:
  void sleep(std::unique_lock<OptionalLock>& lock, const Deadline& deadline);

  Use<Domain> domain_;
  proto::Alarm& alarm_;
  std::vector<proto::Engine*> engines_;
  std::optional<EventSet> events_;
};

}  // namespace keel::ofi
