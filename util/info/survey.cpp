#include "info/survey.h"

#include <dlfcn.h>
#include <unistd.h>

#include "base/path_name.h"
#include "base/settings_files.h"
#include "base/words.h"
#include "client/job.h"
#include "client/pattern.h"
#include "info/peer.h"
#include "memory/memlock.h"
#include "transport/shm/identity.h"
#include "transport/tcp/routes.h"
#include "transport/verbs/ports.h"

namespace keel::info {
namespace {

constexpr size_t kTrialSizes[] = {64 << 10, 256 << 10, 1 << 20, 4 << 20};
constexpr size_t kComfortableMemlock = size_t{256} << 20;

struct PairTrial {
  fi_keel_peer peer;
  fi_keel_copy_choice choices[std::size(kTrialSizes)];
};

bool is_within_node(fi_keel_path path) {
  return path != FI_KEEL_PATH_VERBS && path != FI_KEEL_PATH_TCP;
}

// Two processes, since threads would not meet what Yama and namespaces forbid.
PairTrial try_pair() {
  return client::job_result(2, [](client::Rank& rank) {
    client::pin_to_core(rank.index);
    client::Endpoint endpoint;
    join(rank, endpoint);
    PairTrial trial{endpoint.path(1 - rank.index), {}};
    if (trial.peer.path == FI_KEEL_PATH_FAILED) throw client::Failure(trial.peer.reason);
    for (size_t i = 0; i < std::size(kTrialSizes); ++i) {
      std::vector<char> bytes(kTrialSizes[i]);
      client::fill_pattern(bytes.data(), bytes.size(), rank.index);
      for (int round = 0; round < (is_within_node(trial.peer.path) ? 40 : 1); ++round)
        rank.index == 0 ? endpoint.receive_now(1, bytes.data(), bytes.size())
                        : endpoint.send_now(0, bytes.data(), bytes.size());
      if (!client::has_pattern(bytes.data(), bytes.size(), 1))
        throw client::Failure("a trial message arrived damaged");
      trial.choices[i].size = sizeof trial.choices[i];
      client::check(
          endpoint.extension().copy_choice(endpoint.get(), bytes.size(), &trial.choices[i]),
          "copy_choice");
    }
    trial.peer.staging = endpoint.path(1 - rank.index).staging;
    rank.barrier();
    return trial;
  });
}

// try_pair() takes the fastest path, so it does not show that the other transports connect.
void try_transport(const char* name, const std::function<void()>& prepare) {
  client::run_job(2, [&](client::Rank& rank) {
    try {
      prepare();
    } catch (const Error&) {
      // There is no port, and the list of ports says why.
      return;
    }
    setenv("FI_KEEL_TRANSPORTS", name, 1);
    client::Endpoint endpoint;
    join(rank, endpoint);
    if (rank.index == 0) {
      const fi_keel_peer peer = endpoint.path(1);
      if (peer.path == FI_KEEL_PATH_FAILED) throw client::Failure(peer.reason);
    }
    rank.barrier();
  });
}

Json subnet_of(Ip ip, const Ip& netmask) {
  int bits = 0;
  for (size_t byte = ip.is_v4() ? 12 : 0; byte < ip.bytes.size(); ++byte) {
    ip.bytes[byte] &= netmask.bytes[byte];
    bits += std::popcount(netmask.bytes[byte]);
  }
  return format("%s/%d", ip.text().c_str(), bits);
}

class Survey {
 public:
  Json take(pid_t peer) {
    const uint32_t version = fi_version();
    report_ = {{"usable", false},
               {"version", KEEL_VERSION},
               {"libfabric", format("%u.%u", FI_MAJOR(version), FI_MINOR(version))},
               {"provider", nullptr}};
    describe_process();
    if (read_settings() && find_provider()) {
      // Forking comes before this process has touched a device.
      const bool pair_works =
          attempt("two processes cannot exchange messages", [&] { describe_pair(); });
      describe_interfaces();
      if (settings_.use_verbs && (settings_.use_shm || settings_.use_tcp)) describe_verbs_pair();
      const bool has_ports = describe_ports();
      report_["remote_path"] = path_name(remote_path());
      report_["usable"] =
          has_ports && attempt("keel does not open", [&] { describe_domain(); }) && pair_works;
    }
    if (peer != 0) {
      const Forecast found = forecast(peer, settings_, remote_path());
      report_["peer"] = {{"pid", peer}, {"path", found.path}, {"reason", found.reason}};
    }
    report_["problems"] = problems_;
    return report_;
  }

 private:
  fi_keel_path remote_path() const {
    return has_device_ && does_verbs_connect_ ? FI_KEEL_PATH_VERBS
           : has_tcp_                         ? FI_KEEL_PATH_TCP
                                              : FI_KEEL_PATH_FAILED;
  }

  std::string without_verbs() const {
    return has_tcp_ ? "other nodes are reached by TCP, which is slower than RDMA"
                    : "other nodes cannot be reached";
  }

