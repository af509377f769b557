#include "base/lock.h"

#include <linux/membarrier.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>

#include "base/clock.h"

namespace keel {
namespace {

// Far longer than a store takes to become visible to another core.
constexpr std::chrono::milliseconds kStoreLatency{10};

constexpr Nanos kWaiterPatience = 100 * kMillisecond;

long membarrier(int command) { return syscall(SYS_membarrier, command, 0, 0); }

}  // namespace

void OptionalLock::lock_shared() noexcept {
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
  if (bias.is_revoked_) bias.switch_one(*this);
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

void LockBias::switch_one(Member& member) const {
  using Mode = OptionalLock::Mode;
  const bool borrows = member.is_outermost_ && !is_given_up_;
  member.lock_.mode_.store(!is_revoked_ ? Mode::returned : borrows ? Mode::borrowed : Mode::on);
}

void LockBias::switch_all(bool revokes) {
  is_revoked_ = revokes;
  for (Member& member : members_) switch_one(member);
}

void LockBias::give_up() noexcept {
  const std::lock_guard guard(mutex_);
  is_given_up_ = true;
  switch_all(true);
}

// The application marks itself inside and then reads the mode. We set the mode and then read the
// mark. membarrier puts a fence between the two steps of each, so one of us sees the other.
bool LockBias::revoke(const std::atomic<bool>& stop) noexcept {
  const std::lock_guard guard(mutex_);
  if (is_revoked_) return true;
  switch_all(true);
  // A seccomp filter may have been added since the domain was opened.
  if (!members_.empty() && membarrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED) != 0) {
    is_given_up_ = true;
    switch_all(true);
    std::this_thread::sleep_for(kStoreLatency);
  }
  for (const Member& member : members_)
    for (Backoff backoff; member.lock_.is_inside_.load(std::memory_order_acquire); backoff.pause())
      if (stop.load(std::memory_order_relaxed)) return false;
  return true;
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
    if (!is_revoked_ || is_given_up_) return;
    switch_all(false);
  }
  // A waiter that a signal handler has interrupted may never go on.
  const Nanos deadline = now() + kWaiterPatience;
  for (Backoff backoff; is_wanted() && now() < deadline;) backoff.pause();
}

}  // namespace keel
