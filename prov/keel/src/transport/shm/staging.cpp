#include "transport/shm/staging.h"

#include <algorithm>
#include <utility>

#include "transport/shm/ring.h"

namespace keel::shm {
namespace {

constexpr int32_t kTimedBytes = 3 * kPacketLimit;
// With these, trials and timing each cost about 1%.
constexpr int32_t kLongestInterval = 16 << 20;
constexpr int32_t kSampleInterval = 512 << 10;
// A packet's fixed cost, as so many bytes, which makes packets of different sizes comparable.
constexpr size_t kFixedCost = 1024;

constexpr Nanos kCoolingTime = 2 * kMillisecond;
constexpr float kWinningMargin = 0.9F;

}  // namespace

StagingTrials::Plan StagingTrials::plan(Staging leader) const {
  if (trial_left_ > 0) return {static_cast<Staging>(on_trial_), trial_left_ <= kTimedBytes};
  return {leader, until_sample_ <= 0};
}

void StagingTrials::count(uint32_t size) {
  const auto bytes = static_cast<int32_t>(size);
  if (trial_left_ > 0) {
    trial_left_ -= bytes;
    return;
  }
  until_sample_ = until_sample_ > 0 ? until_sample_ - bytes : kSampleInterval;
  until_trial_ -= bytes;
  if (until_trial_ > 0) return;
  on_trial_ = (on_trial_ + 1) % kStagings;
  // The ring shows its true cost only once the reader has been round it.
  const bool needs_lap = static_cast<Staging>(on_trial_) == Staging::ring;
  trial_left_ = kTimedBytes + (needs_lap ? static_cast<int32_t>(kDataBytes) : 0);
  until_trial_ = interval_;
  interval_ = std::min(2 * interval_, kLongestInterval);
}

void StagingJudge::record(const Sample& sample) {
  if (sample.taken_at - std::exchange(last_sample_, sample.taken_at) > kCoolingTime ||
      leader_ != Staging::bounce)
    cold_from_ = sample.bounce_bytes;
  float cost = static_cast<float>(std::max<Nanos>(sample.elapsed, 1)) /
               static_cast<float>(sample.size + kFixedCost);
  if (sample.staging == Staging::bounce && sample.bounce_bytes - cold_from_ < kBounceBytes)
    cost *= kColdDiscount;
  auto& own = costs_[static_cast<size_t>(sample.staging)];
  own = {cost, own[0], own[1]};

  for (uint32_t each = 0; each < kStagings; ++each) {
    const auto rival = static_cast<Staging>(each);
    if (costs_[each].back() != 0 && cost_of(rival) < kWinningMargin * cost_of(leader_))
      leader_ = rival;
  }
}

// The median forgives one interrupted packet, and follows a change after two.
float StagingJudge::cost_of(Staging staging) const {
  auto three = costs_[static_cast<size_t>(staging)];
  std::sort(three.begin(), three.end());
  return three[1];
}

}  // namespace keel::shm
