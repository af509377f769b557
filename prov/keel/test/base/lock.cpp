#include "base/lock.h"

#include <thread>

#include "fabtests/harness/runner.h"

using namespace keel;

// Each side's sum is right only if the two were never inside together.
TEST(a_biased_lock_keeps_out_the_thread_that_revokes_it) {
  for (const bool is_outermost : {true, false}) {
    LockBias bias;
    OptionalLock lock(false);
    const LockBias::Member membership(bias, lock, is_outermost);
    volatile uint64_t sum = 0;
    const auto add = [&] {
      const std::lock_guard guard(lock);
      const uint64_t seen = sum;
      for (int i = 0; i < 20; ++i) sum = 0;
      sum = seen + 1;
    };

    constexpr uint64_t kVisits = 2000;
    const std::atomic<bool> never{false};
    std::atomic<bool> is_done{false};
    std::thread visitor([&] {
      become_background_thread();
      LockBias::prepare();
      for (uint64_t visit = 0; visit < kVisits && bias.revoke(never); ++visit) {
        add();
        bias.restore();
      }
      is_done = true;
    });
    uint64_t own = 0;
    for (; !is_done; ++own) add();
    visitor.join();
    CHECK_EQ(uint64_t{sum}, own + kVisits);
    add();
    CHECK_EQ(lock.enabled(), !LockBias::is_supported());
  }
}

// The visitor has used the lock before, and must not mistake the other thread's entry for its own.
TEST(a_visit_waits_for_another_thread_however_long_that_stays_inside) {
  LockBias bias;
  OptionalLock lock(false);
  const LockBias::Member membership(bias, lock);
  { const LockBias::Visit visit(bias); }
  lock.lock();
  lock.unlock();
  std::atomic<bool> is_inside{false};
  std::thread other([&] {
    const std::lock_guard guard(lock);
    is_inside = true;
    is_inside.notify_all();
    std::this_thread::sleep_for(std::chrono::milliseconds(3500));
    is_inside = false;
  });
  is_inside.wait(false);
  bool have_met = false;
  {
    const LockBias::Visit visit(bias);
    const std::lock_guard guard(lock);
    have_met = is_inside;
  }
  other.join();
  CHECK(!have_met);
}

// As when a signal handler closes an endpoint.
TEST(a_visit_from_within_the_threads_own_call_does_not_wait_for_ever) {
  LockBias bias;
  OptionalLock lock(false);
  const LockBias::Member membership(bias, lock);
  lock.lock();
  const LockBias::Visit visit(bias);
  CHECK(lock.try_lock());
}
