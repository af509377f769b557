#include "core/wait_meter.h"

namespace keel::core {
namespace {

constexpr Nanos kMeterRun = 10 * kSecond;
// If a poll has taken longer on average, the application has done something else in between.
constexpr Nanos kLongestIdlePoll = 20 * kMicrosecond;
// What the kernel charges a thread for losing its core and getting it back.
constexpr Nanos kSwitchCost = 40 * kMicrosecond;
// A timer wakes a sleeper well before this, so a thread that stays away longer was not asleep in
// keel.
constexpr Nanos kLongestSleep = 500 * kMillisecond;
constexpr Nanos kBlameInterval = 100 * kMicrosecond;
constexpr Nanos kThreadInterval = 50 * kMillisecond;

}  // namespace

void WaitMeter::start() noexcept {
  until_ = protocols_.clock.now() + kMeterRun;
  if (std::exchange(is_on_, true)) return;
  sampled_at_ = 0;
  last_poller_.reset();
}

// The time since the last sample was a wait if only idle polls have filled it.
void WaitMeter::sample(Polls polls) noexcept {
  const Nanos time = protocols_.clock.now();
  if (sampled_at_ == 0) {
    sampled_at_ = time;
    usage_ = Crowding::Usage::of_this_thread();
    short_gaps_ = 0;
  }
  const Nanos gap = time - std::exchange(sampled_at_, time);
  const Polls before = std::exchange(polls_, polls);
  const bool is_same_wait = polls.busy == before.busy && polls.idle > before.idle;
  const Nanos allowance = kLongestIdlePoll * (is_same_wait ? polls.idle - before.idle : 1);
  const bool is_short = gap <= allowance;
  short_gaps_ += is_short ? gap : 0;
  const bool has_only_polled = is_short || was_only_preempted(allowance);
  if (std::exchange(is_asleep_, false) ? gap < kLongestSleep : is_same_wait && has_only_polled) {
    waited_ += gap;
    unblamed_ += gap;
  } else {
    worked_ += gap;
  }
  if (unblamed_ >= kBlameInterval) blame_peer();
  sample_other_threads(time);
  if (time < until_) return;
  is_on_ = false;
  waited_for_.clear();
}

// In an oversubscribed job, most of a wait passes with another task on the core.
bool WaitMeter::was_only_preempted(Nanos allowance) noexcept {
  const Crowding::Usage before = std::exchange(usage_, Crowding::Usage::of_this_thread());
  const Nanos running = usage_.running - before.running - std::exchange(short_gaps_, 0);
  return pthread_equal(before.thread, usage_.thread) != 0 && usage_.sleeps == before.sleeps &&
         usage_.preemptions != before.preemptions && running <= allowance + kSwitchCost;
}

// Receives that are posted long ahead come first in their queue, so the newest receive is the
// likeliest to be awaited.
void WaitMeter::blame_peer() noexcept {
  const void* peer = nullptr;
  for (const bool is_tagged : {true, false})
    if (auto& posted = protocols_.rx.queues(is_tagged).posted.all(); !peer && !posted.empty())
      peer = posted.back().pattern.source;
  if (peer == nullptr) peer = protocols_.nudges.first_awaited();
  const Nanos span = std::exchange(unblamed_, 0);
  try {
    if (peer != nullptr) waited_for_[static_cast<const proto::Peer*>(peer)->address.id] += span;
  } catch (const std::bad_alloc&) {
    // It still counts as a wait.
  }
}

void WaitMeter::sample_other_threads(Nanos time) noexcept {
  if (time - threads_sampled_at_ < kThreadInterval) return;
  const Nanos elapsed = time - std::exchange(threads_sampled_at_, time);
  const Nanos own = read_clock(CLOCK_THREAD_CPUTIME_ID);
  const Nanos before = std::exchange(others_running_, read_clock(CLOCK_PROCESS_CPUTIME_ID) - own);
  if (const std::optional<pthread_t> last = std::exchange(last_poller_, pthread_self()))
    computed_beside_ +=
        pthread_equal(*last, pthread_self()) != 0 ? others_running_ - before : elapsed;
}

Nanos WaitMeter::waited() const noexcept {
  const Nanos gap = protocols_.clock.now() - sampled_at_;
  return waited_ + (is_asleep_ && gap < kLongestSleep ? gap : 0);
}

Nanos WaitMeter::waited_for(uint64_t peer) const noexcept {
  const auto found = waited_for_.find(peer);
  return found != waited_for_.end() ? found->second : 0;
}

}  // namespace keel::core
