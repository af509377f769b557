// Lines for libfabric's log, shown according to FI_LOG_LEVEL. No call here throws, so logging
// cannot interrupt a change of state.
#pragma once

#include <concepts>
#include <new>
#include <string>
#include <string_view>

struct fi_provider;

namespace keel::log {

// srun passes on 1 KiB at a time, and libfabric cuts its lines there.
constexpr size_t kLongestLine = 1000;

enum class Level { warn, info, debug };

// Until this is called, lines are dropped.
void attach(const fi_provider* provider);
bool is_enabled(Level level) noexcept;
// The same as is_enabled(Level::debug), but cheap enough for the data path.
[[gnu::visibility("hidden")]] extern bool debugging;

void write(Level level, std::string_view line) noexcept;

// Makes the line only if it will be shown, and drops it if there is no memory for it.
template <std::invocable MakeLine>
void write(Level level, MakeLine make_line) noexcept {
  try {
    if (is_enabled(level)) write(level, make_line());
  } catch (const std::bad_alloc&) {
  }
}

// Each takes a line, or a function that makes one. A process gives each warning once.
void warn(const auto& line) noexcept { write(Level::warn, line); }
void info(const auto& line) noexcept { write(Level::info, line); }
void debug(const auto& line) noexcept {
  if (debugging) [[unlikely]]
    write(Level::debug, line);
}

// Prints to stderr, once per process and text. libfabric's log is off by default, so this is for
// what the user must hear: a wrong setting, or why a job stands still.
// It adds the value of each setting that the line names.
void tell_user(std::string_view line) noexcept;
// Like `tell_user`, for the cause of a refusal. It prints only if the cause names a setting that
// the user has set, here or for the peer, and only once for each setting.
void tell_if_set(std::string_view cause) noexcept;

// The application may have its own logger behind libfabric's, so a background thread only queues
// its lines. This writes them, and does nothing on a background thread.
void write_deferred() noexcept;

}  // namespace keel::log
