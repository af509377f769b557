#include "transport/shm/copy_chooser.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace keel::shm {
namespace {

// A bounce buffer that lay idle has left the caches, and only a whole lap would show its true cost.
// A trial that long is too expensive, so a cold buffer's time is multiplied by this warm-up
// discount. If the buffer is then chosen, its real time counts after one lap.
constexpr float kColdDiscount = 0.66F;
constexpr Nanos kCoolingTime = 2 * kMillisecond;

constexpr size_t kSmallestClassBits = 15;
// A method's first transfer finds the buffers in the caches where another method left them, so each
// trial is a run of two.
constexpr uint32_t kTrialRun = 2;
constexpr uint32_t kMostTransfersPerTrial = 1024;

// Single copy takes the lines of a buffer out of its owner's cache. An application that writes it
// for each message then pays to get the lines back, after the transfer has been timed.
constexpr float kRewriteCost = 1.5F;
constexpr size_t kLargestCached = 2 << 20;

constexpr int32_t kTimedBytes = 3 * kPacketLimit;
// Keeps trials of stagings under 1% of the bytes.
constexpr int32_t kMostBytesPerTrial = 16 << 20;
// In bytes. Outside trials, one full packet in 32 is timed.
constexpr int32_t kSampleInterval = 512 << 10;
// A packet's fixed cost, as so many bytes, which makes packets of different sizes comparable.
constexpr size_t kFixedCost = 1024;
constexpr float kWinningMargin = 0.9F;

// Of the messages that could be offers, a few in each period go the way that is not preferred.
constexpr uint32_t kOfferPeriod = 512;
constexpr uint32_t kOfferTrialStart = 96;
constexpr uint32_t kOfferTrialRun = 4;
// A staging's cost is that of writing plus reading, but two fragments overlap for a quarter of it.
constexpr float kOverlapGain = 4.0F / 3;
// The cost of an offer that was not taken: the writer waited in vain, which is worse than any copy.
constexpr float kMissedOfferCost = 1e6F;

// A link may use its peer's bounce buffer once it has brought three of this many consecutive
// samples.
constexpr uint64_t kTurnsToAdmit = 16;
// An admitted link may be evicted once it has been idle for this long.
constexpr Nanos kEvictionIdleTime = kSecond;

// The median forgives one interrupted packet, and follows a change after two.
float median_of(std::array<float, 3> three) {
  std::sort(three.begin(), three.end());
  return three[1];
}

float per_byte(Nanos elapsed, size_t size) {
  return static_cast<float>(std::max<Nanos>(elapsed, 1)) / static_cast<float>(size);
}

}  // namespace

StagingTrials::Plan StagingTrials::plan(Staging fastest) const {
  if (trial_left_ > 0) return {static_cast<Staging>(on_trial_), trial_left_ <= kTimedBytes};
  return {fastest, until_sample_ <= 0};
}

void StagingTrials::count(uint32_t size, bool admits_trials) {
  const auto bytes = static_cast<int32_t>(size);
  if (trial_left_ > 0) {
    trial_left_ -= bytes;
    return;
  }
  until_sample_ = until_sample_ > 0 ? until_sample_ - bytes : kSampleInterval;
  until_trial_ = std::max(until_trial_ - bytes, 0);
  if (until_trial_ > 0 || !admits_trials) return;
  on_trial_ = (on_trial_ + 1) % kStagings;
  // The ring shows its true cost only once the reader has been round it.
  const bool needs_lap = static_cast<Staging>(on_trial_) == Staging::ring;
  trial_left_ = kTimedBytes + (needs_lap ? static_cast<int32_t>(kDataBytes) : 0);
  until_trial_ = interval_;
  interval_ = std::min(2 * interval_, kMostBytesPerTrial);
}

bool OfferTrials::plan(bool prefers_offers) {
  return prefers_offers != (messages_++ % kOfferPeriod - kOfferTrialStart < kOfferTrialRun);
}

float CopyChooser::LinkState::cost_of(Staging staging) const {
  return median_of(costs_[static_cast<size_t>(staging)]);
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
    if (link.may_bounce_ && link.is_measured(rival) &&
        link.cost_of(rival) < kWinningMargin * link.cost_of(link.staging_))
      link.staging_ = rival;
  }
}

void CopyChooser::record_offer(LinkState& link, size_t size, std::optional<Nanos> elapsed) {
  auto& own = link.offer_costs_;
  const float handicap = size > kEagerFragment * 3 / 2 ? kOverlapGain : 1;
  own = {elapsed ? handicap * per_byte(*elapsed, size + kFixedCost) : kMissedOfferCost, own[0],
         own[1]};
  const float margin = link.prefers_offers_ ? 1 : kWinningMargin;
  link.prefers_offers_ = own.back() != 0 && link.is_measured(link.staging_) &&
                         median_of(own) < margin * link.cost_of(link.staging_);
}

