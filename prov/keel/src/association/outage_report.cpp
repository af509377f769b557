#include "association/outage_report.h"

#include <atomic>
#include <cinttypes>

#include "base/error.h"

namespace keel::association {
namespace {

constexpr unsigned kPromptLines = 2;
constexpr Nanos kFirstLineInterval = 3600 * kSecond;

// The workers of all threads update these without a lock. A race can only print an extra line.
struct Tally {
  std::atomic<unsigned> lines{0};
  std::atomic<Nanos> last_line{0};
};
Tally tallies[static_cast<size_t>(News::rail) + 1];
std::atomic<uint64_t> outage_count{0};
std::atomic<Nanos> longest_outage{0};

}  // namespace

bool is_time_for(News news) noexcept {
  Tally& tally = tallies[static_cast<size_t>(news)];
  const unsigned lines = tally.lines;
  if (lines >= kPromptLines && coarse_now() - tally.last_line < kFirstLineInterval
                                                                    << (lines - kPromptLines))
    return false;
  ++tally.lines;
  tally.last_line = coarse_now();
  return true;
}

void note_outage(Nanos length) noexcept {
  ++outage_count;
  if (length > longest_outage) longest_outage = length;
}

void summarize_outages() noexcept {
  if (const uint64_t count = outage_count.exchange(0))
    log::tell_user(Error::formatted(FI_EOTHER,
                                    "network faults survived: %" PRIu64
                                    ", the longest of %.3g s. Check the cables and "
                                    "switches; FI_LOG_LEVEL=warn lists the faults",
                                    count,
                                    static_cast<double>(longest_outage.exchange(0)) / kSecond)
                       .what());
}

}  // namespace keel::association
