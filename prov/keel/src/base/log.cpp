#include "base/log.h"

#include <rdma/providers/fi_log.h>

#include <atomic>
#include <cstdio>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "base/hash.h"
#include "base/per_process.h"
#include "base/threads.h"

namespace keel::log {
namespace {

// libfabric cuts a line at 1 KiB, its own prefix included.
constexpr size_t kLongestPiece = 800;

const fi_provider* attached_provider = nullptr;

struct Deferred {
  static constexpr size_t kMostLines = 1000;

  std::mutex mutex;
  // A line with no level is for the user.
  std::vector<std::pair<std::optional<Level>, std::string>> lines;
  size_t dropped = 0;
};
// A hint that spares `write_deferred` the lock.
std::atomic<bool> has_deferred{false};

void defer(std::optional<Level> level, std::string_view line) noexcept {
  try {
    auto& deferred = per_process<Deferred>();
    const std::lock_guard guard(deferred.mutex);
    // Lines for the log must not crowd out those for the user.
    if (deferred.lines.size() < (level ? 1 : 2) * Deferred::kMostLines) {
      deferred.lines.emplace_back(level, line);
    } else {
      ++deferred.dropped;
    }
    has_deferred = true;
  } catch (const std::bad_alloc&) {
    // As for any line that there is no memory for.
  }
}

fi_log_level level_for(Level level) {
  return level == Level::warn ? FI_LOG_WARN : level == Level::info ? FI_LOG_INFO : FI_LOG_DEBUG;
}

}  // namespace

bool debugging = false;

void attach(const fi_provider* provider) {
  attached_provider = provider;
  debugging = is_enabled(Level::debug);
}

bool is_enabled(Level level) noexcept {
  // Asking may call the application's logger too, so that waits until the line is written.
  if (is_background_thread()) return level != Level::debug || debugging;
  return attached_provider != nullptr &&
         fi_log_enabled(attached_provider, level_for(level), FI_LOG_CORE) != 0;
}

void write(Level level, std::string_view line) noexcept {
  if (!is_enabled(level)) return;
  if (is_background_thread()) return defer(level, line);
  for (size_t done = 0; done < line.size(); done += kLongestPiece) {
    const std::string_view piece = line.substr(done, kLongestPiece);
    fi_log(attached_provider, level_for(level), FI_LOG_CORE, "keel", 0, "%s%.*s\n",
           done != 0 ? "... " : "", static_cast<int>(piece.size()), piece.data());
  }
}

void tell_user(std::string_view line) noexcept {
  if (attached_provider == nullptr) return;
  if (is_background_thread()) return defer({}, line);
  static std::atomic<uint64_t> told[16];
  const uint64_t mark = hash_bytes(line.data(), line.size()) | 1;
  for (auto& slot : told) {
    uint64_t seen = 0;
    if (slot.compare_exchange_strong(seen, mark)) break;
    if (seen == mark) return;
  }
  std::fprintf(stderr, "libfabric provider keel: %.*s\n", static_cast<int>(line.size()),
               line.data());
}

void write_deferred() noexcept {
  if (!has_deferred.load(std::memory_order_relaxed) || is_background_thread()) return;
  try {
    auto& deferred = per_process<Deferred>();
    std::unique_lock guard(deferred.mutex);
    has_deferred = false;
    const auto lines = std::exchange(deferred.lines, {});
    const size_t dropped = std::exchange(deferred.dropped, 0);
    guard.unlock();
    for (const auto& [level, line] : lines) level ? write(*level, line) : tell_user(line);
    if (dropped != 0)
      warn(std::to_string(dropped) + " more lines of asynchronous progress were dropped");
  } catch (const std::bad_alloc&) {
    // The next call tries again.
  }
}

}  // namespace keel::log
