#include "base/log.h"

#include <rdma/providers/fi_log.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <span>
#include <utility>
#include <vector>

#include "base/hash.h"
#include "base/per_process.h"
#include "base/settings_files.h"
#include "base/threads.h"
#include "base/whoami.h"

namespace keel::log {
namespace {

// Leaves room for libfabric's prefix.
constexpr size_t kLongestPiece = kLongestLine - 80;
// Also leaves room for the signature, " [host=... pid=... rank=...]".
constexpr size_t kLongestUnsigned = kLongestPiece - 110;

const fi_provider* attached_provider = nullptr;

// Where a line goes, the least urgent first.
enum class Destination : uint8_t { log, user_if_set, user };

struct Deferred {
  static constexpr size_t kMostLines = 1000;
  struct Line {
    Destination destination;
    Level level;
    std::string text;
  };

  std::mutex mutex;
  std::vector<Line> lines;
  size_t dropped = 0;
};
// A hint that spares `write_deferred` the lock.
std::atomic<bool> has_deferred{false};

void defer(Destination destination, std::string_view line, Level level = Level::warn) noexcept {
  try {
    auto& deferred = per_process<Deferred>();
    const std::lock_guard guard(deferred.mutex);
    // Each more urgent destination has a higher limit, so that lesser lines cannot use up its room.
    if (deferred.lines.size() < (static_cast<size_t>(destination) + 1) * Deferred::kMostLines) {
      deferred.lines.push_back({destination, level, std::string(line)});
    } else {
      ++deferred.dropped;
    }
    has_deferred = true;
  } catch (const std::bad_alloc&) {
    // The line is dropped.
  }
}

// A job's warnings are sorted and counted, so each is one line, with what differs between ranks
// last.
class Warning {
 public:
  // The middle of a long line is left out, since its cause comes at the end.
  explicit Warning(std::string_view line) {
    constexpr size_t kHalf = (kLongestUnsigned - 8) / 2;
    if (line.size() > 2 * kHalf) {
      append(line.substr(0, kHalf));
      append(" ... ");
      line = line.substr(line.size() - kHalf);
    }
    append(line);
  }

  void append(std::string_view more) {
    for (const char each : more.substr(0, sizeof text_ - 1 - size_))
      text_[size_++] = static_cast<unsigned char>(each) < ' ' ? ' ' : each;
  }
  // Appends the signature and returns the text, or null if `seen` has this text's hash already. If
  // `seen` is full, the hash replaces an older one.
  const char* signed_once(std::span<std::atomic<uint64_t>> seen) {
    // The signature has room, however many values were added.
    size_ = std::min(size_, kLongestUnsigned);
    append(" [");
    append(Whoami().text().data());
    append("]");
    text_[size_] = '\0';
    const uint64_t fingerprint = hash_bytes(text_, size_) | 1;
    for (auto& slot : seen) {
      uint64_t other = 0;
      if (slot.compare_exchange_strong(other, fingerprint)) return text_;
      if (other == fingerprint) return nullptr;
    }
    seen[fingerprint / 2 % seen.size()] = fingerprint;
    return text_;
  }

 private:
  char text_[kLongestPiece + 1] = {};
  size_t size_ = 0;
};

bool names_own(std::string_view line, std::string_view name) {
  for (size_t at = line.find(name); at != std::string_view::npos; at = line.find(name, at + 1))
    if (!line.substr(0, at).ends_with("peer's ")) return true;
  return false;
}

// Calls `visit(name, value, place)` for each setting that the line names and the user has set. The
// place is empty for the environment.
template <class Visit>
void each_setting_in(std::string_view line, Visit visit) {
  const SettingsFiles* files = SettingsFiles::if_read();
  for (const SettingSpec& spec : setting_specs()) {
    if (!names_own(line, spec.variable)) continue;
    if (const char* value = std::getenv(spec.variable); is_given(value)) {
      visit(spec.variable, value, "");
    } else if (const SettingsFiles::Line* given = files != nullptr ? files->find(spec) : nullptr) {
      visit(spec.variable, given->value, given->place);
    }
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
  // fi_log_enabled may call the application's logger, so a background thread leaves the question to
  // `write_deferred`.
  if (is_background_thread()) return level != Level::debug || debugging;
  return attached_provider != nullptr &&
         fi_log_enabled(attached_provider, level_for(level), FI_LOG_CORE) != 0;
}

void write(Level level, std::string_view line) noexcept {
  if (!is_enabled(level)) return;
  if (is_background_thread()) return defer(Destination::log, line, level);
  if (level == Level::warn) {
    static std::atomic<uint64_t> warned[1024];
    Warning warning(line);
    if (const char* text = warning.signed_once(warned))
      fi_log(attached_provider, FI_LOG_WARN, FI_LOG_CORE, "keel", 0, "%s\n", text);
    return;
  }
  for (size_t done = 0; done < line.size(); done += kLongestPiece) {
    const std::string_view piece = line.substr(done, kLongestPiece);
    fi_log(attached_provider, level_for(level), FI_LOG_CORE, "keel", 0, "%s%.*s\n",
           done != 0 ? "... " : "", static_cast<int>(piece.size()), piece.data());
  }
}

void tell_user(std::string_view line) noexcept {
  if (attached_provider == nullptr) return;
  if (is_background_thread()) return defer(Destination::user, line);
  Warning warning(line);
  each_setting_in(line, [&](std::string_view name, std::string_view value, std::string_view place) {
    if (line.substr(line.find(name) + name.size()).starts_with('=')) return;
    for (const std::string_view part :
         {std::string_view("; "), name, {"=\""}, value.substr(0, 100), {"\""}})
      warning.append(part);
    if (!place.empty()) warning.append(" in "), warning.append(place);
  });
  static std::atomic<uint64_t> told[256];
  if (const char* text = warning.signed_once(told))
    std::fprintf(stderr, "libfabric provider keel: %s\n", text);
}

void tell_if_set(std::string_view cause) noexcept {
  // On a background thread, getenv would race with the application's setenv.
  if (is_background_thread()) return defer(Destination::user_if_set, cause);
  // Once for each setting, since every lost peer may have a cause of its own that names it.
  static std::atomic<uint64_t> told[64];
  const auto is_news = [](std::string_view name) {
    return Warning(name).signed_once(told) != nullptr;
  };
  constexpr std::string_view kOfPeer = "peer's FI_";
  bool tells = cause.find(kOfPeer) != std::string_view::npos && is_news(kOfPeer);
  each_setting_in(cause, [&](std::string_view name, auto&&...) { tells |= is_news(name); });
  if (tells) tell_user(cause);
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
    for (const auto& [destination, level, text] : lines) {
      if (destination == Destination::log) write(level, text);
      if (destination == Destination::user) tell_user(text);
      if (destination == Destination::user_if_set) tell_if_set(text);
    }
    if (dropped != 0)
      warn(std::to_string(dropped) + " more lines of asynchronous progress were dropped");
  } catch (const std::bad_alloc&) {
    // The next call tries again.
  }
}

}  // namespace keel::log
