#include <boost/algorithm/string/replace.hpp>

#include "info/job/output.h"

namespace keel::info::job {
namespace {

using Value = std::optional<double>;

Value if_known(bool is_known, auto value) {
  return is_known ? Value(static_cast<double>(value)) : std::nullopt;
}

std::string label(const char* name, std::string value) {
  boost::replace_all(value, "\\", "\\\\");
  boost::replace_all(value, "\"", "\\\"");
  return format("%s=\"%s\"", name, value.c_str());
}

std::string labels_of(const Member& member) {
  return label("rank", std::to_string(member.number)) + "," + label("host", member.host) + "," +
         label("pid", std::to_string(member.pid));
}

std::string labels_of(const Route& route) {
  return label("host", route.hosts[0]) + "," + label("peer_host", route.hosts[1]) + "," +
         label("address", route.ips[0]) + "," + label("peer_address", route.ips[1]) + "," +
         label("path", path_of(route));
}

std::string heading(std::string_view name, const char* help) {
  return format("# HELP keel_%s %s\n# TYPE keel_%s %s\n", name.data(), help, name.data(),
                name.ends_with("_total") ? "counter" : "gauge");
}

// Ranks that are unknown have no labels that tell them apart.
template <class Item>
std::string family(const std::vector<Item>& items, const char* name, const char* help,
                   auto value_of) {
  std::string samples;
  for (const Item& item : items) {
    if constexpr (std::is_same_v<Item, Member>)
      if (item.number < 0) continue;
    if (const Value value = value_of(item))
      samples += format("keel_%s{%s} %.15g\n", name, labels_of(item).c_str(), *value);
  }
  return samples.empty() ? "" : heading(name, help) + samples;
}

std::string member_metrics(const std::vector<Member>& members) {
  std::string text;
  const auto add = [&](const char* name, const char* help, auto value_of) {
    text += family(members, name, help, [&](const Member& member) {
      return member.has_answered() ? Value(value_of(member)) : std::nullopt;
    });
  };
  text += family(members, "rank_up", "Whether the rank has answered.",
                 [](const Member& member) { return if_known(true, member.has_answered()); });
  add("rank_deadlocked", "Whether the rank is in a deadlock, or held up by one.",
      [](const Member& member) { return member.state == State::deadlocked; });
  add("rank_late", "Whether the rank waits far less than most.", std::mem_fn(&Member::is_late));
  add("rank_waiting_ratio", "The share of the last second that the rank spent waiting.",
      [](const Member& member) { return member.shares ? Value(member.shares->waiting) : Value(); });
  add("rank_away_seconds", "The time since the rank last polled.",
      std::mem_fn(&Member::seconds_away));
  add("rank_sent_messages_total", "Messages sent.",
      [](const Member& member) { return member.total.messages_sent; });
  add("rank_received_messages_total", "Messages received.",
      [](const Member& member) { return member.total.messages_received; });
  add("rank_sent_bytes_total", "Bytes of the rank's sends, puts and atomics.",
      [](const Member& member) { return member.total.bytes_sent; });
  add("rank_received_bytes_total", "Bytes of messages to the rank, and of its gets.",
      [](const Member& member) { return member.total.bytes_received; });
  add("rank_rma_operations_total", "Puts, gets and atomics begun.",
      std::mem_fn(&Member::rma_operations));
  add("rank_failed_peers_total", "Peers that have failed.", std::mem_fn(&Member::peers_failed));
  add("rank_survived_outages_total", "Network faults survived.",
      std::mem_fn(&Member::outages_survived));
  return text;
}

std::string route_metrics(const std::vector<Route>& routes) {
  std::string text;
  const auto add = [&](const char* name, const char* help, auto value_of) {
    text += family(routes, name, help, value_of);
  };
  add("route_slow", "Whether the route is far slower than the job's others.",
      [](const Route& route) { return !route.slowness.empty(); });
  // These sums fall when a link ends, so they are no counters.
  add("route_bytes_per_second", "Bytes received in the last second, at both ends.",
      std::mem_fn(&Route::bytes_per_second));
  add("route_round_trip_seconds", "The longest smoothed round trip of its TCP connections.",
      [](const Route& route) { return if_known(route.round_trip > 0, route.round_trip); });
  add("route_retransmissions", "Segments sent again by its present TCP connections.",
      [](const Route& route) { return if_known(route.round_trip > 0, route.retransmissions); });
  add("route_recoveries", "Network faults survived by the pairs that now use it, at both ends.",
      std::mem_fn(&Route::recoveries));
  return text;
}

}  // namespace

std::string as_prometheus(const Job& job) {
  std::map<State, size_t> counts;
  for (const Member& member : job.members) ++counts[member.state];
  std::string text = heading("job_ranks", "The job's ranks in each state.");
  for (int each = 0; each <= static_cast<int>(State::running); ++each) {
    const auto state = static_cast<State>(each);
    text +=
        format("keel_job_ranks{%s} %zu\n", label("state", name_of(state)).c_str(), counts[state]);
  }
  return text + member_metrics(job.members) + route_metrics(job.routes);
}

}  // namespace keel::info::job
