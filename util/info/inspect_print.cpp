// An inspection as text.
#include <cstdio>

#include "info/inspect.h"

namespace keel::info {
namespace {

// A JSON string in ASCII has every control character escaped.
std::string harmless(const Json& value) {
  const std::string text = value.dump(-1, ' ', true, Json::error_handler_t::replace);
  return value.is_string() ? text.substr(1, text.size() - 2) : value.is_null() ? "-" : text;
}

const Json& part_of(const Json& object, const char* name) {
  static const Json absent;
  return object.contains(name) ? object[name] : absent;
}

void print_list(const char* title, const Json& list) {
  const Json& entries = part_of(list, "entries");
  const Json& count = part_of(list, "count");
  std::printf("  %s: %s", title, harmless(count).c_str());
  if (list.contains("bytes") && count != 0)
    std::printf(", %s bytes", harmless(list["bytes"]).c_str());
  std::printf("\n");
  for (const Json& entry : entries) {
    std::string line = "   ";
    for (const auto& [name, value] : entry.items())
      if (!value.is_null())
        line += (line.size() > 3 ? ", " : " ") + (name == "peer" ? "" : harmless(name) + " ") +
                harmless(value);
    std::puts(line.c_str());
  }
  if (count == entries.size()) return;
  std::string line = "    and more";
  for (const Json& each : part_of(list, "by_peer"))
    line += "; " + harmless(part_of(each, "count")) + " for " + harmless(part_of(each, "peer"));
  std::puts(line.c_str());
}

void print_endpoint(const Json& pid, const Json& snapshot) {
  const Json& rank = part_of(snapshot, "rank");
  std::printf("host=%s pid=%s%s endpoint %s\n", harmless(part_of(snapshot, "host")).c_str(),
              harmless(pid).c_str(), rank.is_null() ? "" : (" rank=" + harmless(rank)).c_str(),
              harmless(part_of(snapshot, "address")).c_str());
  for (const Json& cause : part_of(snapshot, "causes"))
    std::printf("  likely cause: %s\n", harmless(cause).c_str());
  print_list("posted receives", part_of(snapshot, "posted"));
  print_list("unexpected messages", part_of(snapshot, "unexpected"));
  print_list("pending operations", part_of(snapshot, "pending"));
  print_list("peers", part_of(snapshot, "peers"));
  print_list("rails", part_of(snapshot, "rails"));
  std::string counters;
  for (const auto& [name, value] : part_of(snapshot, "counters").items())
    if (value != 0) counters += " " + harmless(name) + "=" + harmless(value);
  std::printf("  counters:%s\n", counters.empty() ? " all 0" : counters.c_str());
}

}  // namespace

void print_inspection(const Json& processes) {
  if (processes.empty()) std::puts("no process of this user has a keel endpoint");
  for (const Json& process : processes) {
    for (const Json& snapshot : process["endpoints"]) print_endpoint(process["pid"], snapshot);
    if (process.contains("problem"))
      std::printf("pid=%s: %s\n", harmless(process["pid"]).c_str(),
                  harmless(process["problem"]).c_str());
  }
}

}  // namespace keel::info
