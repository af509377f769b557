#include "info/job/phrases.h"

#include <cinttypes>

#include "base/path_name.h"

namespace keel::info::job {
namespace {

std::string scaled(double value, const char* unit) {
  constexpr const char* kPrefixes[] = {"", "k", "M", "G", "T", "P"};
  size_t step = 0;
  for (; value >= 999.5 && step + 1 < std::size(kPrefixes); ++step) value /= 1000;
  const std::string suffix = std::string(kPrefixes[step]) + unit;
  return format(step == 0 ? "%.0f" : "%.3g", value) + (suffix.empty() ? "" : " " + suffix);
}

}  // namespace

std::string ranges_of(const std::vector<int>& numbers, size_t most_ranges) {
  std::string text;
  for (size_t first = 0, last = 0; first < numbers.size(); first = ++last) {
    if (most_ranges-- == 0) return text + format(" and %zu more", numbers.size() - first);
    while (last + 1 < numbers.size() && numbers[last + 1] - 1 == numbers[last]) ++last;
    text += format(first == 0 ? "%d" : ", %d", numbers[first]);
    if (last != first) text += format("-%d", numbers[last]);
  }
  return text;
}

std::string ranges_of(const Job& job, const Indices& members, size_t most_ranges) {
  std::vector<int> numbers;
  for (const Index each : members)
    if (job.members[each].number >= 0) numbers.push_back(job.members[each].number);
  const size_t unknown = members.size() - numbers.size();
  return ranges_of(numbers, most_ranges) +
         (unknown == 0 ? ""
                       : format(numbers.empty() ? "%zu unknown" : " and %zu unknown", unknown));
}

std::string name_of(const Job& job, const Indices& members) {
  const bool is_one = members.size() == 1;
  if (job.members[members.front()].number < 0)
    return is_one ? "an unknown rank" : format("%zu unknown ranks", members.size());
  return (job.has_ranks ? (is_one ? "rank " : "ranks ") : (is_one ? "process " : "processes ")) +
         ranges_of(job, members);
}

std::string full_name_of(const Job& job, const Indices& members) {
  const Member& first = job.members[members.front()];
  std::set<std::string> hosts;
  for (const Index each : members) hosts.insert(job.members[each].host);
  return name_of(job, members) + " (" +
         (hosts.size() > 1 ? format("on %zu hosts", hosts.size()) : first.host) +
         (members.size() == 1 && first.pid != 0 ? format(", pid %d)", first.pid) : ")");
}

std::string name_of(const Route& route) {
  return route.hosts[0] + " and " + route.hosts[1] +
         (route.ips[0].empty() ? "" : " (" + route.ips[0] + ", " + route.ips[1] + ")");
}

std::string path_of(const Route& route) {
  return route.state == Status::Route::up    ? path_name(route.path)
         : route.state == Status::Route::cut ? "cut"
                                             : "left out";
}

std::string tag_of(const Operation& operation) {
  if (const auto decoded = operation.decoded()) return decoded->name();
  return operation.has_tag ? format("tag 0x%" PRIx64, operation.tag) : "no tag";
}

std::string place_of(const Operation& operation, bool with_tag) {
  if (operation.kind == Status::Operation::transfer) return "in a transfer";
  const std::optional<inspect::MpiTag> decoded = operation.decoded();
  if (decoded && decoded->collective != nullptr) return "in a collective";
  return (decoded && decoded->is_acknowledgement      ? "in a synchronous send"
          : operation.kind == Status::Operation::send ? "in a send"
                                                      : "in a receive") +
         (with_tag && operation.has_tag ? " with " + tag_of(operation) : "");
}

std::string count_text(double count) { return scaled(count, ""); }
std::string bytes_text(double bytes) { return scaled(bytes, "B"); }

std::string time_text(double seconds) {
  return seconds >= 9.95     ? format("%.0f s", seconds)
         : seconds >= 0.9995 ? format("%.1f s", seconds)
         : seconds >= 0.001  ? format("%.3g ms", seconds * 1e3)
                             : format("%.0f us", seconds * 1e6);
}

std::string percent_text(double share) { return format("%.0f%%", 100 * share); }

}  // namespace keel::info::job
