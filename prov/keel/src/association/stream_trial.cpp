#include "association/stream_trial.h"

#include <algorithm>
#include <utility>

namespace keel::association {
namespace {

// Longer than a scheduler's slice, and than the burst that a rate limit allows.
constexpr Nanos kShortestTurn = 8 * kMillisecond;
constexpr unsigned kRounds = 3;
constexpr double kLeastGain = 1.12;
// The pause doubles up to four minutes, so that trials cost a long job nothing.
constexpr Nanos kFirstTrialPause = kSecond;
constexpr unsigned kMostTrialDoublings = 8;

}  // namespace

void StreamTrial::consider(Nanos time, unsigned most) {
  if (is_on() || time < next_) return;
  const bool halves = kept_ > 1 && (tries_half_ || kept_ >= most);
  if (!halves && kept_ >= most) return;
  fewer_ = halves ? (kept_ + 1) / 2 : kept_;
  more_ = halves ? kept_ : std::min(2 * kept_, most);
  tries_half_ = halves;
  most_ = most;
  turn_ = 0;
}

void StreamTrial::record(unsigned streams, size_t bytes, Nanos elapsed, Nanos time) {
  if (!is_on() || streams != in_use()) return;
  bytes_ += bytes;
  elapsed_ += elapsed;
  if (elapsed_ < kShortestTurn) return;
  const double rate = static_cast<double>(std::exchange(bytes_, 0)) /
                      static_cast<double>(std::exchange(elapsed_, 0));
  if (turn_ % 2 == 1) {
    rate_of_fewer_ = rate;
  } else if (turn_ != 0 && rate < kLeastGain * rate_of_fewer_) {
    return end(false, time);
  }
  if (++turn_ > 2 * kRounds) end(true, time);
}

// After a gain the next doubling follows at once. Otherwise trials of half and of double alternate.
void StreamTrial::end(bool has_more_won, Nanos time) {
  const unsigned before = std::exchange(kept_, has_more_won ? more_ : fewer_);
  const bool goes_on = kept_ > before && kept_ < most_;
  if (kept_ != before) doublings_ = 0;
  tries_half_ = kept_ == before && !tries_half_;
  next_ = goes_on ? time : time + (kFirstTrialPause << doublings_);
  if (kept_ == before) doublings_ = std::min(doublings_ + 1, kMostTrialDoublings);
  more_ = 0;
}

}  // namespace keel::association
