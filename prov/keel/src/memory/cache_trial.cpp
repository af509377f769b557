#include "memory/cache_trial.h"

#include <sys/mman.h>

#include "base/handles.h"
#include "base/hash.h"

namespace keel::memory {
namespace {

constexpr size_t kRounds = 8;
constexpr size_t kHitsPerRound = 2000;

class NoDevice final : public Registrar {
 public:
  Pinned pin(Range /*range*/, unsigned rights, bool /*is_widened*/) override {
    return {this, rights, 0};
  }
  void unpin(void* /*handle*/) override {}
  size_t pin_budget() const override { return SIZE_MAX; }
};

}  // namespace

CacheTrial try_cache(Registrar* registrar, const Settings& settings, size_t entries) {
  const size_t page = page_size();
  const Mapping memory = Mapping::anonymous(entries * page);
  NoDevice no_device;
  Cache cache(registrar != nullptr ? *registrar : no_device, settings);
  if (!cache.enabled()) return {false, 0, cache.status()};

  // Whole pages side by side would be taken for one array.
  const auto use = [&](size_t entry) {
    if (Registration* found =
            cache.acquire(Range::of(memory.as<std::byte>() + entry * page, 1), kLocalRead))
      cache.release(*found);
  };
  for (size_t entry = 0; entry < entries; ++entry) use(entry);
  Nanos best = INT64_MAX;
  for (size_t round = 0; round < kRounds; ++round) {
    const Nanos start = now();
    for (size_t hit = 0; hit < kHitsPerRound; ++hit)
      use(mix(round * kHitsPerRound + hit) % entries);
    best = std::min(best, now() - start);
  }
  if (cache.counters().mr_hits != kRounds * kHitsPerRound)
    return {
        false, 0,
        format("%zu pages do not stay cached; raise FI_MR_CACHE_MAX_COUNT, FI_MR_CACHE_MAX_SIZE or "
               "the memlock limit (ulimit -l)",
               entries)};

  madvise(memory.as<void>(), page, MADV_DONTNEED);
  use(0);
  if (cache.counters().mr_misses != entries + 1)
    return {false, 0, "a discarded page was still cached; set FI_MR_CACHE_MONITOR=disabled"};
  return {true, static_cast<double>(best) / kHitsPerRound, cache.status()};
}

}  // namespace keel::memory
