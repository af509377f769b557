// What completion queues and counters share: they drive endpoints, and can be waited for.
#pragma once

#include <optional>

#include "base/pacer.h"
#include "ofi/domain.h"

namespace keel::ofi {

// Throws for a wait object that keel lacks.
bool wants_descriptor(int wait_object);
// Answers FI_GETWAIT and FI_GETWAITOBJ. A negative descriptor means that there is none.
int describe_wait_object(int command, void* argument, int wait_object, int fd);
// For the strerror calls: returns a copy of the text if the caller gave room, or else the text.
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
  core::WorkerSet& workers() { return workers_; }

 protected:
  Waitable(Domain& domain, int wait_object, proto::Wakeup& wakeup);
  ~Waitable();

  int describe_wait(int command, void* argument) const {
    return describe_wait_object(command, argument, wait_object_, workers_.wait_fd());
  }
  // The caller must hold no lock, since this may yield the core.
  void pace(bool worked) { worked ? pacer_.busy() : pacer_.idle(workers_.idle_cost()); }
  Pacer& pacer() { return pacer_; }
  // For fi_trywait. It runs `ready` under the wakeup's lock.
  bool may_sleep_unless(const std::function<bool()>& ready);
  enum class OnSignal { go_on, end };
  // Returns whether `ready`, which runs under the wakeup's lock, came true in time.
  bool wait(int timeout_ms, OnSignal on_signal, const std::function<bool()>& ready);

 private:
  Use<Domain> domain_;
  proto::Wakeup& wakeup_;
  core::WorkerSet workers_;
  // After `workers_`, whose gate begins switched on only if the wakeup's lock is. A Member may
  // switch that lock on.
  LockBias::Member membership_;
  LockBias::Member gate_membership_;
  const int wait_object_;
  Pacer pacer_;
};

}  // namespace keel::ofi