CopyChooser::LinkState* CopyChooser::admit(LinkState& link) {
  const uint64_t third_last = std::exchange(link.turns_, {++turns_, link.turns_[0]})[1];
  if (link.may_bounce_ || third_last == 0 || turns_ - third_last >= kTurnsToAdmit) return nullptr;
  auto* place = std::ranges::find(admitted_, nullptr);
  if (place == admitted_.end())
    place = std::ranges::find_if(admitted_, [&](const LinkState* holder) {
      return link.last_sample_ - holder->last_sample_ > kEvictionIdleTime;
    });
  if (place == admitted_.end()) return nullptr;
  link.may_bounce_ = true;
  LinkState* evicted = std::exchange(*place, &link);
  if (evicted != nullptr) *evicted = {};
  return evicted;
}

void CopyChooser::forget(const LinkState& link) { std::ranges::replace(admitted_, &link, nullptr); }

size_t CopyChooser::index_of(size_t size) {
  const size_t bits = std::max<size_t>(std::bit_width(size), kSmallestClassBits);
  return std::min(bits - kSmallestClassBits, kSizes - 1);
}

CopyChooser::SizeClass& CopyChooser::class_of(size_t size, const CopyPlan& plan) {
  return classes_[index_of(size)].all[Classes::place_of(plan.of)];
}

const CopyChooser::SizeClass& CopyChooser::latest(size_t size) const {
  const Classes& classes = classes_[index_of(size)];
  return classes.all[Classes::place_of(classes.last_message)];
}

CopyMethod CopyChooser::SizeClass::best(size_t methods, bool trusts_pipeline) const {
  auto expected = cost;
  for (size_t method = 1; method < kCopyMethods; ++method) expected[method] *= single_copy_weight;
  if (trusts_pipeline && probation != 0) expected[0] *= kColdDiscount;
  // The pipeline counts as the best until it has been measured, since in a window of messages it
  // finishes last.
  size_t best = 0;
  for (size_t method = 1; method < methods; ++method)
    if (expected[method] != 0 && expected[method] < expected[best]) best = method;
  return static_cast<CopyMethod>(best);
}

CopyMethod CopyChooser::SizeClass::choose(size_t methods) {
  if (chosen < kTrialRun * methods) return static_cast<CopyMethod>(chosen++ / kTrialRun);
  if (const auto rival = std::exchange(on_trial, std::nullopt);
      rival && static_cast<size_t>(*rival) < methods)
    return *rival;
  incumbent = best(methods, true);
  // Restart trials only when the measured best changes, ignoring the warm-up discount. Otherwise a
  // pipeline that stays slow after its warm-up would get another at once.
  if (const CopyMethod fastest = best(methods, false); std::exchange(proven, fastest) != fastest)
    until_trial = interval = kShortestInterval;
  if (--until_trial != 0) return incumbent;
  // Trials grow rare while the fastest method stays the same, until they are two transfers in a
  // thousand.
  until_trial = interval = std::min(2 * interval, kMostTransfersPerTrial);
  const size_t rival = 1 + trials++ % (methods - 1);
  on_trial = static_cast<CopyMethod>((static_cast<size_t>(incumbent) + rival) % methods);
  return *on_trial;
}

CopyPlan CopyChooser::plan(size_t size, CopyCase of, size_t methods) {
  CopyPlan plan{{}, of, clock_.now(), {}};
  plan.method = class_of(size, plan).choose(methods);
  if (of.transfer == Transfer::message) classes_[index_of(size)].last_message = of;
  return plan;
}

void CopyChooser::record_transfer(LinkState& link, const CopyPlan& plan, size_t size) {
  // Transfers from one peer take turns, and waiting for one's turn is no method's fault. But in a
  // split the sink reads its half at once, without waiting for a turn.
  const Nanos end = clock_.now();
  const Nanos start = std::max(*plan.started, std::exchange(link.last_transfer_end_, end));
  const Nanos elapsed = std::max(end - start, plan.half_read.value_or(0) - *plan.started);

  SizeClass& sizes = class_of(size, plan);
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
  const bool costs_later =
      !plan.of.is_repeat && plan.of.transfer != Transfer::rma_read && size <= kLargestCached;
  sizes.single_copy_weight = costs_later ? kRewriteCost : 1;
  const float sample = per_byte(elapsed, size);
  cost = cost == 0 || sample < cost ? sample : cost + (std::min(sample, 2 * cost) - cost) / 8;
}

}  // namespace keel::shm
