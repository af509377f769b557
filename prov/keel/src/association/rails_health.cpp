// Closing the rails that fail, stall, are far slower than the rest, or lie idle.
#include "association/associations.h"
#include "association/outage_report.h"
#include "base/log.h"

namespace keel::association {
namespace {

constexpr Nanos kRailIdleTime = 10 * kSecond;
// A route that fails is left alone for this long, which doubles up to 32 s while it keeps failing.
constexpr Nanos kFirstRoutePause = 250 * kMillisecond;
constexpr uint8_t kMostRouteDoublings = 7;
// A piece is overdue after kPiecePatience plus kPieceSlack times its expected time.
constexpr Nanos kPiecePatience = 100 * kMillisecond;
constexpr Nanos kPieceSlack = 4;
// Caps the expected time: a rate may be far too low if this process did not poll while measuring.
constexpr Nanos kLongestPiece = 100 * kMillisecond;
// The scheduler may spoil one measurement of a rate, but not so many in a row.
constexpr unsigned kSlowChecks = 3;
// Leaving the ordered link costs more than closing a rail, so it must be slow for so many checks.
constexpr unsigned kCrawlingChecks = 5;

}  // namespace

// A route that has worked is retried often while it cannot connect, since attempts delay no read.
void Rails::fail(Rail& rail, const char* cause, bool tells, Nanos time) noexcept {
  Associations& owner = *association_.owner;
  Route& route = routes_[rail.route];
  const bool was_up = rail.link.is_receiving;
  if (was_up && time - route.up_since > kRailIdleTime) route.failures = 0;
  route.next_try = time + (kFirstRoutePause << route.failures);
  if (was_up || !route.is_proven)
    route.failures = std::min<uint8_t>(route.failures + 1, kMostRouteDoublings);
  const auto line = [&] {
    return format("the rail to %s at %s is left out for now, and the others carry on: %s",
                  owner.user.describe(association_).c_str(), route.peer.text().c_str(), cause);
  };
  tells&& was_up ? tell_of(News::rail, line) : log::info(line);
  owner.stats.rails_failed += tells && was_up ? 1 : 0;
  close(rail);
  advance();
}

std::vector<RailRequest> Rails::left_out() const {
  std::vector<RailRequest> unused;
  for (size_t index = 1; index < routes_.size() && demand_ != 0; ++index)
    if (const Route& route = routes_[index];
        route.is_proven && route.failures != 0 &&
        std::ranges::none_of(striper_.rails, [&](const Rail& rail) {
          return rail.route == index && rail.link.state == Link::State::ready;
        }))
      unused.push_back({route.own.ip, route.peer});
  return unused;
}

void Rails::check(Nanos time) noexcept {
  served_.each_link([&](Link& link) { link.check_liveness(time, true); });
  for (Rail& rail : striper_.rails)
    if (rail.link.rail != 0) rail.link.check_liveness(time, !rail.pieces.empty());
  find_stalled(time);
  find_slow(time);
  leave_crawling_link(time);
  if (!striper_.is_idle()) demanded_at_ = time;
  if (time - demanded_at_ < kRailIdleTime) return adjust(time);
  demand_ = 0;
  while (striper_.rails.size() > 1) close(striper_.rails.back());
}

// A peer that does not run serves no rail. So a rail counts as stalled only if the peer has
// answered on the ordered link meanwhile, and the ordered link's own pieces are not stuck.
void Rails::find_stalled(Nanos time) noexcept {
  for (auto each = std::next(striper_.rails.begin()); each != striper_.rails.end();) {
    Rail& rail = *each++;
    std::erase_if(suspects_, [&](const Suspect& old) {
      return old.link == &rail.link && (rail.pieces.empty() || old.busy_since != rail.busy_since);
    });
    if (rail.pieces.empty()) continue;
    const Nanos patience =
        kPiecePatience + kPieceSlack * std::min(striper_.expected_time(rail), kLongestPiece);
    const auto suspect = std::ranges::find(suspects_, &rail.link, &Suspect::link);
    if (suspect != suspects_.end()) {
      const Rail& ordered = striper_.rails.front();
      if (suspect->answered_at && time - *suspect->answered_at > patience &&
          (ordered.pieces.empty() || ordered.busy_since > *suspect->answered_at))
        fail(rail, "it has stalled, or crawls", true, time);
    } else if (time - rail.busy_since > patience) {
      try {
        suspects_.push_back({&rail.link, rail.busy_since});
      } catch (const std::bad_alloc&) {
        continue;
      }
      wants_offer_ = true;
      flush_soon();
    }
  }
}

// A route that has never been near the ordered link's rate is a management network, which is not
// ours to fill. On a crowded host a good route may seem far slower for a while, so a route that has
// once been fast must fall much further.
void Rails::find_slow(Nanos time) noexcept {
  for (size_t index = 1; index < routes_.size(); ++index) {
    Route& route = routes_[index];
    if (!std::exchange(route.has_new_rate, false)) continue;
    const double rate = rate_of(index);
    const bool is_slow = std::min(route.best_rate, rate * kFarSlower) * kFarSlower < rate_of(0);
    route.slow_checks = is_slow ? route.slow_checks + 1 : 0;
    if (route.slow_checks < kSlowChecks) continue;
    const bool has_collapsed = rate * kFarSlower < std::exchange(route.best_rate, 0);
    route.slow_checks = 0;
    for (auto each = striper_.rails.begin(); each != striper_.rails.end();)
      if (Rail& rail = *each++; rail.route == index)
        fail(rail, "it is far slower than the first", has_collapsed, time);
  }
}

// A very slow ordered link's pieces can go elsewhere only when it has ended. So it is cut, and the
// next link is sought on a faster route. Bytes that trickle in show that the peer is running.
void Rails::leave_crawling_link(Nanos time) noexcept {
  const Rail& ordered = striper_.rails.front();
  const uint64_t heard = ordered.link.activity().heard;
  if (ordered.pieces.empty() || crawl_.busy_since != ordered.busy_since)
    crawl_ = {ordered.busy_since, heard};
  if (std::exchange(crawl_.heard, heard) == heard || ++crawl_.checks < kCrawlingChecks ||
      ordered.link.reached_at == Ip())
    return;
  const auto better = std::ranges::find_if(striper_.rails, [&](const Rail& rail) {
    return rail.route != 0 && rail.rate() > kFarSlower * striper_.rate_at(ordered, time);
  });
  if (better == striper_.rails.end()) return;
  association_.history.reached_at = routes_[better->route].peer;
  ordered.link.cut({FI_ETIMEDOUT, "the connection crawled, and another cable did not"});
}

}  // namespace keel::association
