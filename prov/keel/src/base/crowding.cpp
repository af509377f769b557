#include "base/crowding.h"

#include <sys/resource.h>

#include <utility>

namespace keel {
namespace {

// Several ticks of the coarse clock.
constexpr Nanos kSamplingWindow = 20 * kMillisecond;

Nanos nanos_of(timeval time) { return time.tv_sec * kSecond + time.tv_usec * kMicrosecond; }

}  // namespace

Crowding::Usage Crowding::Usage::of_this_thread() noexcept {
  rusage usage{};
  getrusage(RUSAGE_THREAD, &usage);
  return {pthread_self(), nanos_of(usage.ru_utime) + nanos_of(usage.ru_stime), usage.ru_nvcsw,
          usage.ru_nivcsw};
}

bool Crowding::is_due(Nanos time) const noexcept { return time - sampled_at_ >= kSamplingWindow; }

// 50% of a core is not oversubscription: our progress thread may have the rest. A thread that often
// sleeps runs little anyway, so its share proves nothing. A thread that was never preempted has its
// core to itself.
void Crowding::judge(Nanos time, const Usage& usage) noexcept {
  const Nanos elapsed = time - std::exchange(sampled_at_, time);
  const Usage before = std::exchange(last_, usage);
  if (pthread_equal(before.thread, usage.thread) == 0) return;
  const Nanos running = usage.running - before.running;
  const long preemptions = usage.preemptions - before.preemptions;
  if (running > elapsed * 3 / 4 || preemptions == 0) {
    is_crowded_.store(false, std::memory_order_relaxed);
  } else if (running < elapsed * 2 / 5 && preemptions > 4 * (usage.sleeps - before.sleeps)) {
    is_crowded_.store(true, std::memory_order_relaxed);
  }
}

}  // namespace keel
