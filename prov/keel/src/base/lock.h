// Locks that cost the application no atomic operation while no other thread needs them.
#pragma once

#include <atomic>
#include <mutex>

#include "base/list.h"
#include "base/threads.h"

namespace keel {

// A spin lock for short sections. Where the application promises one thread at a time, it is
// switched off, and only records with plain stores that a thread is inside. A LockBias can switch
// it on for a while, which makes it a biased lock.
class OptionalLock {
 public:
  constexpr explicit OptionalLock(bool enabled) : mode_(enabled ? Mode::on : Mode::off) {}

  bool enabled() const { return mode_.load(std::memory_order_relaxed) != Mode::off; }

  void lock() {
    if (!(mode_.load(std::memory_order_relaxed) == Mode::on ? take() : mark_inside())) [[unlikely]]
      lock_shared();
  }
  bool try_lock() { return !is_inside_.load(std::memory_order_acquire) && take(); }
  // While a thread is inside alone, no other takes the lock, so it may clear both. The second store
  // follows the release, so taking a lock does not make it safe to destroy it.
  void unlock() {
    is_held_.store(false, std::memory_order_release);
    leave_alone();
  }

  // For a fast path, which has another way to go if both fail. The first fails whenever the lock is
  // switched on, and is undone by `leave_alone`.
  bool try_enter_alone() {
    if (mark_inside()) [[likely]]
      return true;
    leave_alone();
    return false;
  }
  void leave_alone() { is_inside_.store(false, std::memory_order_release); }
  bool try_enter_shared() { return mode_.load(std::memory_order_relaxed) == Mode::on && take(); }

  // Hints, for a thread that gives way to others.
  bool looks_held() const {
    return is_inside_.load(std::memory_order_relaxed) || is_held_.load(std::memory_order_relaxed);
  }
  bool looks_wanted() const { return waiters_.load(std::memory_order_relaxed) != 0; }
  bool is_borrowed() const { return mode_.load(std::memory_order_relaxed) == Mode::borrowed; }

  // For a thread that the application's promise does not cover. A thread that has just entered
  // may not be visible yet, so the caller must let some time pass before it calls `try_lock`.
  void enable() { mode_.store(Mode::on); }

 private:
  friend class LockBias;

  // `borrowed` is on for the background thread, and the application waits until it is returned.
  // `returned` is on, until the application next locks it and switches it off itself. Another
  // thread cannot: its last `lock` may have erased the mark of an application that is entering.
  enum class Mode : uint8_t { off, on, borrowed, returned };

  // Returns whether the lock is switched off.
  bool mark_inside() {
    is_inside_.store(true, std::memory_order_relaxed);
    // This orders only the compiler. Whoever switches the lock on pays for the processor's fence.
    std::atomic_signal_fence(std::memory_order_seq_cst);
    return !enabled();
  }
  bool take() { return !is_held_.exchange(true, std::memory_order_acquire); }
  void lock_shared() noexcept;

  std::atomic<Mode> mode_;
  std::atomic<bool> is_inside_{false};
  std::atomic<bool> is_held_{false};
  std::atomic<unsigned> waiters_{0};
};

// The locks of a domain that are switched off. Its one background thread revokes their bias before
// it takes any of them, and restores it before it sleeps.
class LockBias {
 public:
  // It ignores a lock that is switched on already. No thread may be using the lock yet.
  // At an outermost lock, the application asks for the bias back and waits. Otherwise it would pay
  // for every call while the background thread is descheduled.
  class Member {
   public:
    Member(LockBias& bias, OptionalLock& lock, bool is_outermost = false);
    Member(const Member&) = delete;
    Member& operator=(const Member&) = delete;
    ~Member();

   private:
    friend class LockBias;

    LockBias& bias_;
    OptionalLock& lock_;
    const bool is_outermost_;
    ListHook hook_;
  };

  // Whether the kernel has the fence that `revoke` needs.
  static bool is_supported() noexcept;
  // Switches every lock on for good. No thread may be using one.
  void give_up() noexcept;

  // These are for the background thread. The first may take some milliseconds, and spares `revoke`
  // that wait. `revoke` returns false if `stop` was set before the application had left its locks.
  static void prepare() noexcept;
  bool revoke(const std::atomic<bool>& stop) noexcept;
  bool is_wanted() noexcept;
  // Returns once the application, if it was waiting for that, has gone on.
  void restore() noexcept;

 private:
  void switch_all(bool revokes);
  void switch_one(Member& member) const;

  // No member's lock is held by a thread that takes this.
  std::mutex mutex_;
  List<Member, &Member::hook_> members_;
  bool is_revoked_ = false;
  bool is_given_up_ = false;
};

}  // namespace keel
