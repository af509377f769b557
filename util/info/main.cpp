// keel-info: will keel be fast here, and if not, what should change?
#include <getopt.h>

#include <algorithm>
#include <climits>
#include <cstdio>
#include <set>

#include "base/error.h"
#include "base/words.h"
#include "client/installation.h"
#include "client/usage.h"
#include "info/inspect.h"
#include "info/job/show.h"
#include "info/survey.h"

namespace keel::info {
namespace {

constexpr const char* kUsage = R"(usage: keel-info [--json] [--peer PID]
       keel-info [--json] --inspect PID|all
       keel-info --job [PID] [--watch | --json | --prometheus | --html FILE]
Tries keel on this machine, and gives a remedy for each problem.
  --peer PID     also say which path would reach that process, and why
  --inspect PID  instead, show what that running process, or all of them, holds and waits for
  --job [PID]    instead, show who waits for whom in that process's job, or this user's, on all hosts
  --watch        keep that up to date, each second
  --json         print JSON
  --prometheus   print the job's metrics for node_exporter
  --html FILE    also write a page with the job's traffic and waits
The exit status is 0 if keel is usable, or all have answered and none is deadlocked; 1 if not; and
2 for a bad argument. See keel-info(1).
)";

std::string text_of(const Json& value, const char* if_null = "-") {
  return value.is_null() ? if_null : value.is_string() ? value.get<std::string>() : value.dump();
}

void line(const char* label, const std::string& text) {
  std::printf("%-20s%s\n", label, text.c_str());
}

// keel-check reads this, to pair the cables of two hosts.
std::string place_of(const Json& interface) {
  return text_of(interface["interface"]) + " " + text_of(interface["address"]) +
         (interface["subnet"].is_null() ? "" : " in " + text_of(interface["subnet"]));
}

void print_ports(const Json& ports) {
  if (ports.empty()) line("RDMA ports", "none");
  for (const Json& port : ports) {
    std::string text = text_of(port["device"]) + ":" + text_of(port["port"]);
    if (!text_of(port["interface"]).empty()) text += " " + place_of(port);
    if (!text_of(port["gid"]).empty())
      text += format(", GID %s, %s %g Gb/s", text_of(port["gid"]).c_str(),
                     text_of(port["link_layer"]).c_str(), port["gigabits"].get<double>());
    if (!text_of(port["problem"]).empty()) text += " - " + text_of(port["problem"]);
    line("RDMA port", text + (port["chosen"].get<bool>() ? " (chosen)"
                              : port["rail"].get<bool>() ? " (a rail)"
                                                         : ""));
    if (!port["pci"].is_null())
      line("  device", text_of(port["driver"]) + ", firmware " + text_of(port["firmware"]) +
                           ", PCI " + text_of(port["pci"]) + ", NUMA node " +
                           text_of(port["numa_node"], "unknown"));
    std::string limits = "mtu=" + text_of(port["mtu"]);
    for (const auto& [name, value] : port["limits"].items())
      limits += " " + name + "=" + text_of(value);
    if (port["chosen"].get<bool>()) line("  limits", limits);
  }
}

// Every host has loopback and link-local addresses, so the list leaves them out.
void print_interfaces(const Json& interfaces) {
  std::set<std::string> rails;
  for (const Json& each : interfaces)
    if (each["rail"].get<bool>()) rails.insert(text_of(each["interface"]));
  const bool has_rails = rails.size() > 1;
  for (const Json& each : interfaces) {
    const std::string problem = text_of(each["problem"]);
    const bool is_offered = each["offered"].get<bool>();
    if (is_offered || problem.empty() || problem == "it is down")
      line("TCP interface", place_of(each) +
                                (is_offered        ? " (offered to peers)"
                                 : problem.empty() ? ""
                                                   : " - " + problem) +
                                (has_rails && each["rail"].get<bool>() ? " (a rail)" : ""));
  }
}

void print_trials(const Json& survey) {
  if (survey.contains("cache")) {
    const Json& cache = survey["cache"];
    line("registration cache",
         !cache["on"].get<bool>()
             ? "off"
             : "on: " + text_of(cache["status"]) + ", a hit takes " + text_of(cache["hit_ns"]) +
                   " ns" +
                   (cache["tried_on_device"].get<bool>() ? "" : " (tried without a device)"));
  }
  if (survey.contains("async_progress")) {
    const Json& progress = survey["async_progress"];
    line("async progress",
         (progress["on"].get<bool>() ? "on: " : "off: ") + text_of(progress["status"]));
  }
  if (!survey.contains("local_path")) return;
  line("within this node",
       text_of(survey["local_path"]["path"]) + ": " + text_of(survey["local_path"]["reason"]));
  if (survey.contains("staging")) line("  staging", text_of(survey["staging"]));
  for (const Json& choice : survey["copy_choices"]) {
    std::string times;
    for (const auto& [method, time] : choice["ns"].items())
      if (!time.is_null())
        times += format("%s%s %.1f us", times.empty() ? " (" : ", ", method.c_str(),
                        time.get<double>() / 1000);
    line(format("  copy of %zu KiB", choice["bytes"].get<size_t>() >> 10).c_str(),
         text_of(choice["method"]) + times + (times.empty() ? "" : ")"));
  }
}

void print_text(const Json& survey) {
  line("keel", text_of(survey["version"]) + ", " + text_of(survey["provider"], "not loaded"));
  line("libfabric", text_of(survey["libfabric"]));
  if (survey.contains("ports")) print_ports(survey["ports"]);
  if (survey.contains("interfaces")) print_interfaces(survey["interfaces"]);
  if (survey.contains("remote_path")) line("to other nodes", text_of(survey["remote_path"]));
  line("memlock limit", text_of(survey["memlock_bytes"], "unlimited"));
  print_trials(survey);
  std::string namespaces;
  for (const auto& [kind, inode] : survey["namespaces"].items())
    namespaces += kind + ":" + text_of(inode) + " ";
  line("namespaces", namespaces.substr(0, namespaces.size() - 1));
  line("Yama ptrace_scope", text_of(survey["yama_ptrace_scope"], "no Yama"));
  line("seccomp filter", survey["seccomp_filter"].get<bool>() ? "yes" : "no");
  if (survey.contains("peer"))
    line(("peer " + text_of(survey["peer"]["pid"])).c_str(),
         text_of(survey["peer"]["path"]) + ": " + text_of(survey["peer"]["reason"]));
  std::string files;
  for (const Json& path : survey["settings_files"])
    files += (files.empty() ? "" : ", ") + text_of(path);
  line("settings files", files);
  std::printf("\n");
  for (const Json& setting : survey["settings"])
    std::printf("%-25s%s (%s)\n", text_of(setting["name"]).c_str(),
                text_of(setting["value"]).c_str(), text_of(setting["source"]).c_str());
  for (const Json& problem : survey["problems"])
    std::printf("\nproblem: %s\n remedy: %s\n", text_of(problem["problem"]).c_str(),
                text_of(problem["remedy"]).c_str());
  std::printf("\nkeel is %s here.\n", survey["usable"].get<bool>() ? "usable" : "NOT usable");
}

pid_t pid_in(const char* text, const char* rule) {
  const size_t pid = parse_size(text).value_or(0);
  if (pid == 0 || pid > INT_MAX) throw Error(FI_EINVAL, format("%s, not \"%s\"", rule, text));
  return static_cast<pid_t>(pid);
}

int show_inspection(pid_t pid, bool json) {
  const Json processes = inspect(pid);
  if (json) {
    std::puts(Json{{"processes", processes}}.dump(2, ' ', true).c_str());
  } else {
    print_inspection(processes);
  }
  const auto has_problem = [](const Json& each) { return each.contains("problem"); };
  return processes.empty() || std::any_of(processes.begin(), processes.end(), has_problem) ? 1 : 0;
}

int run(int count, char** arguments) {
  static const option kOptions[] = {
      {"json", no_argument, nullptr, 'j'},          {"peer", required_argument, nullptr, 'p'},
      {"inspect", required_argument, nullptr, 'i'}, {"job", optional_argument, nullptr, 'J'},
      {"watch", no_argument, nullptr, 'w'},         {"prometheus", no_argument, nullptr, 'P'},
      {"html", required_argument, nullptr, 'H'},    {"help", no_argument, nullptr, 'h'},
      {"version", no_argument, nullptr, 'V'},       {}};
  constexpr const char* kJobRule = "--job takes a PID";
  bool json = false;
  bool is_job = false;
  pid_t peer = 0;
  std::optional<pid_t> inspected;
  job::Request job;
  for (int choice = 0; (choice = getopt_long(count, arguments, "h", kOptions, nullptr)) != -1;) {
    if (choice == 'V') return client::show_version("keel-info");
    if (choice == 'h') return client::show_help(kUsage);
    if (choice == '?') return client::refuse_arguments(kUsage);
    if (choice == 'j') json = job.json = true;
    if (choice == 'p') peer = pid_in(optarg, "--peer takes a PID");
    if (choice == 'i')
      inspected = lowered(optarg) == "all" ? 0 : pid_in(optarg, "--inspect takes a PID or all");
    if (choice == 'J') is_job = true;
    if (choice == 'J' && optarg != nullptr) job.pid = pid_in(optarg, kJobRule);
    if (choice == 'w') is_job = job.watches = true;
    if (choice == 'P') is_job = job.prometheus = true;
    if (choice == 'H') is_job = true, job.html_file = optarg;
  }
  if (is_job && job.pid == 0 && optind != count) job.pid = pid_in(arguments[optind++], kJobRule);
  if (optind != count || is_job + inspected.has_value() + (peer != 0) > 1)
    return client::refuse_arguments(kUsage);
  if (is_job) return job::show(job);
  if (inspected) return show_inspection(*inspected, json);
  client::offer_own_provider();
  const Json found = survey(peer);
  if (json) {
    std::puts(found.dump(2, ' ', false, Json::error_handler_t::replace).c_str());
  } else {
    print_text(found);
  }
  return found["usable"].get<bool>() ? 0 : 1;
}

}  // namespace
}  // namespace keel::info

int main(int argc, char** argv) try {
  return keel::info::run(argc, argv);
} catch (const std::exception& failure) {
  std::fprintf(stderr, "keel-info: %s\n", failure.what());
  return 2;
}
