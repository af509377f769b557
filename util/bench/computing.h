// The workloads in which one side computes, written once for libfabric and for MPI.
#pragma once

#include <algorithm>
#include <vector>

#include "bench/two_sided.h"

namespace keel::bench {

template <class Action>
double nanoseconds_of(Action action) {
  const auto start = std::chrono::steady_clock::now();
  action();
  return std::chrono::duration<double, std::nano>(std::chrono::steady_clock::now() - start).count();
}

inline double median_of(std::vector<double> figures) {
  std::ranges::sort(figures);
  return figures[figures.size() / 2];
}

inline void compute_for(std::chrono::milliseconds time) {
  for (const auto end = std::chrono::steady_clock::now() + time;
       std::chrono::steady_clock::now() < end;) {
  }
}

// A fixed amount of work, so that it takes longer if another thread borrows the core.
inline void compute(size_t rounds) {
  uint64_t state = 1;
  for (size_t i = 0; i < rounds; ++i) {
    state = state * 6364136223846793005 + 1;
    asm volatile("" : "+r"(state));
  }
}

// The median time of `access`, made by the first side once the other has computed for 10 ms. One
// that has to wait for its target takes the remaining 10 ms.
template <class Meet, class Access>
double access_to_busy_target(bool is_first, size_t steps, Meet meet, Access access) {
  std::vector<double> times;
  for (size_t step = 0; step < steps; ++step) {
    meet();
    compute_for(std::chrono::milliseconds(is_first ? 10 : 20));
    times.push_back(is_first ? nanoseconds_of(access) : 0);
  }
  return median_of(times);
}

// The first side starts a send or a receive, computes, and then waits; the other only waits.
// Returns the percentage of the transfer's own time that the first side saves over doing one after
// the other.
template <class Messenger>
double overlap(Messenger& link, bool first_sends, size_t size, size_t steps) {
  const bool sends = link.is_first() == first_sends;
  const Buffer buffer(size, sends ? 1 : 0);
  char token = 0;
  const auto transfer = [&](size_t work) {
    // The first side speaks last, so that it has begun before it hears of the message.
    link.is_first() ? link.receive(&token, 1, 1) : link.send(&token, 1, 1);
    link.wait_all();
    link.is_first() ? link.send(&token, 1, 1) : link.receive(&token, 1, 1);
    link.wait_all();
    return nanoseconds_of([&] {
      sends ? link.send(buffer.data(), size, 0) : link.receive(buffer.data(), size, 0);
      if (link.is_first()) compute(work);
      link.wait_all();
    });
  };
  const auto median_time = [&](auto measure) {
    std::vector<double> times(steps);
    std::ranges::generate(times, measure);
    return median_of(times);
  };
  const double alone = median_time([&] { return transfer(0); });
  // The computing lasts five times as long as the transfer.
  constexpr size_t kTrialRounds = 100000;
  const double trial = median_time([] { return nanoseconds_of([] { compute(kTrialRounds); }); });
  const auto work = static_cast<size_t>(kTrialRounds * 5 * alone / trial);
  const double added = median_time([&] {
    const double computing = link.is_first() ? nanoseconds_of([&] { compute(work); }) : 0;
    return transfer(work) - computing;
  });
  buffer.expect(1);
  return 100 * std::clamp(1 - added / alone, 0.0, 1.0);
}

}  // namespace keel::bench
