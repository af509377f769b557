#include "base/lock.h"

#include <linux/membarrier.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <thread>
#include <utility>

#include "base/clock.h"

namespace keel {
namespace {

// Far longer than a store takes to become visible to another core.
constexpr std::chrono::milliseconds kStoreLatency{10};

constexpr Nanos kWaiterPatience = 100 * kMillisecond;

long membarrier(int command) { return syscall(SYS_membarrier, command, 0, 0); }

}  // namespace

void OptionalLock::lock_slowly() noexcept {
  leave_alone();
  if (is_borrowed() && !is_background_thread()) {
    waiters_.fetch_add(1, std::memory_order_relaxed);
    for (Backoff backoff; is_borrowed();) backoff.pause();
    waiters_.fetch_sub(1, std::memory_order_relaxed);
  }
  // Acquire, to see what the background thread did before it returned the lock.
  if (Mode seen = Mode::returned;
      mode_.load(std::memory_order_relaxed) == seen &&
      mode_.compare_exchange_strong(seen, Mode::off, std::memory_order_acquire) &&
      try_enter_alone())
    return;
  if (take()) return;
  waiters_.fetch_add(1, std::memory_order_relaxed);
  Backoff backoff;
  do backoff.pause();
  while (is_held_.load(std::memory_order_relaxed) || !take());
  waiters_.fetch_sub(1, std::memory_order_relaxed);
}

LockBias::Member::Member(LockBias& bias, OptionalLock& lock, bool is_outermost)
    : bias_(bias), lock_(lock), is_outermost_(is_outermost) {
  if (lock.enabled()) return;
  const std::lock_guard guard(bias.mutex_);
  bias.switch_one(*this);
  bias.members_.push_back(*this);
}

LockBias::Member::~Member() {
  const std::lock_guard guard(bias_.mutex_);
  hook_.unlink();
}

bool LockBias::is_supported() noexcept {
  const long commands = membarrier(MEMBARRIER_CMD_QUERY);
  return commands > 0 && (commands & MEMBARRIER_CMD_PRIVATE_EXPEDITED) != 0;
}

void LockBias::prepare() noexcept { membarrier(MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED); }

// Sets the mode that the bias now calls for. Returns whether the previous mode was `off`.
bool LockBias::switch_one(Member& member) const {
  using Mode = OptionalLock::Mode;
  const Mode mode = is_revoked_ && member.is_outermost_ && !is_given_up_ ? Mode::borrowed
                    : is_revoked_ || is_given_up_ || visits_ != 0        ? Mode::on
                                                                         : Mode::returned;
  return member.lock_.mode_.exchange(mode) == Mode::off;
}

bool LockBias::switch_all() {
  bool was_any_off = false;
  for (Member& member : members_) was_any_off |= switch_one(member);
  return was_any_off;
}

// The application marks itself inside and then reads the mode. We set the mode and then read the
// mark. membarrier puts a fence between the two steps of each, so one of us sees the other.
void LockBias::switch_on() {
  if (!switch_all() || membarrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED) == 0) return;
  prepare();
  if (membarrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED) == 0) return;
  // A seccomp filter may have been added since the domain was opened.
  is_given_up_ = true;
  switch_all();
  std::this_thread::sleep_for(kStoreLatency);
}

// Acquire pairs with `leave_alone`, so that we see what the application wrote inside.
template <class GivesUp>
bool LockBias::await_leaving(GivesUp gives_up) {
  for (const Member& member : members_)
    for (Backoff backoff; member.lock_.inside_.load(std::memory_order_acquire) != nullptr;
         backoff.pause())
      if (gives_up(member.lock_)) return false;
  return true;
}

LockBias::Visit::Visit(LockBias& bias) noexcept : bias_(bias) {
  const std::lock_guard guard(bias.mutex_);
  if (bias.visits_++ != 0) return;
  bias.switch_on();
  // A signal handler that exits may close objects from within this thread's own data call.
  bias.await_leaving([](OptionalLock& lock) {
    if (lock.inside_.load(std::memory_order_relaxed) == OptionalLock::this_thread())
      lock.leave_alone();
    return false;
  });
}

LockBias::Visit::~Visit() {
  const std::lock_guard guard(bias_.mutex_);
  if (--bias_.visits_ == 0) bias_.switch_all();
}

void LockBias::give_up() noexcept {
  const std::lock_guard guard(mutex_);
  is_given_up_ = true;
  switch_all();
}

// Giving up on the mutex is safe: a thread that keeps it for long has switched the locks on
// already.
void LockBias::give_up_at_exit() noexcept {
  is_given_up_ = true;
  const Nanos deadline = now() + kWaiterPatience;
  std::unique_lock guard(mutex_, std::defer_lock);
  for (Backoff backoff; !guard.try_lock(); backoff.pause())
    if (now() > deadline) return;
  switch_on();
  await_leaving([&](const OptionalLock&) { return now() > deadline; });
}

bool LockBias::revoke(const std::atomic<bool>& stop) noexcept {
  const std::lock_guard guard(mutex_);
  if (std::exchange(is_revoked_, true) || is_given_up_) return true;
  switch_on();
  return await_leaving([&](const OptionalLock&) { return stop.load(std::memory_order_relaxed); });
}

bool LockBias::is_wanted() noexcept {
  const std::lock_guard guard(mutex_);
  return !is_given_up_ && std::ranges::any_of(members_, [](const Member& each) {
    return each.lock_.looks_wanted();
  });
}

void LockBias::restore() noexcept {
  {
    const std::lock_guard guard(mutex_);
    if (!std::exchange(is_revoked_, false) || is_given_up_) return;
    switch_all();
  }
  // A waiter that a signal handler has interrupted may never go on.
  const Nanos deadline = now() + kWaiterPatience;
  for (Backoff backoff; is_wanted() && now() < deadline;) backoff.pause();
}

}  // namespace keel
