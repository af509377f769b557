#include "base/crowding.h"

#include "fabtests/harness/runner.h"

using namespace keel;

TEST(a_crowd_is_told_from_a_sleeper_and_from_one_helper) {
  Crowding crowding;
  Nanos time = 0;
  Crowding::Usage usage = Crowding::Usage::of_this_thread();
  const auto after = [&](Nanos percent, long sleeps, long preemptions) {
    usage.running += percent * kMillisecond;
    usage.sleeps += sleeps;
    usage.preemptions += preemptions;
    CHECK(crowding.is_due(time += 100 * kMillisecond));
    crowding.judge(time, usage);
    CHECK(!crowding.is_due(time + kMillisecond));
    return crowding.is_crowded();
  };
  CHECK(!after(10, 0, 100) && !after(100, 0, 0) && !after(5, 20, 3) && !after(50, 0, 500));
  CHECK(after(10, 1, 100) && after(5, 20, 3) && after(50, 0, 500));
  CHECK(!after(95, 0, 2));
  // One that sleeps between its polls never runs much, so it needs another way out.
  CHECK(after(10, 1, 100) && !after(5, 20, 0));
}
