#include "proto/copy_planner.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "transport/shm/ring.h"

namespace keel::proto {
namespace {

constexpr size_t kSmallestClassBits = 15;
// The first round also pays for page faults and cold caches.
constexpr uint32_t kOpeningRounds = 2;
constexpr uint32_t kLongestInterval = 1024;

}  // namespace

const CopyPlanner::SizeClass& CopyPlanner::class_of(size_t size) const {
  const size_t bits = std::max<size_t>(std::bit_width(size), kSmallestClassBits);
  return classes_[std::min(bits - kSmallestClassBits, classes_.size() - 1)];
}

CopyPlanner::SizeClass& CopyPlanner::class_of(size_t size) {
  return const_cast<SizeClass&>(std::as_const(*this).class_of(size));
}

CopyMethod CopyPlanner::best(size_t size, size_t methods) const {
  auto cost = class_of(size).cost;
  if (class_of(size).pipelined_run < shm::kBounceBytes) cost[0] *= shm::kColdDiscount;
  // The pipeline leads until it has been measured: in a window of messages it finishes last.
  size_t best = 0;
  for (size_t method = 1; method < methods; ++method)
    if (cost[method] != 0 && cost[method] < cost[best]) best = method;
  return static_cast<CopyMethod>(best);
}

CopyMethod CopyPlanner::choose(size_t size, size_t methods) {
  if (methods == 1) return CopyMethod::pipelined;
  SizeClass& sizes = class_of(size);
  if (sizes.chosen < kOpeningRounds * methods)
    return static_cast<CopyMethod>(sizes.chosen++ % methods);

  const CopyMethod leader = best(size, methods);
  if (std::exchange(sizes.incumbent, leader) != leader)
    sizes.until_trial = sizes.interval = kShortestInterval;
  if (--sizes.until_trial != 0) return leader;
  // Trials grow rare while the leader holds, so that in the end they cost about 0.2%.
  sizes.until_trial = sizes.interval = std::min(2 * sizes.interval, kLongestInterval);
  const size_t rival = 1 + sizes.trials++ % (methods - 1);
  return static_cast<CopyMethod>((static_cast<size_t>(leader) + rival) % methods);
}

// Noise only ever adds time, so a better figure is believed at once and a worse one slowly.
void CopyPlanner::record(size_t size, CopyMethod method, Nanos elapsed) {
  SizeClass& sizes = class_of(size);
  // Its trials find the bounce buffer cold, and are judged leniently until it has led for a lap.
  if (method == CopyMethod::pipelined)
    sizes.pipelined_run = sizes.incumbent == method ? sizes.pipelined_run + size : 0;
  float& cost = sizes.cost[static_cast<size_t>(method)];
  const float sample = static_cast<float>(std::max<Nanos>(elapsed, 1)) / static_cast<float>(size);
  cost = cost == 0 || sample < cost ? sample : cost + (std::min(sample, 2 * cost) - cost) / 8;
}

}  // namespace keel::proto
