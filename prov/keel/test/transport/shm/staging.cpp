#include "transport/shm/staging.h"

#include "fabtests/harness/runner.h"
#include "transport/shm/ring.h"

using namespace keel;
using namespace keel::shm;

namespace {

// Nanoseconds for a full packet.
struct Machine {
  Nanos ring;
  Nanos warm_lane;
  Nanos cold_lane;
  Nanos streamed;
};

struct Simulation {
  // Returns the time for 1 GiB, over that with the best staging throughout.
  double slowdown_on(const Machine& machine) {
    constexpr Nanos kPackets = (1 << 30) / kPacketLimit;
    const Nanos start = time;
    for (Nanos packet = 0; packet < kPackets; ++packet) {
      const auto [staging, timed] = trials.plan(judge.leader());
      trials.count(kPacketLimit);
      lane_run = staging == Staging::bounce ? lane_run + kPacketLimit : lane_run - lane_run / 64;
      lane_run = std::min(lane_run, 2 * kBounceBytes);
      const Nanos bounce = lane_run > kBounceBytes ? machine.warm_lane : machine.cold_lane;
      const Nanos cost = staging == Staging::ring     ? machine.ring
                         : staging == Staging::bounce ? bounce
                                                      : machine.streamed;
      time += cost;
      if (staging != Staging::ring) bounce_bytes += kPacketLimit;
      // Now and then a packet is interrupted.
      if (timed)
        judge.record(
            {staging, kPacketLimit, cost * (++samples % 37 == 0 ? 50 : 1), time, bounce_bytes});
    }
    const Nanos best =
        std::min({machine.ring, machine.warm_lane, kStagings == 3 ? machine.streamed : kSecond});
    return static_cast<double>(time - start) / static_cast<double>(best * kPackets);
  }

  StagingTrials trials;
  StagingJudge judge;
  Nanos time = 0;
  uint32_t bounce_bytes = 0;
  uint32_t lane_run = 0;
  unsigned samples = 0;
};

}  // namespace

TEST(the_fastest_staging_is_found_at_little_cost_as_the_machine_changes) {
  constexpr Machine kSharedCore{700, 1000, 2200, 2500};
  constexpr Machine kSharedCache{2400, 1100, 2400, 2400};
  constexpr Machine kOtherChiplet{11000, 7000, 6000, 2700};
  constexpr Machine kLaneOnlyLooksGood{1000, 1250, 1250, 2500};
  Simulation simulation;
  for (const Machine& machine : {kSharedCore, kSharedCache, kOtherChiplet, kSharedCache,
                                 kLaneOnlyLooksGood, kOtherChiplet, kSharedCore})
    CHECK_THAT(simulation.slowdown_on(machine), <, 1.08);
}
