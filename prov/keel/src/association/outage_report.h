// What the user is told of network faults, whatever the log level. A job that survives faults must
// not hide them.
#pragma once

#include "base/clock.h"
#include "base/log.h"

namespace keel::association {

enum class News : uint8_t { silence, end_of_silence, recovery, path_change, rail };

// Whether to print a line of this kind now. A process prints the first two of each kind, then one
// after an hour, and then at doubling intervals.
bool is_time_for(News news) noexcept;

// A line that is not printed goes to the log.
void tell_of(News news, const auto& make_line) noexcept {
  try {
    is_time_for(news) ? log::tell_user(make_line()) : log::warn(make_line);
  } catch (const std::bad_alloc&) {
    // Only the line is lost: `note_outage` counts outages for the summary.
  }
}

void note_outage(Nanos length) noexcept;
// Prints a summary of the outages since the last call, if there were any.
void summarize_outages() noexcept;

}  // namespace keel::association
