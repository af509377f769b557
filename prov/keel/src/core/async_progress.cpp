#include "core/async_progress.h"

#include <sched.h>

#include "base/fork.h"
#include "memory/cache.h"

namespace keel::core {
namespace {

// An application that polls shows a pulse within this time.
constexpr Nanos kGrace = 40 * kMicrosecond;
// More than one tick of the usual clocks.
constexpr Nanos kClearlyAway = 5 * kMillisecond;
// The reminder comes soon where the thread has been of use, and rarely where it has not.
constexpr Nanos kShortestReminder = 250 * kMicrosecond;
constexpr Nanos kLongestReminder = 16 * kMillisecond;
// The thread may share its core with the application, so it polls only through short gaps.
constexpr Nanos kSpinBeforeDoze = 15 * kMicrosecond;
// While it serves, every packet wakes it, which slows both the sender and the application.
constexpr Nanos kLinger = 3 * kMillisecond;
constexpr Nanos kStopPatience = kSecond;
// A fork waits for the end of a turn.
constexpr unsigned kPollsPerTurn = 32;

constexpr uint64_t kReminderTag = 0;
constexpr uint64_t kDrivenTag = 1;
// Each ward has its even number for its bells, and this bit added for all its descriptors.
constexpr uint64_t kEventBit = 1;

// The spin locks are not fair, and whoever else wants one is the application.
void give_way(const OptionalLock& lock, const std::atomic<bool>& stop) {
  for (Backoff backoff; lock.looks_wanted() && !stop;) backoff.pause();
}

}  // namespace

AsyncProgress::AsyncProgress(Resources& resources, bool is_automatic)
    : resources_(resources), reminder_(kShortestReminder) {
  events_.add_edge_triggered(reminder_.fd(), kReminderTag);
  if (is_automatic)
    events_.add(driven_.emplace(alarm_, true, Poller::automatic_progress).wait_fd(), kDrivenTag);
  const bool has_fence = LockBias::is_supported();
  thread_ = start_thread(is_automatic ? "keel-progress" : "keel-async", [this] { run(); });
  if (!has_fence) resources.bias.give_up();
  if (memory::Cache* cache = resources.cache()) cache->remind_with(&reminder_);
}

AsyncProgress::~AsyncProgress() {
  if (memory::Cache* cache = resources_.cache()) cache->remind_with(nullptr);
  is_stopping_ = true;
  reminder_.ring_now();
  thread_.join();
}

void AsyncProgress::stop() noexcept {
  if (is_stopping_.exchange(true)) return;
  reminder_.ring_now();
  const Nanos deadline = now() + kStopPatience;
  for (Backoff backoff; !has_stopped_ && now() < deadline;) backoff.pause();
}

// Neither holds both locks, since getting the worker's may need a turn of the thread.
void AsyncProgress::attach(Worker& worker) {
  if (driven_) return driven_->attach(worker);
  {
    const std::lock_guard guard(lock_);
    if (std::ranges::any_of(wards_, [&](const Ward& ward) { return &ward.worker == &worker; }))
      return;
    std::list<Ward> fresh{{worker, 2 * ++wards_made_}};
    events_.add_edge_triggered(worker.bell_fd(), fresh.front().number);
    wards_.splice(wards_.end(), fresh);
  }
  const std::lock_guard worker_guard(worker.lock);
  worker.protocols().nudges.reminder = &reminder_;
}

void AsyncProgress::detach(Worker& worker) noexcept {
  if (driven_) return driven_->detach(worker);
  {
    const std::lock_guard guard(lock_);
    wards_.remove_if([&](const Ward& ward) { return &ward.worker == &worker; });
    events_.remove(worker.bell_fd());
    events_.remove(worker.event_fd());
  }
  const std::lock_guard worker_guard(worker.lock);
  worker.protocols().nudges.reminder = nullptr;
}

void AsyncProgress::run() noexcept {
  // An application that asks for automatic progress expects its monitor and logger to be called.
  if (driven_ || become_background_thread()) {
    if (!driven_) ask_for_prompt_wakeups();
    if (!resources_.threaded) LockBias::prepare();
    for (std::optional<Nanos> due; !is_stopping_; due = take_turn()) {
      if (due != 0) events_.wait_precisely(due ? std::optional(*due - now()) : std::nullopt);
      give_way(lock_, is_stopping_);
    }
  }
  resources_.bias.restore();
  has_stopped_ = true;
}

// Returns when the next turn is due: 0 for at once, and nothing for when a descriptor says so.
std::optional<Nanos> AsyncProgress::take_turn() noexcept {
  if (is_stopping_) return 0;
  const ForkGuard no_fork;
  const std::lock_guard guard(lock_);
  const Nanos time = now();
  const bool was_reminded = read_events(time);
  if (was_reminded) {
    reminder_.clear();
    reminder_.delay = std::min(2 * reminder_.delay, kLongestReminder);
    if (memory::Cache* cache = resources_.cache()) cache->collect();
  }

  if (driven_) return drive_all();
  std::optional<Nanos> next;
  for (Ward& ward : wards_) {
    const bool is_due = ward.due ? time >= *ward.due : was_reminded;
    if (!ward.is_served && is_due) examine(ward, time);
    if (ward.is_served && (ward.has_event || is_due || was_reminded)) serve(ward);
    if (ward.due) next = std::min(next.value_or(*ward.due), *ward.due);
  }
  // The application comes first, and may be back at any moment while we sleep.
  if (next == 0 && resources_.bias.is_wanted()) next = now() + kGrace;
  if (next != 0) resources_.bias.restore();
  return next;
}

std::optional<Nanos> AsyncProgress::drive_all() noexcept {
  for (unsigned polls = 0; polls < kPollsPerTurn && !is_stopping_; ++polls) {
    if (!driven_->progress() && driven_->prepare_to_sleep()) return {};
    // This lets the application's threads take the workers' locks.
    sched_yield();
  }
  return 0;
}

// Returns whether the reminder was among them.
bool AsyncProgress::read_events(Nanos time) noexcept {
  bool was_reminded = false;
  epoll_event room[16];
  for (const epoll_event& event : events_.take(room)) {
    const uint64_t tag = event.data.u64;
    was_reminded = was_reminded || tag == kReminderTag;
    const auto ward = std::ranges::find(wards_, tag & ~kEventBit, &Ward::number);
    if (ward == wards_.end()) continue;
    if (ward->is_served) {
      ward->has_event = true;
    } else if ((tag & kEventBit) == 0) {
      ward->worker.note_bell();
      if (std::exchange(ward->was_rung, true) && ward->due) continue;
      ward->pulse = ward->worker.pulse();
      ward->grace = coarse_now() - ward->worker.last_polled() > kClearlyAway ? 0 : kGrace;
      ward->due = time + ward->grace;
    }
  }
  return was_reminded;
}

// Decides whether the application has left work that it is not attending to.
void AsyncProgress::examine(Ward& ward, Nanos time) noexcept {
  Worker& worker = ward.worker;
  ward.due.reset();
  const bool has_polled = std::exchange(ward.pulse, worker.pulse()) != ward.pulse;
  // A rank that is merely descheduled needs no thread.
  const bool awaits_turn =
      worker.is_crowded() && coarse_now() - worker.last_polled() < Crowding::kLongestTurn;
  if (!worker.needs_attention() || awaits_turn || (has_polled && !worker.has_unheard_bell())) {
    ward.was_rung = false;
    ward.grace = 0;
    if (worker.needs_attention()) reminder_.set();
  } else if (has_polled || worker.lock.looks_held()) {
    // It has yet to take the bell, is in a long copy, or makes calls that do not poll.
    ward.grace = std::clamp(2 * ward.grace, kGrace, kLongestReminder);
    ward.due = time + ward.grace;
  } else {
    ward.is_served = ward.has_event = true;
    ward.last_work.reset();
    ward.served_since = time;
  }
}

void AsyncProgress::serve(Ward& ward) noexcept {
  Worker& worker = ward.worker;
  if (is_stopping_ || worker.pulse() != ward.pulse || !resources_.bias.revoke(is_stopping_))
    return leave(ward);
  if (!worker.lock.is_borrowed()) give_way(worker.lock, is_stopping_);
  std::unique_lock guard(worker.lock);
  const bool stays = worker.pulse() == ward.pulse && serve_locked(ward);
  ward.pulse = worker.pulse();
  guard.unlock();
  if (!stays) leave(ward);
}

// Returns whether the worker needs more.
bool AsyncProgress::serve_locked(Ward& ward) noexcept {
  Worker& worker = ward.worker;
  ward.due = 0;
  const bool worked = worker.progress_in_background(std::exchange(ward.has_event, false));
  const Nanos time = now();
  if (worked) {
    if (!ward.last_work) worker.count_background_run();
    if (!ward.last_work && !ward.was_rung) reminder_.delay = kShortestReminder;
    ward.last_work = time;
    return true;
  }
  const Nanos idle_for = time - ward.last_work.value_or(ward.served_since);
  // A bell may have come ahead of what it is about.
  const bool lingers = (ward.last_work || ward.was_rung) && idle_for < kLinger;
  if (!lingers && !worker.has_errands()) return false;
  if (ward.last_work && idle_for < kSpinBeforeDoze) return true;

  try {
    if (!ward.is_dozing) events_.add_edge_triggered(worker.event_fd(), ward.number | kEventBit);
    ward.is_dozing = true;
  } catch (const std::exception&) {
    // Without wake-ups, we can still look now and then.
    ward.has_event = true;
    ward.due = time + kLinger;
    return true;
  }
  if (const std::optional<Nanos> longest = worker.prepare_to_doze()) {
    ward.due = time + (lingers ? std::min(*longest, kLinger - idle_for) : *longest);
  } else if (idle_for > kLinger) {
    // Something is there that cannot be taken yet, as in a shortage.
    ward.due = time + kLinger;
  }
  return true;
}

void AsyncProgress::leave(Ward& ward) noexcept {
  if (ward.is_dozing) events_.remove(ward.worker.event_fd());
  // The application may have come back only briefly, and not have seen what woke us.
  ward.was_rung = std::exchange(ward.has_event, false);
  if (ward.was_rung) ward.worker.note_bell();
  ward.is_served = ward.is_dozing = false;
  ward.pulse = ward.worker.pulse();
  ward.grace = ward.was_rung ? kGrace : 0;
  ward.due = ward.was_rung ? std::optional(now() + kGrace) : std::nullopt;
  if (ward.worker.needs_attention()) reminder_.set();
}

}  // namespace keel::core
