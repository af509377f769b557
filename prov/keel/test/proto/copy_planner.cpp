#include "proto/copy_planner.h"

#include "fabtests/harness/runner.h"

using namespace keel;
using namespace keel::proto;

// Returns how often each method was chosen when transfers take these times.
static std::array<int, kCopyMethods> simulate(CopyPlanner& planner, size_t size,
                                              std::array<Nanos, kCopyMethods> times) {
  std::array<int, kCopyMethods> chosen{};
  for (int transfer = 0; transfer < 5000; ++transfer) {
    const CopyMethod method = planner.choose(size, kCopyMethods);
    ++chosen[static_cast<size_t>(method)];
    // Now and then a transfer is interrupted.
    planner.record(size, method,
                   times[static_cast<size_t>(method)] * (transfer % 37 == 0 ? 50 : 1));
  }
  return chosen;
}

TEST(the_planner_finds_the_fastest_method_for_each_size_and_follows_a_change) {
  CopyPlanner planner;
  CHECK_THAT(simulate(planner, 1 << 16, {2000, 5000, 4000})[0], >, 4970);
  CHECK_THAT(simulate(planner, 1 << 22, {90000, 70000, 40000})[2], >, 4970);
  CHECK(planner.best(1 << 16) == CopyMethod::pipelined &&
        planner.best(1 << 22) == CopyMethod::split);
  CHECK_THAT(simulate(planner, 1 << 16, {2000, 1000, 4000})[1], >, 2500);
  CHECK_THAT(simulate(planner, 1 << 22, {50000, 70000, 200000})[0], >, 4500);
}

TEST(a_pipeline_that_is_slow_only_while_cold_takes_the_lead) {
  constexpr size_t kSize = 1 << 16;
  CopyPlanner planner;
  size_t run = 0;
  int pipelined = 0;
  for (int transfer = 0; transfer < 5000; ++transfer) {
    const CopyMethod method = planner.choose(kSize, kCopyMethods);
    const bool is_pipelined = method == CopyMethod::pipelined;
    run = is_pipelined ? run + 1 : run - run / 8;
    pipelined += is_pipelined ? 1 : 0;
    planner.record(kSize, method, !is_pipelined ? 8000 : run > 28 ? 4000 : 10000);
  }
  CHECK_THAT(pipelined, >, 4700);
}
