#include "transport/shm/copy_chooser.h"

#include <functional>
#include <span>

#include "fabtests/harness/runner.h"

namespace keel::shm {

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
      trials.count(kPacketLimit, link.advice().admits_trials);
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
      if (!timed) continue;
      chooser.record_packet(
          link, {staging, kPacketLimit, cost * (++samples % 37 == 0 ? 50 : 1), bounce_bytes});
      chooser.admit(link);
    }
    const Nanos best =
        std::min({machine.ring, machine.warm_bounce, kStagings == 3 ? machine.streamed : kSecond});
    return static_cast<double>(time - start) / static_cast<double>(best * kPackets);
  }

  CopyMethod transfer(size_t size, const std::function<Nanos(CopyMethod)>& time_by,
                      Transfer purpose = Transfer::message, bool is_repeat = true,
                      bool is_huge = false) {
    const CopyPlan plan = chooser.plan(size, {purpose, is_huge, is_repeat},
                                       purpose == Transfer::rma_read ? 2 : kCopyMethods);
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

// One kind of 64 KiB transfer, with made-up times for each method: in a run of that method, and
// just after another has left the buffers in other caches.
struct Work {
  Transfer transfer;
  bool is_repeat;
  std::array<Nanos, kCopyMethods> steady;
  std::array<Nanos, kCopyMethods> first;
  // What the application pays afterwards for a single copy, which the chooser cannot time.
  Nanos unseen = 0;
};

// Single copy is slow there, and the bounce buffer fast.
constexpr Work kEpyc[] = {
    {Transfer::message, true, {4000, 5500, 4800}, {4500, 9000, 7000}},
    {Transfer::message, false, {4500, 14000, 9000}, {5000, 14000, 9000}},
    {Transfer::rma_write, true, {4000, 5500, 3400}, {4500, 9000, 7000}},
    {Transfer::rma_read, false, {4200, 5600, kSecond}, {4700, 11000, kSecond}},
};
// Lines cross slowly there, so single copy wins while they stay in one core's cache.
constexpr Work kXeon[] = {
    {Transfer::message, true, {7500, 3800, 4600}, {7500, 10500, 8000}},
    {Transfer::message, false, {7500, 7000, 6000}, {7500, 7000, 6000}, 3500},
    {Transfer::rma_write, true, {7500, 4600, 3800}, {7500, 10500, 8000}},
    {Transfer::rma_read, false, {8000, 5600, kSecond}, {8000, 12000, kSecond}},
};

// Returns the time for 16 KiB answers that repeat their bytes, over that of the better way.
double slowdown_of_answers(Simulation& simulation, Nanos copied, std::optional<Nanos> fetched) {
  constexpr int kAnswers = 20000;
  // An answer takes less than a packet of its size, since its two fragments overlap.
  simulation.slowdown_on({copied * 4 / 3, 2 * copied, 2 * copied, 2 * copied});
  const Nanos missed = copied + 1500;
  OfferTrials trials;
  Nanos total = 0;
  bool was_offer = false;
  for (int answer = 0; answer < kAnswers; ++answer) {
    const bool is_offer = trials.plan(simulation.link.advice().prefers_offers);
    // The first fetch of a run finds nothing in its own cache.
    const std::optional<Nanos> time = fetched && !was_offer ? 2 * copied : fetched;
    if (is_offer) CopyChooser::record_offer(simulation.link, kPacketLimit, time);
    total += is_offer ? time.value_or(missed) : copied;
    was_offer = is_offer;
  }
  return static_cast<double>(total) / kAnswers /
         static_cast<double>(std::min(copied, fetched.value_or(missed)));
}

// Links that bring bulk data in turn.
struct Crowd {
  void bring(size_t first, size_t count) {
    for (size_t sample = 0; sample < 20 * count; ++sample) {
      // Backwards in every other round, so that some links come twice in a row.
      const size_t turn = sample / count % 2 == 0 ? sample % count : count - 1 - sample % count;
      CopyChooser::LinkState& link = links[first + turn];
      time += kMillisecond;
      chooser.record_packet(link, {Staging::ring, kPacketLimit, 1000, 0});
      evictions += chooser.admit(link) != nullptr ? 1 : 0;
    }
  }
  size_t admitted(size_t first = 0) const {
    return std::count_if(links.begin() + static_cast<ptrdiff_t>(first), links.end(),
                         [](const auto& link) { return link.advice().admits_trials; });
  }

  Nanos time = 0;
  CopyChooser chooser{Clock(time)};
  std::array<CopyChooser::LinkState, 24> links;
  size_t evictions = 0;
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

TEST(buffers_of_one_size_get_the_best_method_for_their_own_pages) {
  constexpr Nanos kTimes[2][kCopyMethods] = {{25000, 69000, 36000}, {25000, 24000, 14000}};
  Simulation simulation;
  int best = 0;
  for (int count = 0; count < 5000; ++count) {
    const bool is_huge = count / 50 % 2 == 1;
    const auto time_by = [&](CopyMethod method) {
      return kTimes[is_huge ? 1 : 0][static_cast<size_t>(method)];
    };
    const CopyMethod method =
        simulation.transfer(1 << 20, time_by, Transfer::message, true, is_huge);
    best += method == (is_huge ? CopyMethod::split : CopyMethod::pipelined) ? 1 : 0;
  }
  CHECK_THAT(best, >, 4900);
}

TEST(each_kind_of_transfer_is_within_a_tenth_of_its_best_method_on_either_processor) {
  constexpr int kBursts = 50;
  constexpr int kBurst = 100;
  for (const auto& machine : {std::span(kEpyc), std::span(kXeon)}) {
    Simulation simulation;
    std::array<Nanos, std::size(kEpyc)> totals{};
    std::array<std::optional<CopyMethod>, std::size(kEpyc)> last;
    // All are of one size and take turns, so the chooser must tell them apart.
    for (size_t step = 0; step < kBursts * kBurst * machine.size(); ++step) {
      const size_t kind = step / kBurst % machine.size();
      const Work& work = machine[kind];
      const auto time_by = [&](CopyMethod method) {
        const auto& times = std::exchange(last[kind], method) == method ? work.steady : work.first;
        totals[kind] += times[static_cast<size_t>(method)] +
                        (method != CopyMethod::pipelined ? work.unseen : 0);
        return times[static_cast<size_t>(method)];
      };
      simulation.transfer(1 << 16, time_by, work.transfer, work.is_repeat);
    }
    for (size_t kind = 0; kind < machine.size(); ++kind) {
      const auto [pipelined, direct, split] = machine[kind].steady;
      const Nanos best = std::min(pipelined, std::min(direct, split) + machine[kind].unseen);
      CHECK_THAT(static_cast<double>(totals[kind]) / (kBursts * kBurst), <,
                 1.1 * static_cast<double>(best));
    }
  }
}

TEST(eager_answers_are_offered_only_where_fetching_them_is_faster) {
  Simulation simulation;
  // An EPYC, a Xeon, a reader that is never there in time, and the Xeon again.
  CHECK_THAT(slowdown_of_answers(simulation, 1500, 2600), <, 1.05);
  CHECK_THAT(slowdown_of_answers(simulation, 3400, 1900), <, 1.05);
  CHECK_THAT(slowdown_of_answers(simulation, 3400, std::nullopt), <, 1.05);
  CHECK_THAT(slowdown_of_answers(simulation, 3400, 1900), <, 1.05);
}

TEST(only_a_few_busy_links_are_admitted_to_bounce_buffers) {
  Crowd crowd;
  crowd.bring(0, 24);
  CHECK_EQ(crowd.admitted(), 0);
  crowd.bring(0, 4);
  CHECK_EQ(crowd.admitted(), 4);
  crowd.bring(4, 4);
  CHECK(crowd.admitted() == 6 && crowd.evictions == 0);
  crowd.time += 2 * kSecond;
  crowd.bring(20, 4);
  CHECK(crowd.admitted() == 6 && crowd.admitted(20) == 4 && crowd.evictions == 4);
  crowd.chooser.forget(crowd.links[23]);
  crowd.bring(10, 1);
  CHECK(crowd.links[10].advice().admits_trials && crowd.evictions == 4);
}

TEST(the_times_that_are_reported_are_those_that_were_measured) {
  constexpr size_t kSize = 1 << 16;
  constexpr Nanos kTimes[] = {8192, 7168, 6144};
  Simulation simulation;
  for (int count = 0; count < 100; ++count)
    simulation.transfer(
        kSize, [&](CopyMethod method) { return kTimes[static_cast<size_t>(method)]; },
        Transfer::message, false);
  for (size_t method = 0; method < kCopyMethods; ++method)
    CHECK_EQ(static_cast<Nanos>(
                 simulation.chooser.nanos_per_byte(kSize, static_cast<CopyMethod>(method)) * kSize),
             kTimes[method]);
  // The choice still allows for the rewrite.
  CHECK(simulation.chooser.best(kSize) == CopyMethod::pipelined);
}

}  // namespace keel::shm
