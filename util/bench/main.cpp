// keel-bench: measures libfabric providers, and MPIs, side by side.
#include <getopt.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <list>
#include <sstream>

#include "base/words.h"
#include "bench/child.h"
#include "bench/report.h"
#include "bench/worker.h"
#include "client/installation.h"
#include "client/usage.h"

namespace keel::bench {
namespace {

constexpr const char* kUsage = R"(usage: keel-bench [OPTION...] [SUITE | WORK:SIZE ...]
Suites: quick (the default), table, calls, mpi, crowd, busy, sizes, steps, odd, every, scale, cache,
rails, verbs.
  -p, --provider '[VAR=VALUE ...] NAME'  a contender; by default keel, and shm with CMA on and off
  -l, --launch 'LABEL=COMMAND'           a contender that runs the MPI twin
      --remote 'ssh HOST'                run each provider's second process through this command
  -r, --rounds N                         rounds of which the best counts (default 10)
      --median                           take the median round instead
      --thread-safe                      ask each provider for FI_THREAD_SAFE
      --json                             print JSON
The ratio is the first contender's time over the best of the others'. See keel-bench(1).
)";

// Short, so that all contenders meet the same state of the machine.
constexpr double kRoundNanoseconds = 15e6;
constexpr size_t kMostSteps = 200000;

struct Plan {
  std::vector<Row> rows;
  // The command is empty for a provider.
  std::vector<std::pair<std::string, std::string>> contenders;
  std::string remote;
  size_t rounds = 10;
  bool by_median = false;
  bool is_thread_safe = false;
  bool json = false;
};

// "A=1 B=2 name" becomes the command that starts the first worker, which starts the second.
std::string worker_command(const std::string& contender, const Plan& plan) {
  const std::string& remote = plan.remote;
  std::string command = "env";
  if (plan.is_thread_safe) command += std::string(" ") + kThreadSafeVariable + "=1";
  if (const char* path = std::getenv("FI_PROVIDER_PATH"))
    command += " FI_PROVIDER_PATH=" + shell_quoted(path);
  std::string provider;
  std::istringstream words(contender);
  for (std::string word; words >> word;) {
    if (word.find('=') != std::string::npos) {
      command += " " + shell_quoted(word);
    } else {
      provider = word;
    }
  }
  if (provider.empty()) throw std::runtime_error("\"" + contender + "\" names no provider");
  command += " " + shell_quoted("FI_PROVIDER=" + provider) + " " +
             shell_quoted(client::own_path()) + " --worker " + shell_quoted(provider);
  return command + " " +
         shell_quoted(remote.empty() ? command : remote + " " + shell_quoted(command));
}

class Contender {
 public:
  Contender(std::string label, const std::string& command)
      : label_(std::move(label)), child_(command) {}

  double measure(const Row& row, size_t steps) {
    child_.write(row.work + " " + std::to_string(row.size) + " " + std::to_string(steps));
    while (const std::optional<std::string> line = child_.read()) {
      if (line->starts_with("path ")) path = line->substr(5);
      if (line->starts_with("result ")) return std::stod(line->substr(7));
    }
    throw std::runtime_error(label_ + " failed at " + row.label());
  }

  // Doubles the steps until a round lasts long enough. This warms the contender up, too.
  size_t calibrate(const Row& row) {
    if (row.is_count() || row.is_memory()) return 4;
    if (row.work == "checked" || row.work == "exchange") return 1;
    // These take the median of their steps, each of which is long.
    if (row.is_share() || row.work.starts_with("busy")) return 9;
    size_t steps = 1;
    for (double last = 0; steps < kMostSteps; steps *= 2) {
      // The better of two, so that one interruption does not end the search.
      const double elapsed = std::min(duration_of(row, steps), duration_of(row, steps));
      if (elapsed < 0) break;
      // The difference leaves out what it costs to start.
      if (steps > 1 && (elapsed - last > kRoundNanoseconds / 2 && elapsed > 1.5 * last)) break;
      if (steps > 1 && elapsed > 20 * kRoundNanoseconds) break;
      last = elapsed;
    }
    return steps;
  }

  std::string path;

 private:
  // Negative if the contender cannot do the work.
  double duration_of(const Row& row, size_t steps) {
    const auto start = client::Clock::now();
    if (measure(row, steps) < 0) return -1;
    return std::chrono::duration<double, std::nano>(client::Clock::now() - start).count();
  }

