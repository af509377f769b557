// keel-stale-check: does a provider's registration cache ever move the bytes of old pages?
#include <getopt.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <deque>
#include <future>
#include <thread>

#include "base/words.h"
#include "client/installation.h"
#include "client/job.h"
#include "client/pattern.h"
#include "client/usage.h"
#include "stale/changes.h"

namespace keel::stale {
namespace {

using namespace client;

constexpr const char* kUsage = R"(usage: keel-stale-check [OPTION...] PROVIDER [CASE...]
Changes the pages behind a buffer in every known way, and checks what the provider then moves.
  --size BYTES       of each buffer (default 512 KiB)
  --rounds N         for each case and role (default 4)
  --partner VAR=VAL  a setting for the second process only, such as its device
  --keel-monitor     have libfabric's own cache use keel's monitor
  --list             print the names of the cases
The exit status is 1 if wrong bytes arrived, and 2 on any other failure. See keel-stale-check(1).
)";
constexpr size_t kThreads = 8;
constexpr size_t kThreadRoundsPerRound = 8;
// For 250 ms after keel has refused to cache a buffer, it copies whatever is at that address.
constexpr std::chrono::milliseconds kRefusalsExpire{300};

struct Plan {
  Options options;
  size_t size = 512 << 10;
  size_t rounds = 4;
  std::vector<std::string> cases;
  std::vector<std::string> partner_settings;
  bool imports_monitor = false;

  bool wants(const std::string& name) const {
    return cases.empty() || std::find(cases.begin(), cases.end(), name) != cases.end();
  }
};

// What the first process's buffer does; the second process always uses one steady buffer.
enum Role : uint64_t { kSends, kReceives, kIsRead, kIsWritten, kWrites, kReads, kRoles, kEnd };

struct Order {
  uint64_t role;
  uint64_t seed;
};

// Carries out one order on either side. Returns false if this side got wrong bytes.
bool play(Endpoint& endpoint, std::byte* data, size_t size, uint64_t seed, Role role,
          bool fills = true) {
  const bool is_source = role == kSends || role == kIsRead || role == kWrites;
  if (fills) fill_pattern(data, size, is_source ? seed : ~seed);
  Window window{};
  Request request;
  if (role == kSends) {
    endpoint.send_now(0, data, size, 1);
  } else if (role == kReceives) {
    endpoint.receive_now(0, data, size, 1);
  } else if (role == kIsRead || role == kIsWritten) {
    const auto region = endpoint.open_region(data, size, FI_REMOTE_READ | FI_REMOTE_WRITE, window);
    endpoint.send_now(0, &window, sizeof window, 2);
    endpoint.receive_now(0, &window, sizeof window, 2);
  } else {
    endpoint.receive_now(0, &window, sizeof window, 2);
    role == kWrites ? endpoint.write(0, data, size, window, request)
                    : endpoint.read(0, data, size, window, request);
    endpoint.wait(request);
    endpoint.send_now(0, &window, sizeof window, 2);
  }
  return is_source || has_pattern(data, size, seed);
}

void serve(Endpoint& endpoint, size_t size) {
  constexpr Role kOpposite[] = {kReceives, kSends, kReads, kWrites, kIsWritten, kIsRead};
  std::vector<std::byte> steady(size);
  for (Order order{};;) {
    endpoint.receive_now(0, &order, sizeof order);
    if (order.role >= kRoles) return;
    const bool right = play(endpoint, steady.data(), size, order.seed, kOpposite[order.role]);
    endpoint.send_now(0, &right, sizeof right);
  }
}

bool transfer(Endpoint& endpoint, std::byte* data, size_t size, Role role, bool fills = true) {
  static std::atomic<uint64_t> next_seed{0};
  const Order order{role, ++next_seed};
  endpoint.send_now(0, &order, sizeof order);
  const bool right = play(endpoint, data, size, order.seed, role, fills);
  bool right_there = false;
  endpoint.receive_now(0, &right_there, sizeof right_there);
  return right && right_there;
}

class Examiner {
 public:
  Examiner(const Plan& plan, Rank& rank, std::deque<Endpoint>& endpoints)
      : plan_(plan), rank_(rank), endpoints_(endpoints) {}

  // Returns how many transfers were wrong.
  size_t run() {
    std::printf("%-26s%8s%11s%s\n", "case", "wrong", "transfers",
                is_keel_ ? "    hits  misses  copied  expected" : "");
    for (const Change& change : changes())
      if (plan_.wants(change.name))
        report(change.name, change.cacheable, [&] { return try_change(change); });
    if (plan_.wants("threads"))
      report("threads", true, [&] {
        churn();
        return true;
      });
    return all_wrong_;
  }

