// How long the application waits in its polls, and for whom. It reads the precise clock, so it runs
// only while keel-info is looking.
#pragma once

#include <map>

#include "base/crowding.h"
#include "proto/protocols.h"

namespace keel::core {

class WaitMeter {
 public:
  // The worker's counts of polls.
  struct Polls {
    // Polls since the last one that found work.
    unsigned idle;
    // All polls that have found work.
    unsigned busy;
  };

  explicit WaitMeter(proto::Protocols& protocols) : protocols_(protocols) {}

  // Runs the meter for kMeterRun from now.
  void start() noexcept;
  bool is_on() const { return is_on_; }

  // For the application's polls alone: some of the idle ones, and the first after a sleep.
  void sample(Polls polls) noexcept;
  void note_sleep() noexcept { is_asleep_ = is_on_; }
  bool is_asleep() const { return is_asleep_; }

  // These are running totals, so only the difference between two readings means anything. `peer` is
  // an endpoint's id.
  Nanos waited() const noexcept;
  Nanos waited_for(uint64_t peer) const noexcept;
  // The time between two polls that was no wait.
  Nanos worked() const { return worked_; }
  // The processor time of the process's threads other than the one that polls. While several poll,
  // that cannot be told, and all the time counts.
  Nanos computed_beside() const { return computed_beside_; }

 private:
  bool was_only_preempted(Nanos allowance) noexcept;
  void blame_peer() noexcept;
  void sample_other_threads(Nanos time) noexcept;

  proto::Protocols& protocols_;
  bool is_on_ = false;
  bool is_asleep_ = false;
  Nanos until_ = 0;
  // 0 before the first sample of a run.
  Nanos sampled_at_ = 0;
  Polls polls_{};

  // The thread's usage after the last long gap between samples.
  Crowding::Usage usage_;
  // The sum of the short gaps since `usage_` was read.
  Nanos short_gaps_ = 0;

  Nanos waited_ = 0;
  Nanos worked_ = 0;
  Nanos unblamed_ = 0;
  std::map<uint64_t, Nanos> waited_for_;

  // The thread that took the sample at `threads_sampled_at_`.
  std::optional<pthread_t> last_poller_;
  Nanos threads_sampled_at_ = 0;
  Nanos others_running_ = 0;
  Nanos computed_beside_ = 0;
};

}  // namespace keel::core