  // keel's own reasons have the form "what is wrong; what to do".
  void note(const std::string& topic, const std::string& reason, const char* otherwise) {
    const size_t cut = reason.rfind("; ");
    problems_.push_back(
        {{"problem", topic + ": " + reason.substr(0, cut)},
         {"remedy", cut != std::string::npos ? reason.substr(cut + 2) : otherwise}});
  }

  bool attempt(const char* topic, const std::function<void()>& action) {
    try {
      action();
      return true;
    } catch (const std::exception& failure) {
      problems_.push_back({{"problem", std::string(topic) + ": " + failure.what()},
                           {"remedy", "FI_LOG_LEVEL=warn keel-info shows the cause"}});
      return false;
    }
  }

  bool read_settings() {
    report_["settings_files"] = SettingsFiles::usual_paths();
    for (const std::string& complaint : unknown_settings(environ)) note("setting", complaint, "");
    bool is_good = true;
    try {
      const SettingsFiles& files = SettingsFiles::usual();
      for (const std::string& complaint : files.complaints()) note("setting", complaint, "");
      settings_ = files.load([](const SettingSpec& spec) { return std::getenv(spec.variable); });
    } catch (const Error& error) {
      note("setting", error.text(), "correct the file");
      is_good = false;
    }
    const SettingsFiles* files = SettingsFiles::if_read();
    for (const SettingSpec& spec : setting_specs()) {
      const char* value = std::getenv(spec.variable);
      const SettingsFiles::Line* line = files != nullptr ? files->find(spec) : nullptr;
      const SettingsFiles::Line given = is_given(value) ? SettingsFiles::Line{value, "environment"}
                                        : line != nullptr
                                            ? *line
                                            : SettingsFiles::Line{spec.fallback, "default"};
      report_["settings"].push_back(
          {{"name", spec.variable}, {"value", given.value}, {"source", given.place}});
    }
    return is_good;
  }

  bool find_provider() {
    fi_info* info = nullptr;
    if (fi_getinfo(client::api_version(), nullptr, nullptr, 0, client::make_hints({}).get(),
                   &info) != 0) {
      const char* chosen = std::getenv("FI_PROVIDER");
      const bool excluded = chosen != nullptr && !list_allows(lowered(chosen), "keel");
      note("libfabric does not offer keel",
           excluded ? "FI_PROVIDER leaves it out; unset it, or set it to keel"
                    : "libkeel-fi.so was not loaded; put its directory in FI_PROVIDER_PATH",
           "");
      return false;
    }
    const client::Owned<fi_info> owned(info);
    const auto fabric = client::open_fabric(*info);
    if (Dl_info place{}; dladdr(fabric->ops, &place) != 0) report_["provider"] = place.dli_fname;
    return true;
  }

  void describe_process() {
    for (const char* kind : {"user", "pid", "net", "mnt", "ipc"})
      report_["namespaces"][kind] = shm::namespace_of(0, kind);
    report_["yama_ptrace_scope"] = shm::yama_scope() < 0 ? Json() : Json(shm::yama_scope());
    report_["seccomp_filter"] = shm::status_field(0, "Seccomp") > 0;
    report_["memlock_bytes"] =
        memory::memlock_limit() == SIZE_MAX ? Json() : Json(memory::memlock_limit());
  }

  void describe_interfaces() {
    report_["interfaces"] = Json::array();
    if (!settings_.use_tcp) return;
    try {
      const tcp::Routes routes(find_interfaces(), settings_, {});
      Address self;
      routes.advertise(self);
      for (const Interface& each : routes.interfaces())
        report_["interfaces"].push_back(
            {{"interface", each.name},
             {"address", each.ip.text()},
             {"subnet",
              routes.is_allowed(each) && !tcp::Routes::is_bridge_or_tunnel(each) &&
                      (routes.listening_ip().is_unspecified() || routes.listening_ip() == each.ip)
                  ? subnet_of(each.ip, each.netmask)
                  : Json()},
             {"offered", std::ranges::count(self.ips(), each.ip) != 0},
             {"rail", settings_.max_rails > 1 && routes.suits_rails(each)},
             {"problem", tcp::Routes::problem_of(each)}});
      // If FI_KEEL_IFACE names an RDMA device, a TCP-only endpoint would refuse it.
      const bool is_iface_for_verbs =
          !settings_.iface.empty() &&
          std::ranges::none_of(routes.interfaces(), [&](const Interface& each) {
            return each.is_named(settings_.iface);
          });
      if (!self.ip.is_unspecified())
        try_transport("tcp", [&] {
          if (is_iface_for_verbs) setenv("FI_KEEL_IFACE", "auto", 1);
        });
      has_tcp_ = !self.ip.is_unspecified();
      if (!has_tcp_)
        note("TCP cannot leave this node", "no interface is up and has an address",
             "none is needed on one node");
    } catch (const std::exception& failure) {
      note("TCP cannot connect", failure.what(),
           "FI_KEEL_TRANSPORTS=tcp FI_LOG_LEVEL=warn keel-info shows the cause");
    }
  }

