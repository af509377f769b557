// Locks that cost the application no atomic operation while no other thread needs them.
#pragma once

#include <atomic>
#include <mutex>

#include "base/list.h"
#include "base/threads.h"

namespace keel {

// A spin lock for short sections. Where the application promises one thread at a time, it is
// switched off, and only records with plain stores that a thread is "inside alone". A LockBias can
// switch it on for a while, which makes it a biased lock.
class OptionalLock {
 public:
  constexpr explicit OptionalLock(bool enabled) : mode_(enabled ? Mode::on : Mode::off) {}

  bool enabled() const { return mode_.load(std::memory_order_relaxed) != Mode::off; }

  void lock() {
    if (!(mode_.load(std::memory_order_relaxed) == Mode::on ? take() : mark_inside())) [[unlikely]]
      lock_slowly();
  }
  // Acquire, to see what a thread wrote while it was inside alone.
  bool try_lock() { return inside_.load(std::memory_order_acquire) == nullptr && take(); }
  // Clears both `is_held_` and `inside_`, which is safe because no other thread takes the lock
  // while one is inside alone. The store to `inside_` follows the release of `is_held_`, so taking
  // a lock does not make it safe to destroy it.
  void unlock() {
    is_held_.store(false, std::memory_order_release);
    leave_alone();
  }

  // For a fast path that can fall back on `lock`. Fails whenever the lock is switched on. A success
  // is undone by `leave_alone`.
  bool try_enter_alone() {
    if (mark_inside()) [[likely]]
      return true;
    leave_alone();
    return false;
  }
  void leave_alone() { inside_.store(nullptr, std::memory_order_release); }
  // Also for a fast path. Succeeds only if the mode is `on` and the lock is free.
  bool try_lock_if_on() { return mode_.load(std::memory_order_relaxed) == Mode::on && take(); }

  // Hints, for a thread that gives way to others.
  bool looks_held() const {
    return inside_.load(std::memory_order_relaxed) != nullptr ||
           is_held_.load(std::memory_order_relaxed);
  }
  bool looks_wanted() const { return waiters_.load(std::memory_order_relaxed) != 0; }
  // Whether the next call of `lock` will switch the lock off.
  bool is_returned() const { return mode_.load(std::memory_order_relaxed) == Mode::returned; }
  bool is_borrowed() const { return mode_.load(std::memory_order_relaxed) == Mode::borrowed; }

 private:
  friend class LockBias;

  // In `borrowed` the lock is on for the background thread, and the application waits for that mode
  // to end. In `returned` the lock is on until the application next calls `lock`, which switches it
  // off. No other thread may do that: its own last `lock` may have cleared `inside_` just as the
  // application was entering.
  enum class Mode : uint8_t { off, on, borrowed, returned };

  // Identifies the calling thread in one instruction.
  static const void* this_thread() { return __builtin_thread_pointer(); }
  // Returns whether the lock is switched off.
  bool mark_inside() {
    inside_.store(this_thread(), std::memory_order_relaxed);
    // This orders only the compiler. Whoever switches the lock on pays for the processor's fence.
    std::atomic_signal_fence(std::memory_order_seq_cst);
    return !enabled();
  }
  bool take() { return !is_held_.exchange(true, std::memory_order_acquire); }
  void lock_slowly() noexcept;

  std::atomic<Mode> mode_;
  std::atomic<bool> is_held_{false};
  std::atomic<unsigned> waiters_{0};
  // The thread that is inside alone, if any.
  std::atomic<const void*> inside_{nullptr};
};

// The locks of a domain that are switched off. Its one background thread revokes their bias before
// it takes any of them, and restores it before it sleeps. A control call does both by a Visit.
class LockBias {
 public:
  // Puts a lock under the bias, unless the lock is switched on already. No thread may be using the
  // lock yet. At an outermost lock, the application asks for the bias back and waits. Otherwise it
  // would pay for atomic operations in every call while the background thread is descheduled.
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

  // While a Visit exists the locks are switched on, so its thread may take them alongside any other
  // thread. It costs a system call only if the application has used a lock since the previous
  // Visit.
  class Visit {
   public:
    // The thread must hold no member's lock, unless it is within another Visit.
    explicit Visit(LockBias& bias) noexcept;
    Visit(const Visit&) = delete;
    Visit& operator=(const Visit&) = delete;
    ~Visit();

   private:
    LockBias& bias_;
  };

  // Whether the kernel has the fence that `revoke` needs.
  static bool is_supported() noexcept;
  // Switches every lock on for good. No thread may be using one.
  void give_up() noexcept;
  // Like `give_up`, for a process that exits while a thread may be inside a lock. It waits only
  // briefly for that thread, which may be the caller's own, so the caller must then use `try_lock`.
  void give_up_at_exit() noexcept;

  // The four calls below are for the background thread.
  //
  // Registers for membarrier. That may take some milliseconds, which `revoke` is then spared.
  static void prepare() noexcept;
  // Switches the locks on. Returns false if `stop` was set before the application had left them.
  bool revoke(const std::atomic<bool>& stop) noexcept;
  // Whether another thread is waiting for one of the locks.
  bool is_wanted() noexcept;
  // Undoes `revoke`, and then waits briefly for any thread that wants a lock to get it.
  void restore() noexcept;

 private:
  bool switch_all();
  bool switch_one(Member& member) const;
  void switch_on();
  template <class GivesUp>
  bool await_leaving(GivesUp gives_up);

  // No thread takes this while it is inside a member's lock alone.
  std::mutex mutex_;
  List<Member, &Member::hook_> members_;
  unsigned visits_ = 0;
  bool is_revoked_ = false;
  // Atomic only for `give_up_at_exit`, which may not get the mutex.
  std::atomic<bool> is_given_up_{false};
};

}  // namespace keel