 private:
  // Twice, so that the second is a hit, and the next change finds the buffer cached.
  void use(Endpoint& endpoint, std::byte* data, Role role) {
    for (int time = 0; time < 2; ++time, ++transfers_)
      wrong_ += transfer(endpoint, data, plan_.size, role) ? 0 : 1;
  }

  bool try_change(const Change& change) {
    uint64_t round = 0;
    return change.run(
        {plan_.size, plan_.rounds * kRoles,
         [&](std::byte* data) {
           use(endpoints_[0], data, static_cast<Role>(round++ / plan_.rounds));
         },
         [&](std::byte* data) { transfer(endpoints_[0], data, plan_.size, kSends, false); }});
  }

  void churn() {
    // The other side's threads have been sleeping, to leave the cores to the other cases.
    rank_.reach(1);
    std::vector<std::future<void>> threads;
    for (Endpoint& endpoint : endpoints_) {
      threads.push_back(std::async(std::launch::async, [&] {
        for (size_t round = 0; round < plan_.rounds * kThreadRoundsPerRound; ++round) {
          void* data =
              mmap(nullptr, plan_.size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
          if (data == MAP_FAILED) throw std::bad_alloc();
          use(endpoint, static_cast<std::byte*>(data), round % 2 == 0 ? kSends : kReceives);
          munmap(data, plan_.size);
        }
      }));
    }
    for (auto& thread : threads) thread.get();
  }

  void report(const char* name, bool cacheable, const std::function<bool()>& attempt) {
    constexpr const char* kCounters[] = {"mr_hits", "mr_misses", "mr_refusals"};
    // This case may reuse addresses that keel refused in the last one, and so skip the cache.
    if (cacheable) std::this_thread::sleep_until(refusals_end_);
    uint64_t before[3] = {};
    for (size_t i = 0; is_keel_ && i < 3; ++i) before[i] = endpoints_[0].counter(kCounters[i]);
    wrong_ = transfers_ = 0;
    if (!attempt()) return void(std::printf("%-26s  not available on this system\n", name));
    all_wrong_ += wrong_;
    std::printf("%-26s%8zu%11zu", name, wrong_.load(), transfers_.load());
    for (size_t i = 0; is_keel_ && i < 3; ++i)
      std::printf("%8zu", static_cast<size_t>(endpoints_[0].counter(kCounters[i]) - before[i]));
    std::printf("%s\n", !is_keel_ ? "" : cacheable ? "  cached" : "  copied");
    std::fflush(stdout);
    if (is_keel_ && endpoints_[0].counter("mr_refusals") != before[2])
      refusals_end_ = Clock::now() + kRefusalsExpire;
  }

  const Plan& plan_;
  Rank& rank_;
  std::deque<Endpoint>& endpoints_;
  const bool is_keel_ = plan_.options.provider == "keel";
  std::atomic<size_t> wrong_{0};
  std::atomic<size_t> transfers_{0};
  size_t all_wrong_ = 0;
  Clock::time_point refusals_end_;
};

// The monitor stays for the life of the process, as an MPI's monitor does.
void import_keel_monitor() {
  fi_info* info = nullptr;
  check(fi_getinfo(api_version(), nullptr, nullptr, 0, make_hints({}).get(), &info),
        "fi_getinfo for keel");
  const Owned<fi_info> owned(info);
  const auto fabric = open_fabric(*info);
  const auto& extension = open_extension<fi_keel_ops_fabric>(fabric->fid, FI_KEEL_FABRIC_OPS_1);
  static fid_mem_monitor* monitor = nullptr;
  static fid* cache = nullptr;
  check(extension.export_monitor(&monitor), "export_monitor");
  check(fi_open(api_version(), "mr_cache", nullptr, 0, 0, &cache, nullptr), "fi_open of mr_cache");
  check(fi_import_fid(cache, &monitor->fid, 0), "fi_import_fid");
}

size_t run_rank(const Plan& plan, Rank& rank) {
  for (const std::string& setting : plan.partner_settings)
    if (const size_t mark = setting.find('='); rank.index == 1)
      setenv(setting.substr(0, mark).c_str(), &setting[mark + 1], 1);
  if (plan.imports_monitor) import_keel_monitor();
  std::deque<Endpoint> endpoints;
  endpoints.emplace_back(plan.options);
  while (plan.wants("threads") && endpoints.size() < kThreads)
    endpoints.emplace_back(endpoints[0], plan.options);
  for (const Endpoint& endpoint : endpoints)
    endpoint.insert(rank.gather(endpoint.name())[1 - rank.index]);

  size_t wrong = 0;
  if (rank.index == 0) {
    wrong = Examiner(plan, rank, endpoints).run();
    const Order end{kEnd, 0};
    for (Endpoint& endpoint : endpoints) endpoint.send_now(0, &end, sizeof end);
  } else {
    // A future's destructor waits for its thread, so a failure here must end the threads' wait.
    std::atomic<bool> has_failed{false};
    std::vector<std::future<void>> servers;
    for (size_t i = 1; i < endpoints.size(); ++i) {
      servers.push_back(std::async(std::launch::async, [&, i] {
        while (rank.step_of(0) == 0 && !has_failed) usleep(2000);
        if (!has_failed) serve(endpoints[i], plan.size);
      }));
    }
    try {
      serve(endpoints[0], plan.size);
    } catch (...) {
      has_failed = true;
      throw;
    }
    for (auto& server : servers) server.get();
  }
  rank.barrier();
  return wrong;
}

size_t number_in(const char* option, const char* text, size_t least) {
  const size_t value = parse_size(text).value_or(0);
  if (value < least || value > (1 << 30))
    throw Failure(std::string(option) + " takes a number from " + std::to_string(least) +
                  " to 1 Gi, not \"" + text + "\"");
  return value;
}

int run(int count, char** arguments) {
  static const option kOptions[] = {
      {"size", required_argument, nullptr, 's'},    {"rounds", required_argument, nullptr, 'r'},
      {"partner", required_argument, nullptr, 'p'}, {"keel-monitor", no_argument, nullptr, 'm'},
      {"list", no_argument, nullptr, 'l'},          {"help", no_argument, nullptr, 'h'},
      {"version", no_argument, nullptr, 'V'},       {}};
  std::string names;
  for (const Change& change : changes()) names += std::string(change.name) + "\n";
  names += "threads\n";
  Plan plan;
  for (int choice = 0; (choice = getopt_long(count, arguments, "h", kOptions, nullptr)) != -1;) {
    if (choice == 'V') return client::show_version("keel-stale-check");
    if (choice == 'h' || choice == 'l')
      return client::show_help(choice == 'h' ? kUsage : names.c_str());
    if (choice == '?' || (choice == 'p' && std::strchr(optarg, '=') == nullptr))
      return client::refuse_arguments(kUsage);
    if (choice == 's')
      plan.size = number_in("--size", optarg, 4 * static_cast<size_t>(getpagesize()));
    if (choice == 'r') plan.rounds = number_in("--rounds", optarg, 1);
    if (choice == 'p') plan.partner_settings.emplace_back(optarg);
    if (choice == 'm') plan.imports_monitor = true;
  }
  if (optind == count) return client::refuse_arguments(kUsage);
  plan.options.provider = arguments[optind];
  plan.cases.assign(arguments + optind + 1, arguments + count);
  for (const std::string& name : plan.cases)
    if (("\n" + names).find("\n" + name + "\n") == std::string::npos)
      throw Failure("there is no case \"" + name + "\"; see --list");
  plan.options.caps = FI_TAGGED | FI_RMA;
  plan.options.adjust_hints = [](fi_info& hints) {
    hints.domain_attr->threading = FI_THREAD_SAFE;
    hints.tx_attr->msg_order |= FI_ORDER_SAW;
  };
  offer_own_provider();
  // On one node keel would use shared memory, which has no cache to check.
  const char* transports = std::getenv("FI_KEEL_TRANSPORTS");
  setenv("FI_KEEL_TRANSPORTS", "verbs", transports == nullptr || *transports == '\0' ? 1 : 0);
  const size_t wrong = job_result(
      2, [&](Rank& rank) { return run_rank(plan, rank); }, std::chrono::hours(1));
  std::printf("%zu transfers moved wrong bytes\n", wrong);
  return wrong == 0 ? 0 : 1;
}

}  // namespace
}  // namespace keel::stale

int main(int argc, char** argv) try {
  return keel::stale::run(argc, argv);
} catch (const std::exception& failure) {
  std::fprintf(stderr, "keel-stale-check: %s\n", failure.what());
  return 2;
}
