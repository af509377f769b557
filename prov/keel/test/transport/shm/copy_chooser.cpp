#include "transport/shm/copy_chooser.h"

#include <functional>

#include "fabtests/harness/runner.h"

using namespace keel;
using namespace keel::shm;

namespace {

// Nanoseconds for a full packet.
struct Machine {
  Nanos ring;
  Nanos warm_bounce;
  Nanos cold_bounce;
  Nanos streamed;
};

struct Simulation {
  // Returns the time for 1 GiB, over that with the best staging throughout.
  double slowdown_on(const Machine& machine) {
    constexpr Nanos kPackets = (1 << 30) / kPacketLimit;
    const Nanos start = time;
    for (Nanos packet = 0; packet < kPackets; ++packet) {
      const auto [staging, timed] = trials.plan(link.staging());
      trials.count(kPacketLimit);
      bounce_run =
          staging == Staging::bounce ? bounce_run + kPacketLimit : bounce_run - bounce_run / 64;
      bounce_run = std::min(bounce_run, 2 * kBounceBytes);
      const Nanos bounce = bounce_run > kBounceBytes ? machine.warm_bounce : machine.cold_bounce;
      const Nanos cost = staging == Staging::ring     ? machine.ring
                         : staging == Staging::bounce ? bounce
                                                      : machine.streamed;
      time += cost;
      if (staging != Staging::ring) bounce_bytes += kPacketLimit;
      // Now and then a packet is interrupted.
      if (timed)
        chooser.record_packet(
            link, {staging, kPacketLimit, cost * (++samples % 37 == 0 ? 50 : 1), bounce_bytes});
    }
    const Nanos best =
        std::min({machine.ring, machine.warm_bounce, kStagings == 3 ? machine.streamed : kSecond});
    return static_cast<double>(time - start) / static_cast<double>(best * kPackets);
  }

  CopyMethod transfer(size_t size, const std::function<Nanos(CopyMethod)>& time_by) {
    const CopyPlan plan = chooser.plan(size, Copier::sink, kCopyMethods);
    time += time_by(plan.method);
    chooser.record_transfer(link, plan, size);
    return plan.method;
  }

  // Returns how often each method was chosen when transfers take these times.
  std::array<int, kCopyMethods> choices(size_t size, std::array<Nanos, kCopyMethods> times) {
    std::array<int, kCopyMethods> chosen{};
    for (int count = 0; count < 5000; ++count) {
      // Now and then a transfer is interrupted.
      ++chosen[static_cast<size_t>(transfer(size, [&](CopyMethod method) {
        return times[static_cast<size_t>(method)] * (count % 37 == 0 ? 50 : 1);
      }))];
    }
    return chosen;
  }

  StagingTrials trials;
  Nanos time = 0;
  CopyChooser chooser{Clock(time)};
  CopyChooser::LinkState link;
  uint32_t bounce_bytes = 0;
  uint32_t bounce_run = 0;
  unsigned samples = 0;
};

}  // namespace

TEST(the_fastest_staging_is_found_at_little_cost_as_the_machine_changes) {
  constexpr Machine kSharedCore{700, 1000, 2200, 2500};
  constexpr Machine kSharedCache{2400, 1100, 2400, 2400};
  constexpr Machine kOtherChiplet{11000, 7000, 6000, 2700};
  constexpr Machine kBounceOnlyLooksGood{1000, 1250, 1250, 2500};
  Simulation simulation;
  for (const Machine& machine : {kSharedCore, kSharedCache, kOtherChiplet, kSharedCache,
                                 kBounceOnlyLooksGood, kOtherChiplet, kSharedCore})
    CHECK_THAT(simulation.slowdown_on(machine), <, 1.08);
}

TEST(the_fastest_method_is_found_for_each_size_and_a_change_is_followed) {
  Simulation simulation;
  CHECK_THAT(simulation.choices(1 << 16, {2000, 5000, 4000})[0], >, 4970);
  CHECK_THAT(simulation.choices(1 << 22, {90000, 70000, 40000})[2], >, 4970);
  CHECK(simulation.chooser.best(1 << 16) == CopyMethod::pipelined &&
        simulation.chooser.best(1 << 22) == CopyMethod::split);
  CHECK_THAT(simulation.choices(1 << 16, {2000, 1000, 4000})[1], >, 2500);
  CHECK_THAT(simulation.choices(1 << 22, {50000, 70000, 200000})[0], >, 4500);
}

TEST(a_pipeline_that_is_slow_only_while_cold_takes_the_lead) {
  Simulation simulation;
  size_t run = 0;
  int pipelined = 0;
  for (int count = 0; count < 5000; ++count) {
    simulation.transfer(1 << 16, [&](CopyMethod method) {
      const bool is_pipelined = method == CopyMethod::pipelined;
      run = is_pipelined ? run + 1 : run - run / 8;
      pipelined += is_pipelined ? 1 : 0;
      return !is_pipelined ? 8000 : run > 28 ? 4000 : 10000;
    });
  }
  CHECK_THAT(pipelined, >, 4700);
}

TEST(a_pipeline_gets_no_discount_on_a_link_that_has_ruled_out_the_bounce_buffer) {
  Simulation simulation;
  simulation.slowdown_on({700, 2000, 2200, 2500});
  CHECK(simulation.link.staging() == Staging::ring);
  CHECK_THAT(simulation.choices(1 << 16, {10000, 8000, 20000})[1], >, 4970);
}
