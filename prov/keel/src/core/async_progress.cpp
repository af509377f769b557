#include "core/async_progress.h"

#include <sched.h>

#include "base/fork.h"
#include "memory/cache.h"

namespace keel::core {
namespace {

// An application that polls changes its poll count within this time.
constexpr Nanos kGrace = 40 * kMicrosecond;
// More than one tick of the usual clocks.
constexpr Nanos kClearlyAway = 5 * kMillisecond;
// The wakeup timer's delay is short after the thread has found work, and doubles each time it
// fires.
constexpr Nanos kShortestWakeupDelay = 250 * kMicrosecond;
constexpr Nanos kLongestWakeupDelay = 16 * kMillisecond;
// The thread may share its core with the application, so it polls only through short gaps.
constexpr Nanos kSpinBeforeSleep = 15 * kMicrosecond;
// The thread stops serving an idle worker after this long, because meanwhile every packet wakes it,
// which slows both the sender and the application.
constexpr Nanos kIdleTimeout = 3 * kMillisecond;
constexpr Nanos kStopPatience = kSecond;
constexpr Nanos kCheckInterval = association::Associations::kCheckInterval;
// A fork waits for the end of a turn.
constexpr unsigned kPollsPerTurn = 32;

constexpr uint64_t kTimerTag = 0;
constexpr uint64_t kDrivenTag = 1;
// An entry's even `number` tags its worker's urgent events. With this bit added, it tags the set of
// all the worker's descriptors.
constexpr uint64_t kEventBit = 1;

// The spin locks are not fair, and whoever else wants one is the application.
void give_way(const OptionalLock& lock, const std::atomic<bool>& stop) {
  for (Backoff backoff; lock.looks_wanted() && !stop;) backoff.pause();
}

}  // namespace

AsyncProgress::AsyncProgress(Resources& resources, bool is_automatic)
    : resources_(resources), wakeup_timer_(kShortestWakeupDelay) {
  events_.add_edge_triggered(wakeup_timer_.fd(), kTimerTag);
  if (is_automatic)
    events_.add(driven_.emplace(wakeup_, true, Poller::automatic_progress).wait_fd(), kDrivenTag);
  const bool has_fence = LockBias::is_supported();
  thread_ = start_thread(is_automatic ? "keel-progress" : "keel-async", [this] { run(); });
  if (!has_fence) resources.bias.give_up();
  if (memory::Cache* cache = resources.cache()) cache->wake_by(&wakeup_timer_);
  if (resources.settings.huge_pages) resources.huge_pages.wake_by(&wakeup_timer_);
}

AsyncProgress::~AsyncProgress() {
  if (memory::Cache* cache = resources_.cache()) cache->wake_by(nullptr);
  resources_.huge_pages.wake_by(nullptr);
  is_stopping_ = true;
  wakeup_timer_.fire_now();
  thread_.join();
}

void AsyncProgress::stop() noexcept {
  if (is_stopping_.exchange(true)) return;
  wakeup_timer_.fire_now();
  const Nanos deadline = now() + kStopPatience;
  for (Backoff backoff; !has_stopped_ && now() < deadline;) backoff.pause();
}

// `attach` and `detach` never hold `lock_` and the worker's lock together: getting the worker's may
// have to wait for a turn of the thread, which takes `lock_`.
void AsyncProgress::attach(Worker& worker) {
  if (driven_) return driven_->attach(worker);
  {
    const std::lock_guard guard(lock_);
    if (std::ranges::any_of(entries_, [&](const Entry& entry) { return &entry.worker == &worker; }))
      return;
    std::list<Entry> fresh{{worker, 2 * ++entries_made_}};
    events_.add_edge_triggered(worker.urgent_fd(), fresh.front().number);
    entries_.splice(entries_.end(), fresh);
  }
  const std::lock_guard worker_guard(worker.lock);
  worker.protocols().nudges.wakeup_timer = &wakeup_timer_;
}

void AsyncProgress::detach(Worker& worker) noexcept {
  if (driven_) return driven_->detach(worker);
  {
    const std::lock_guard guard(lock_);
    entries_.remove_if([&](const Entry& entry) { return &entry.worker == &worker; });
    events_.remove(worker.urgent_fd());
    events_.remove(worker.event_fd());
  }
  const std::lock_guard worker_guard(worker.lock);
  worker.protocols().nudges.wakeup_timer = nullptr;
}

void AsyncProgress::run() noexcept {
  // An application that asks for automatic progress expects its monitor and logger to be called.
  if (driven_ || become_background_thread()) {
    if (!driven_) ask_for_prompt_wakeups();
    if (!resources_.threaded) LockBias::prepare();
    // The first turn is due at once, because only a turn arms `wakeup_`. `is_stopping_` is read
    // between a turn and a sleep, because the turn may have taken the stop's wake-up.
    for (std::optional<Nanos> due = 0; !is_stopping_; due = take_turn()) {
      // Between two turns the thread holds no lock.
      if (due != 0) resources_.huge_pages.collapse_next();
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
  const bool has_timer_fired = read_events(time);
  if (has_timer_fired) {
    wakeup_timer_.clear();
    wakeup_timer_.delay = std::min(2 * wakeup_timer_.delay, kLongestWakeupDelay);
    if (memory::Cache* cache = resources_.cache()) cache->collect();
  }

  if (driven_) return drive_all();
  std::optional<Nanos> next;
  const bool are_checks_due = checks_due_ && time >= *checks_due_;
  if (are_checks_due) checks_due_.reset();
  for (Entry& entry : entries_) {
    const bool is_due = entry.due ? time >= *entry.due : has_timer_fired || are_checks_due;
    if (!entry.is_served && is_due) examine(entry, time);
    if (entry.is_served && (entry.has_event || is_due || has_timer_fired)) serve(entry);
    if (entry.due) next = std::min(next.value_or(*entry.due), *entry.due);
    if (!checks_due_ && entry.worker.needs_checks()) checks_due_ = time + kCheckInterval;
  }
  if (checks_due_) next = std::min(next.value_or(*checks_due_), *checks_due_);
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

// Returns whether the wakeup timer has fired.
bool AsyncProgress::read_events(Nanos time) noexcept {
  bool has_timer_fired = false;
  epoll_event room[16];
  for (const epoll_event& event : events_.take(room)) {
    const uint64_t tag = event.data.u64;
    has_timer_fired = has_timer_fired || tag == kTimerTag;
    const auto entry = std::ranges::find(entries_, tag & ~kEventBit, &Entry::number);
    if (entry == entries_.end()) continue;
    if (entry->is_served) {
      entry->has_event = true;
    } else if ((tag & kEventBit) == 0) {
      entry->worker.note_urgent_event();
      if (std::exchange(entry->had_urgent_event, true) && entry->due) continue;
      entry->poll_count = entry->worker.poll_count();
      entry->grace = coarse_now() - entry->worker.last_polled() > kClearlyAway ? 0 : kGrace;
      entry->due = time + entry->grace;
    }
  }
  return has_timer_fired;
}

// Decides whether the application has left work that it is not attending to.
void AsyncProgress::examine(Entry& entry, Nanos time) noexcept {
  Worker& worker = entry.worker;
  entry.due.reset();
  const bool has_polled = std::exchange(entry.poll_count, worker.poll_count()) != entry.poll_count;
  // A rank that is merely descheduled needs no thread.
  const bool awaits_turn =
      worker.is_crowded() && coarse_now() - worker.last_polled() < Crowding::kLongestTurn;
  const bool misses_checks =
      worker.needs_checks() && coarse_now() - worker.last_polled() > kCheckInterval / 2;
  if (!(worker.needs_attention() || misses_checks) || awaits_turn ||
      (has_polled && !worker.has_urgent_event())) {
    entry.had_urgent_event = false;
    entry.grace = 0;
    if (worker.needs_attention()) wakeup_timer_.set();
  } else if (has_polled || worker.lock.looks_held()) {
    // The application has yet to take the event, is in a long copy, or makes calls that do not
    // poll.
    entry.grace = std::clamp(2 * entry.grace, kGrace, kLongestWakeupDelay);
    entry.due = time + entry.grace;
  } else {
    entry.is_served = entry.has_event = true;
    entry.last_work.reset();
    entry.served_since = time;
  }
}

void AsyncProgress::serve(Entry& entry) noexcept {
  Worker& worker = entry.worker;
  if (is_stopping_ || worker.poll_count() != entry.poll_count ||
      !resources_.bias.revoke(is_stopping_))
    return leave(entry);
  if (!worker.lock.is_borrowed()) give_way(worker.lock, is_stopping_);
  std::unique_lock guard(worker.lock);
  const bool stays = worker.poll_count() == entry.poll_count && serve_locked(entry);
  entry.poll_count = worker.poll_count();
  guard.unlock();
  if (!stays) leave(entry);
}

// Returns whether the thread should go on serving the worker.
bool AsyncProgress::serve_locked(Entry& entry) noexcept {
  Worker& worker = entry.worker;
  entry.due = 0;
  const bool worked = worker.progress_in_background(std::exchange(entry.has_event, false));
  const Nanos time = now();
  if (worked) {
    if (!entry.last_work) worker.count_background_run();
    if (!entry.last_work && !entry.had_urgent_event) wakeup_timer_.delay = kShortestWakeupDelay;
    entry.last_work = time;
    return true;
  }
  const Nanos idle_for = time - entry.last_work.value_or(entry.served_since);
  // An urgent event, such as a nudge, may arrive before the packets that it announces.
  const bool expects_more = (entry.last_work || entry.had_urgent_event) && idle_for < kIdleTimeout;
  if (!expects_more && !worker.has_local_work()) return false;
  if (entry.last_work && idle_for < kSpinBeforeSleep) return true;

  try {
    if (!entry.hears_all_events)
      events_.add_edge_triggered(worker.event_fd(), entry.number | kEventBit);
    entry.hears_all_events = true;
  } catch (const std::exception&) {
    // Without wake-ups, we can still look now and then.
    entry.has_event = true;
    entry.due = time + kIdleTimeout;
    return true;
  }
  if (const std::optional<Nanos> longest = worker.prepare_background_sleep()) {
    entry.due = time + (expects_more ? std::min(*longest, kIdleTimeout - idle_for) : *longest);
  } else if (idle_for > kIdleTimeout) {
    // Something is there that cannot be taken yet, as in a shortage.
    entry.due = time + kIdleTimeout;
  }
  return true;
}

void AsyncProgress::leave(Entry& entry) noexcept {
  if (entry.hears_all_events) events_.remove(entry.worker.event_fd());
  // The application may have come back only briefly, and not have seen what woke us.
  entry.had_urgent_event = std::exchange(entry.has_event, false);
  if (entry.had_urgent_event) entry.worker.note_urgent_event();
  entry.is_served = entry.hears_all_events = false;
  entry.poll_count = entry.worker.poll_count();
  entry.grace = entry.had_urgent_event ? kGrace : 0;
  entry.due = entry.had_urgent_event ? std::optional(now() + kGrace) : std::nullopt;
  if (entry.worker.needs_attention()) wakeup_timer_.set();
}

}  // namespace keel::core
