#include "transport/shm/copy_chooser.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace keel::shm {
namespace {

// A bounce buffer that lay idle has left the caches, and only a whole lap would show its true
// cost. A trial that long is too dear, so a cold one is trusted to improve by this much, and has
// to prove it in the lead.
constexpr float kColdDiscount = 0.66F;
constexpr Nanos kCoolingTime = 2 * kMillisecond;

constexpr size_t kSmallestClassBits = 15;
// The first round also pays for page faults and cold caches.
constexpr uint32_t kOpeningRounds = 2;
constexpr uint32_t kMostTransfersPerTrial = 1024;

constexpr int32_t kTimedBytes = 3 * kPacketLimit;
// With these, trials of stagings take under 1% of the bytes, and one packet in 32 is timed.
constexpr int32_t kMostBytesPerTrial = 16 << 20;
constexpr int32_t kSampleInterval = 512 << 10;
// A packet's fixed cost, as so many bytes, which makes packets of different sizes comparable.
constexpr size_t kFixedCost = 1024;
constexpr float kWinningMargin = 0.9F;

float per_byte(Nanos elapsed, size_t size) {
  return static_cast<float>(std::max<Nanos>(elapsed, 1)) / static_cast<float>(size);
}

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
  interval_ = std::min(2 * interval_, kMostBytesPerTrial);
}

// The median forgives one interrupted packet, and follows a change after two.
float CopyChooser::LinkState::cost_of(Staging staging) const {
  auto three = costs_[static_cast<size_t>(staging)];
  std::sort(three.begin(), three.end());
  return three[1];
}

void CopyChooser::record_packet(LinkState& link, const PacketSample& sample) const {
  const Nanos time = clock_.now();
  if (time - std::exchange(link.last_sample_, time) > kCoolingTime ||
      link.staging_ != Staging::bounce)
    link.cold_from_ = sample.bounce_bytes;
  float cost = per_byte(sample.elapsed, sample.size + kFixedCost);
  if (sample.staging == Staging::bounce && sample.bounce_bytes - link.cold_from_ < kBounceBytes)
    cost *= kColdDiscount;
  auto& own = link.costs_[static_cast<size_t>(sample.staging)];
  own = {cost, own[0], own[1]};

  for (uint32_t each = 0; each < kStagings; ++each) {
    const auto rival = static_cast<Staging>(each);
    if (link.is_measured(rival) &&
        link.cost_of(rival) < kWinningMargin * link.cost_of(link.staging_))
      link.staging_ = rival;
  }
}

const CopyChooser::SizeClass& CopyChooser::class_of(size_t size, Copier copier) const {
  const auto& classes = classes_[static_cast<size_t>(copier)];
  const size_t bits = std::max<size_t>(std::bit_width(size), kSmallestClassBits);
  return classes[std::min(bits - kSmallestClassBits, classes.size() - 1)];
}

CopyChooser::SizeClass& CopyChooser::class_of(size_t size, Copier copier) {
  return const_cast<SizeClass&>(std::as_const(*this).class_of(size, copier));
}

CopyMethod CopyChooser::SizeClass::best(size_t methods) const {
  auto expected = cost;
  if (probation != 0) expected[0] *= kColdDiscount;
  // The pipeline leads until it has been measured: in a window of messages it finishes last.
  size_t best = 0;
  for (size_t method = 1; method < methods; ++method)
    if (expected[method] != 0 && expected[method] < expected[best]) best = method;
  return static_cast<CopyMethod>(best);
}

CopyMethod CopyChooser::SizeClass::choose(size_t methods) {
  if (chosen < kOpeningRounds * methods) return static_cast<CopyMethod>(chosen++ % methods);
  const CopyMethod leader = best(methods);
  if (std::exchange(incumbent, leader) != leader) until_trial = interval = kShortestInterval;
  if (--until_trial != 0) return leader;
  // Trials grow rare while the leader holds, until they are one transfer in a thousand.
  until_trial = interval = std::min(2 * interval, kMostTransfersPerTrial);
  const size_t rival = 1 + trials++ % (methods - 1);
  return static_cast<CopyMethod>((static_cast<size_t>(leader) + rival) % methods);
}

CopyPlan CopyChooser::plan(size_t size, Copier copier, size_t methods) {
  return {class_of(size, copier).choose(methods), copier, clock_.now(), {}};
}

void CopyChooser::record_transfer(LinkState& link, const CopyPlan& plan, size_t size) {
  // Transfers from one peer take turns, and waiting for one's turn is no method's fault. But a
  // split one does its own half out of turn.
  const Nanos end = clock_.now();
  const Nanos start = std::max(*plan.started, std::exchange(link.last_transfer_end_, end));
  const Nanos elapsed = std::max(end - start, plan.half_read.value_or(0) - *plan.started);

  SizeClass& sizes = class_of(size, plan.copier);
  if (plan.method == CopyMethod::pipelined) {
    // Only the bounce buffer warms up, so a link that has ruled it out expects nothing better.
    const bool may_warm_up = link.staging_ == Staging::bounce || !link.is_measured(Staging::bounce);
    sizes.probation = !may_warm_up ? 0
                      : sizes.incumbent != plan.method
                          ? kBounceBytes
                          : sizes.probation - std::min(sizes.probation, size);
  }
  // Noise only ever adds time, so a better figure is believed at once and a worse one slowly.
  float& cost = sizes.cost[static_cast<size_t>(plan.method)];
  const float sample = per_byte(elapsed, size);
  cost = cost == 0 || sample < cost ? sample : cost + (std::min(sample, 2 * cost) - cost) / 8;
}

}  // namespace keel::shm
