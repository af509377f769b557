// The members and routes that hold a running job back. Each is judged beside the job's others.
#include "info/job/diagnosis.h"

namespace keel::info::job {
namespace {

constexpr double kOutlierFactor = 3;
constexpr double kNotableWait = 0.2;
constexpr double kNotableRoundTrip = 0.5e-3;
constexpr uint64_t kNotableRetransmissions = 10;
constexpr uint64_t kSegmentsPerNotableLoss = 50;
constexpr size_t kMostRoutesNamed = 3;

// Of two middle values, returns the first in `order`.
double median_of(std::vector<double> values, auto order) {
  if (values.empty()) return 0;
  std::ranges::sort(values, order);
  return values[(values.size() - 1) / 2];
}

// The median of `field` over the routes that take `path` between two different hosts.
double usual(const Job& job, fi_keel_path path, double Route::*field, auto order) {
  std::vector<double> values;
  for (const Route& route : job.routes)
    if (route.path == path && route.hosts[0] != route.hosts[1] && route.*field > 0)
      values.push_back(route.*field);
  return median_of(values, order);
}

}  // namespace

// A member is late if it waits far less than most, since the others then wait for it.
void find_late_members(Job& job, std::vector<Finding>& findings) {
  std::vector<double> waits;
  for (const Member& member : job.members)
    if (member.shares) waits.push_back(member.shares->waiting);
  const double typical = median_of(waits, std::greater());
  Indices late;
  double most = 0;
  for (Index each = 0; each < job.members.size() && typical >= kNotableWait; ++each) {
    Member& member = job.members[each];
    member.is_late = member.shares && member.shares->waiting * kOutlierFactor < typical;
    if (!member.is_late) continue;
    late.push_back(each);
    most = std::max(most, member.shares->waiting);
  }
  if (late.empty()) return;
  findings.push_back({"late",
                      "late: " + full_name_of(job, late) +
                          (late.size() == 1 ? " waits " : " wait at most ") + percent_text(most) +
                          " of the time, where most wait " + percent_text(typical),
                      late});
}

void find_slow_routes(Job& job, std::vector<Finding>& findings) {
  size_t count = 0;
  std::map<fi_keel_path, std::pair<double, double>> usuals;
  for (Route& route : job.routes) {
    if (route.hosts[0] == route.hosts[1] || route.state == Status::Route::cut) continue;
    if (!usuals.contains(route.path))
      usuals[route.path] = {usual(job, route.path, &Route::speed, std::greater()),
                            usual(job, route.path, &Route::least_round_trip, std::less())};
    const auto [speed, round_trip] = usuals[route.path];
    if (route.state == Status::Route::left_out) {
      route.slowness = "it has failed or is far slower than the first, so transfers leave it out";
    } else if (route.speed > 0 && route.speed * kOutlierFactor < speed) {
      route.slowness = "a large transfer gets " + bytes_text(route.speed) +
                       "/s, where others get " + bytes_text(speed) + "/s";
    } else if (route.least_round_trip > kOutlierFactor * round_trip + kNotableRoundTrip) {
      route.slowness = "a round trip takes at least " + time_text(route.least_round_trip) +
                       ", where others take " + time_text(round_trip);
    } else if (route.new_retransmissions >= kNotableRetransmissions &&
               route.new_retransmissions * kSegmentsPerNotableLoss > route.new_segments) {
      route.slowness = count_text(static_cast<double>(route.new_retransmissions)) + " of " +
                       count_text(static_cast<double>(route.new_segments)) +
                       " segments were sent again";
    }
    if (!route.slowness.empty() && count++ < kMostRoutesNamed)
      findings.push_back(
          {"slow", "slow: the cable between " + name_of(route) + "; " + route.slowness});
  }
  if (count > kMostRoutesNamed)
    findings.push_back({"slow", format("slow: %zu more cables", count - kMostRoutesNamed)});
}

}  // namespace keel::info::job