  std::string label_;
  Child child_;
};

Results measure_all(const Plan& plan) {
  Results results{plan.rows, {}, {}, {}, plan.by_median};
  results.rounds.assign(plan.rows.size(), std::vector<std::vector<double>>(plan.contenders.size()));
  std::list<Contender> contenders;
  for (const auto& [label, command] : plan.contenders) {
    contenders.emplace_back(label, command.empty() ? worker_command(label, plan) : command);
    results.contenders.push_back(label);
  }
  std::vector<size_t> steps;
  for (size_t round = 0; round < plan.rounds; ++round) {
    for (size_t r = 0, at = 0; r < plan.rows.size(); ++r) {
      if (isatty(STDERR_FILENO) != 0)
        std::fprintf(stderr, "\r\033[Kround %zu of %zu: %s", round + 1, plan.rounds,
                     plan.rows[r].label().c_str());
      auto figures = results.rounds[r].begin();
      for (Contender& contender : contenders) {
        if (round == 0) steps.push_back(contender.calibrate(plan.rows[r]));
        (figures++)->push_back(contender.measure(plan.rows[r], steps[at++]));
      }
    }
  }
  if (isatty(STDERR_FILENO) != 0) std::fprintf(stderr, "\r\033[K");
  for (const Contender& contender : contenders) results.paths.push_back(contender.path);
  return results;
}

// Returns nothing after printing the usage on request.
std::optional<Plan> parse(int count, char** arguments) {
  static const option kOptions[] = {
      {"provider", required_argument, nullptr, 'p'}, {"launch", required_argument, nullptr, 'l'},
      {"remote", required_argument, nullptr, 'R'},   {"rounds", required_argument, nullptr, 'r'},
      {"median", no_argument, nullptr, 'm'},         {"thread-safe", no_argument, nullptr, 't'},
      {"json", no_argument, nullptr, 'j'},           {"help", no_argument, nullptr, 'h'},
      {"version", no_argument, nullptr, 'V'},        {}};
  Plan plan;
  for (int choice = 0;
       (choice = getopt_long(count, arguments, "p:l:r:h", kOptions, nullptr)) != -1;) {
    const std::string value = optarg != nullptr ? optarg : "";
    if (choice == 'V') client::show_version("keel-bench");
    if (choice == 'h') client::show_help(kUsage);
    if (choice == 'V' || choice == 'h') return std::nullopt;
    if (choice == '?') throw std::runtime_error("see keel-bench --help");
    if (choice == 'p') plan.contenders.emplace_back(value, "");
    if (choice == 'R') plan.remote = value;
    if (choice == 'm') plan.by_median = true;
    if (choice == 't') plan.is_thread_safe = true;
    if (choice == 'j') plan.json = true;
    if (choice == 'r' && (plan.rounds = parse_size(value).value_or(0)) == 0)
      throw std::runtime_error("--rounds takes a number from 1 up, not \"" + value + "\"");
    if (choice == 'l') {
      const size_t mark = value.find('=');
      if (mark == std::string::npos || mark + 1 == value.size())
        throw std::runtime_error("--launch takes LABEL=COMMAND");
      plan.contenders.emplace_back(value.substr(0, mark), value.substr(mark + 1));
    }
  }
  for (int i = optind; i < count; ++i)
    for (const Row& row : rows_of(arguments[i])) plan.rows.push_back(row);
  if (plan.rows.empty()) plan.rows = rows_of("quick");
  const bool compares_verbs =
      !plan.remote.empty() ||
      std::count(arguments + optind, arguments + count, std::string("verbs")) != 0;
  if (plan.contenders.empty() && compares_verbs)
    plan.contenders = {{"FI_KEEL_TRANSPORTS=verbs keel", ""}, {"verbs;ofi_rxm", ""}};
  if (plan.contenders.empty())
    plan.contenders = {{"keel", ""}, {"shm", ""}, {"FI_SHM_DISABLE_CMA=1 shm", ""}};
  return plan;
}

}  // namespace
}  // namespace keel::bench

int main(int argc, char** argv) try {
  using namespace keel::bench;
  std::signal(SIGPIPE, SIG_IGN);
  if (argc >= 3 && std::string(argv[1]) == "--worker") {
    run_worker(argv[2], argc > 3 ? argv[3] : "");
    return 0;
  }
  keel::client::offer_own_provider();
  if (const std::optional<Plan> plan = parse(argc, argv))
    (plan->json ? print_json : print_table)(measure_all(*plan));
  return 0;
} catch (const std::exception& failure) {
  std::fprintf(stderr, "keel-bench: %s\n", failure.what());
  return 1;
}