  // Returns false if the settings need a port that is not there.
  bool describe_ports() {
    report_["ports"] = Json::array();
    if (!settings_.use_verbs) return true;
    std::vector<verbs::Port> ports;
    std::string chosen;
    std::vector<std::string> rails;
    try {
      ports = verbs::find_ports();
      const verbs::Port own = verbs::choose_port(ports, settings_, {});
      chosen = own.text();
      for (const verbs::Port& port : verbs::choose_rails(ports, settings_, own))
        rails.push_back(port.text());
      has_device_ = true;
    } catch (const Error& error) {
      problems_.push_back(
          {{"problem", without_verbs() + ": " + error.text()},
           {"remedy",
            !settings_.iface.empty()
                ? "correct or unset FI_KEEL_IFACE"
                : "none is needed on one node or on plain Ethernet; else check ibv_devinfo, and "
                  "give a container --device /dev/infiniband --network=host"}});
    }
    for (const verbs::Port& port : ports) {
      Json limits = Json::object();
      for (const auto& [name, value] : port.limits) limits[name] = value;
      report_["ports"].push_back(
          {{"device", port.device},
           {"port", port.number},
           {"interface", port.interface},
           {"address", port.interface.empty() ? "" : port.ip.text()},
           {"subnet", port.has_ip() ? subnet_of(port.ip, port.netmask) : Json()},
           {"gid", port.gid},
           {"link_layer", port.link_layer},
           {"gigabits", port.gigabits},
           {"chosen", port.text() == chosen},
           {"rail", std::ranges::count(rails, port.text()) != 0},
           {"problem", port.problem},
           {"driver", port.driver},
           {"firmware", port.firmware},
           {"pci", port.pci ? Json(port.pci->text()) : Json()},
           {"numa_node", port.numa_node ? Json(*port.numa_node) : Json()},
           {"mtu", port.mtu},
           {"limits", limits}});
    }
    if (has_device_ && memory::memlock_limit() < kComfortableMemlock)
      note("the memlock limit is low",
           format("messages above %zu bytes are copied; ulimit -l unlimited, or "
                  "--ulimit memlock=-1 for a container",
                  memory::memlock_limit() / 2),
           "");
    return has_device_ || verbs::can_do_without_device(settings_);
  }

  void describe_domain() {
    const client::Endpoint endpoint;
    fi_keel_cache_trial trial{sizeof trial, 1, 0, 0, 0, {}};
    client::check(endpoint.domain_extension().try_cache(endpoint.domain(), &trial), "try_cache");
    report_["cache"] = {
        {"on", trial.works != 0},
        {"status", trial.status},
        {"tried_on_device", trial.pinned != 0},
        {"hit_ns", trial.works != 0 ? Json(std::lround(trial.hit_nanoseconds)) : Json()}};
    if (trial.works == 0)
      note("the registration cache is off", trial.status,
           "large verbs transfers are copied or registered anew meanwhile");

    fi_keel_async_progress progress{sizeof progress, 0, {}};
    client::check(endpoint.domain_extension().async_progress(endpoint.domain(), &progress),
                  "async_progress");
    report_["async_progress"] = {{"on", progress.works != 0}, {"status", progress.status}};
    if (progress.works == 0 && settings_.async_progress)
      note("peers will wait while a process computes", progress.status,
           "allow each process one more thread (ulimit -u, or the container's pids limit) and two "
           "more descriptors");
  }

  void describe_verbs_pair() {
    try {
      try_transport("verbs", [&] { verbs::choose_port(verbs::find_ports(), settings_, {}); });
    } catch (const std::exception& failure) {
      does_verbs_connect_ = false;
      note("verbs cannot connect, so " + without_verbs(), failure.what(),
           "FI_KEEL_TRANSPORTS=verbs FI_LOG_LEVEL=warn keel-info shows the cause");
    }
  }

  void describe_pair() {
    constexpr const char* kStagings[] = {"ring", "lane", "streamed"};
    constexpr const char* kMethods[] = {"pipelined", "single", "split"};
    const PairTrial trial = try_pair();
    report_["local_path"] = {{"path", path_name(trial.peer.path)}, {"reason", trial.peer.reason}};
    report_["copy_choices"] = Json::array();
    if (!is_within_node(trial.peer.path)) return;
    report_["staging"] = kStagings[trial.peer.staging];
    if (const std::string reason = trial.peer.reason; trial.peer.path == FI_KEEL_PATH_SHARED_MEMORY)
      note("within this node", reason.substr(reason.find("; ") + 2), "unset it");
    for (size_t i = 0; i < std::size(kTrialSizes); ++i) {
      Json times;
      for (size_t method = 0; method < std::size(kMethods); ++method) {
        const double time = trial.choices[i].nanoseconds[method];
        times[kMethods[method]] = time > 0 ? Json(std::lround(time)) : Json();
      }
      report_["copy_choices"].push_back({{"bytes", kTrialSizes[i]},
                                         {"method", kMethods[trial.choices[i].method]},
                                         {"ns", times}});
    }
  }

  Json report_;
  Json problems_ = Json::array();
  Settings settings_;
  bool has_device_ = false;
  bool does_verbs_connect_ = true;
  bool has_tcp_ = false;
};

}  // namespace

Json survey(pid_t peer) { return Survey().take(peer); }

}  // namespace keel::info
