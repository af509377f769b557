// A worker's progress in the background, while its application is away.
#include "core/worker.h"

namespace keel::core {

bool Worker::progress_in_background(bool has_event) noexcept {
  protocols_.poller = Poller::async_progress;
  for (Transport* transport : others_) transport->hurry();
  // The peer is waiting for the answer, and the event can be taken afterwards.
  bool worked = progress();
  if (has_event) handle_events();
  if (has_event && !worked) worked = progress();
  if (!worked && protocols_.nudges.awaits_any()) protocols_.nudges.look(has_event);
  if (needs_checks() && protocols_.clock.coarse_now() != last_polled()) housekeep();
  protocols_.poller = Poller::application;
  return worked;
}

// Unlike `prepare_to_sleep`, this ignores flow control's need for ticks, since only the
// application's polls grant an overdraft.
std::optional<Nanos> Worker::prepare_background_sleep() noexcept {
  protocols_.poller = Poller::async_progress;
  handle_events();
  const bool is_idle = arm_wakeups();
  protocols_.poller = Poller::application;
  return is_idle ? std::optional(longest_sleep(has_timed_work())) : std::nullopt;
}

bool Worker::has_packets() const noexcept {
  return std::ranges::any_of(transports_, [](const TransportSlot& slot) {
    return slot.transport && slot.transport->has_packets();
  });
}

bool Worker::has_local_work() const noexcept {
  return protocols_.nudges.awaits_any() || has_packets() ||
         (needs_checks() && associations_.has_overdue_checks());
}

}  // namespace keel::core
