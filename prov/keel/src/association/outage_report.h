// What the user hears of a bad network, with no setting. A job that survives it must not hide it.
#pragma once

#include "base/clock.h"
#include "base/log.h"

namespace keel::association {

enum class News : uint8_t { silence, end_of_silence, recovery, path_change, rail };

// A process prints the first few of each kind. Then it prints one after an hour, and at doubling
// intervals.
bool is_time_for(News news) noexcept;

// Those that are not printed go to the log.
void tell_of(News news, const auto& make_line) noexcept {
  try {
    is_time_for(news) ? log::tell_user(make_line()) : log::warn(make_line);
  } catch (const std::bad_alloc&) {
    // The summary still counts it.
  }
}

void note_outage(Nanos length) noexcept;
// Sums up those since the last call, if there were any.
void summarize_outages() noexcept;

}  // namespace keel::association
