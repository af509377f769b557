// The workloads in which one side computes, written once for libfabric and for MPI.
#pragma once

#include <algorithm>
#include <vector>

#include "bench/two_sided.h"

namespace keel::bench {

inline double median_of(std::vector<double> figures) {
  std::ranges::sort(figures);
  return figures[figures.size() / 2];
}

inline void compute_for(std::chrono::nanoseconds time) {
  for (const auto end = std::chrono::steady_clock::now() + time;
       std::chrono::steady_clock::now() < end;) {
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

// The first side starts a send or a receive, computes for 10 ms, and then waits; the other only
// waits. Returns the percentage of the first side's time in those calls that the computing saves.
template <class Messenger>
double overlap(Messenger& link, bool first_sends, size_t size, size_t steps) {
  const bool sends = link.is_first() == first_sends;
  const Buffer buffer(size, sends ? 1 : 0);
  char token = 0;
  const auto start = [&] {
    sends ? link.send(buffer.data(), size, 0) : link.receive(buffer.data(), size, 0);
  };
  const auto time_in_calls = [&](std::chrono::milliseconds computing) {
    std::vector<double> times;
    for (size_t step = 0; step < steps; ++step) {
      // The first side sends its token last, so it starts before the other's message arrives.
      for (const bool speaks : {!link.is_first(), link.is_first()}) {
        speaks ? link.send(&token, 1, 1) : link.receive(&token, 1, 1);
        link.wait_all();
      }
      times.push_back(nanoseconds_of(start));
      if (link.is_first()) compute_for(computing);
      times.back() += nanoseconds_of([&] { link.wait_all(); });
    }
    return median_of(times);
  };
  const double alone = time_in_calls(std::chrono::milliseconds(0));
  const double left = time_in_calls(std::chrono::milliseconds(10));
  buffer.expect(1);
  return 100 * std::clamp(1 - left / alone, 0.0, 1.0);
}

// Both sides start an exchange, compute for 60 ms, and then wait for it.
template <class Messenger>
double exchange_beside_computing(Messenger& link, size_t size, size_t steps) {
  const Buffer out(size, link.is_first() ? 1 : 2);
  const Buffer in(size, 0);
  const double time = time_steps(steps, [&] {
    link.receive(in.data(), size, 0);
    link.send(out.data(), size, 0);
    compute_for(std::chrono::milliseconds(60));
    link.wait_all();
  });
  in.expect(link.is_first() ? 2 : 1);
  return time;
}

}  // namespace keel::bench
