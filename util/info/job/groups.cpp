#include "info/job/groups.h"

#include <cmath>

namespace keel::info::job {
namespace {

constexpr double kNotableShare = 0.05;

bool is_notable(const Member& member) {
  return member.is_late || member.state == State::deadlocked ||
         (member.state >= State::dead && member.state < State::away);
}

std::string condition_of(const Member& member, bool in_detail) {
  std::string text = member.is_late ? "late" : name_of(member.state);
  if (member.state == State::away && in_detail) text += " for " + time_text(member.seconds_away);
  if (member.state > State::waiting || member.awaited.empty()) return text;
  const Operation& first = member.awaited.front();
  const std::optional<inspect::MpiTag> decoded = first.decoded();
  return text + (decoded && decoded->collective != nullptr ? " in " + decoded->name()
                                                           : " " + place_of(first, in_detail));
}

// The members that the group waits for most.
std::string awaited_by(const Job& job, const Indices& group) {
  std::map<Index, double> shares;
  double most = 0;
  for (const Index each : group)
    if (const auto& own = job.members[each].shares)
      for (const auto& [other, share] : own->waiting_for)
        most = std::max(most, shares[other] += share);
  Indices awaited;
  for (const auto& [other, share] : shares)
    if (share >= std::max(most / 2, kNotableShare)) awaited.push_back(other);
  return awaited.empty() ? "-" : ranges_of(job, awaited, 2);
}

Table::Row row_for(const Job& job, const Indices& group) {
  const Member& first = job.members[group.front()];
  std::set<std::string> hosts;
  std::set<std::string> conditions;
  size_t measured = 0;
  std::array<double, 4> sums{};
  for (const Index each : group) {
    const Member& member = job.members[each];
    hosts.insert(member.host);
    conditions.insert(condition_of(member, group.size() == 1));
    if (!member.shares) continue;
    ++measured;
    sums[0] += member.messages_per_second;
    sums[1] += member.sent_per_second;
    sums[2] += member.received_per_second;
    sums[3] += member.shares->waiting;
  }
  const auto mean = [&](size_t column, std::string (*text)(double)) {
    return measured != 0 ? text(sums[column] / static_cast<double>(measured)) : "-";
  };
  return {
      {ranges_of(job, group, 2), hosts.size() > 1 ? format("%zu hosts", hosts.size()) : first.host,
       group.size() == 1 && first.pid != 0 ? std::to_string(first.pid) : "-", mean(0, count_text),
       mean(1, bytes_text), mean(2, bytes_text), mean(3, percent_text), awaited_by(job, group),
       conditions.size() == 1 ? *conditions.begin() : "various"},
      conditions.size() == 1 && is_notable(first)};
}

}  // namespace

std::vector<Indices> group_members(const Job& job, size_t most_groups) {
  std::vector<Indices> groups;
  if (job.members.size() <= most_groups) {
    for (Index each = 0; each < job.members.size(); ++each) groups.push_back({each});
    return groups;
  }
  // Members are alike if their share of waiting rounds to the same half, and their send rate to
  // the same power of ten.
  std::map<std::tuple<std::string, long, long>, Indices> alike;
  for (Index each = 0; each < job.members.size(); ++each) {
    const Member& member = job.members[each];
    alike[{condition_of(member, false), member.shares ? std::lround(2 * member.shares->waiting) : 0,
           std::lround(std::log10(1 + member.sent_per_second))}]
        .push_back(each);
  }
  for (auto& [key, group] : alike) groups.push_back(std::move(group));
  std::ranges::sort(groups, {}, [&](const Indices& group) {
    return std::tuple(!is_notable(job.members[group.front()]), group.size(), group.front());
  });
  for (; groups.size() > most_groups; groups.pop_back()) {
    Indices& rest = groups[groups.size() - 2];
    rest.insert(rest.end(), groups.back().begin(), groups.back().end());
  }
  std::ranges::sort(groups.back());
  return groups;
}

Table member_table(const Job& job, size_t most_rows) {
  Table table{{job.has_ranks ? "RANK" : "PROCESS", "HOST", "PID", "MSG/S", "SENT/S", "RECV/S",
               "WAITS", "FOR", "STATE"},
              {false, false, true, true, true, true, true, false, false}};
  for (const Indices& group : group_members(job, most_rows))
    table.rows.push_back(row_for(job, group));
  return table;
}

Table route_table(const Job& job, size_t most_rows) {
  Table table{{"HOSTS", "ADDRESSES", "PATH", "RATE/S", "RTT", "RETRANS", "RECOVERIES", ""},
              {false, false, false, true, true, true, true, false}};
  const auto is_marked = [](const Route* route) {
    return !route->slowness.empty() || route->state != Status::Route::up;
  };
  std::vector<const Route*> routes;
  routes.reserve(job.routes.size());
  for (const Route& route : job.routes) routes.push_back(&route);
  // While all fit, each keeps its place from one second to the next.
  if (routes.size() > most_rows) {
    std::ranges::stable_sort(routes, std::greater(), [&](const Route* route) {
      return std::tuple(is_marked(route), route->hosts[0] != route->hosts[1],
                        route->bytes_per_second);
    });
    table.omitted = routes.size() - most_rows;
    routes.resize(most_rows);
  }
  for (const Route* route : routes) {
    const auto& [hosts, ips] = std::tie(route->hosts, route->ips);
    const bool is_measured = route->round_trip > 0;
    table.rows.push_back(
        {{hosts[0] == hosts[1] ? hosts[0] : hosts[0] + " " + hosts[1],
          ips[0].empty() ? "-" : ips[0] + " " + ips[1], path_of(*route),
          bytes_text(route->bytes_per_second), is_measured ? time_text(route->round_trip) : "-",
          is_measured ? std::to_string(route->retransmissions) : "-",
          std::to_string(route->recoveries), route->slowness.empty() ? "" : "slow"},
         is_marked(route)});
  }
  return table;
}

}  // namespace keel::info::job
