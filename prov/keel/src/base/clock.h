// Monotonic time in nanoseconds.
#pragma once

#include <cstdint>
#include <ctime>

namespace keel {

using Nanos = int64_t;
constexpr Nanos kMicrosecond = 1000;
constexpr Nanos kMillisecond = 1000 * kMicrosecond;
constexpr Nanos kSecond = 1000 * kMillisecond;
constexpr Nanos kForEver = INT64_MAX;

inline Nanos read_clock(clockid_t clock) {
  timespec time;
  clock_gettime(clock, &time);
  return time.tv_sec * kSecond + time.tv_nsec;
}

inline Nanos now() { return read_clock(CLOCK_MONOTONIC); }

// Advances once per scheduler tick, and is cheap enough to read on every idle poll.
inline Nanos coarse_now() { return read_clock(CLOCK_MONOTONIC_COARSE); }

// The system's clock, or one that a test sets.
class Clock {
 public:
  Clock() = default;
  explicit Clock(const Nanos& simulated) : simulated_(&simulated) {}

  bool is_simulated() const { return simulated_ != nullptr; }
  Nanos now() const { return simulated_ != nullptr ? *simulated_ : keel::now(); }
  Nanos coarse_now() const { return simulated_ != nullptr ? *simulated_ : keel::coarse_now(); }

 private:
  const Nanos* simulated_ = nullptr;
};

inline timespec to_timespec(Nanos span) { return {span / kSecond, span % kSecond}; }

}  // namespace keel
