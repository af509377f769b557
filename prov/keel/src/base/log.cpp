#include "base/log.h"

#include <rdma/providers/fi_log.h>

#include <atomic>
#include <cstdio>

#include "base/hash.h"

namespace keel::log {
namespace {

// libfabric cuts a line at 1 KiB, its own prefix included.
constexpr size_t kLongestPiece = 800;

const fi_provider* attached_provider = nullptr;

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
  return attached_provider != nullptr &&
         fi_log_enabled(attached_provider, level_for(level), FI_LOG_CORE) != 0;
}

void write(Level level, std::string_view line) noexcept {
  if (!is_enabled(level)) return;
  for (size_t done = 0; done < line.size(); done += kLongestPiece) {
    const std::string_view piece = line.substr(done, kLongestPiece);
    fi_log(attached_provider, level_for(level), FI_LOG_CORE, "keel", 0, "%s%.*s\n",
           done != 0 ? "... " : "", static_cast<int>(piece.size()), piece.data());
  }
}

void tell_user(std::string_view line) noexcept {
  if (attached_provider == nullptr) return;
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

}  // namespace keel::log
