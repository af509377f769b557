#include "transport/verbs/driver.h"

#include <algorithm>
#include <mutex>

#include "base/log.h"
#include "base/per_process.h"
#include "base/shortage.h"
#include "transport/verbs/ports.h"
#if KEEL_HAVE_VERBS
#include "transport/verbs/transport.h"
#endif

namespace keel::verbs {
namespace {

// A server's clients know only its host, so it takes the port that every process would agree on.
Port port_for(const DriverContext& context, const std::vector<Port>& ports) {
  const bool is_server = context.source.port != 0 || !context.source.ip.is_unspecified();
  return choose_port(ports, context.settings, context.source.ip,
                     is_server ? Placement() : Placement::of_this_thread());
}

class WithoutDevice : public Driver {
 public:
  WithoutDevice(std::string reason, bool is_any_port_active)
      : reason_(std::move(reason)), is_any_port_active_(is_any_port_active) {}

  const char* title() const override { return "verbs"; }
  std::unique_ptr<keel::Transport> open(const TransportContext& /*context*/) override { return {}; }
  std::string absence() const override { return reason_; }
  bool has_device() const override { return is_any_port_active_; }

 private:
  const std::string reason_;
  const bool is_any_port_active_;
};

#if KEEL_HAVE_VERBS

// The driver of a further port. It pins nothing until it has a link. The regions' keys are the
// first device's, so its device serves no RMA alone.
class Spare final : public WithoutDevice {
 public:
  Spare(const Port& port, const Settings& settings, Transport::Role role)
      : WithoutDevice("a server listens on one RDMA port alone", false),
        role_(role),
        device_(port, settings, role.has_rails) {
    device_.servers_ip = port.ip;
    log::info((role.has_rails ? "verbs port for rails " : "spare verbs port ") + port.text());
  }

  const char* title() const override { return "verbs on the second port"; }
  bool has_only_rails() const override { return !role_.is_ordered; }
  std::unique_ptr<keel::Transport> open(const TransportContext& context) override {
    device_.dispatch_events();
    if (context.self.has(Address::kNamed) || !context.self.has(Address::kVerbs) ||
        device_.has_failed())
      return {};
    TransportContext own = context;
    own.one_sided = {};
    return std::make_unique<Transport>(own, device_, role_);
  }
  memory::Cache* cache() override { return &device_.cache(); }
  Stats counters() override { return device_.regions().counters(); }

 private:
  const Transport::Role role_;
  Device device_;
};

class WithDevice final : public WithoutDevice {
 public:
  WithDevice(const DriverContext& context, const std::vector<Port>& ports)
      : WithoutDevice("the endpoint's source address is not its domain's RDMA port's", true),
        shares_node_(context.settings.use_shm),
        device_(port_for(context, ports), context.settings) {
    device_.servers_ip = choose_port(ports, context.settings, context.source.ip, {}).ip;
    log::info("verbs port " + device_.port().text());
  }

  std::unique_ptr<keel::Transport> open(const TransportContext& context) override {
    device_.dispatch_events();
    if (device_.has_failed()) return {};
    const Ip& only = context.only_ip;
    const bool has_other_way =
        context.settings.use_tcp || (context.settings.use_shm && only.is_relative());
    if (only != Ip() && device_.port().has_ip() && only != device_.port().ip && has_other_way)
      return {};
    return std::make_unique<Transport>(context, device_, Transport::Role());
  }
  std::string absence() const override {
    return device_.has_failed() ? device_.fault() : WithoutDevice::absence();
  }
  bool needs_introductions() const override { return !device_.port().has_ip(); }
  memory::Cache* cache() override { return &device_.cache(); }
  Stats counters() override { return device_.regions().counters(); }
  void pin(memory::Region& region, bool wants_key) override {
    device_.regions().pin(region, wants_key && device_.serves_alone,
                          !shares_node_ || device_.cache().has_started());
  }
  bool unpin(const memory::Region& region, memory::Unpin what) noexcept override {
    return device_.regions().unpin(region.desc, what);
  }
  void stop_serving_alone() noexcept override { device_.serves_alone = false; }

  // The drivers of the further ports that can be opened. The one that may stand in for this port
  // comes first.
  std::vector<std::unique_ptr<Driver>> open_spares(const Settings& settings,
                                                   const std::vector<Port>& ports) const {
    std::vector<std::unique_ptr<Driver>> spares;
    const auto add = [&](const Port& port, Transport::Role role) {
      try {
        spares.push_back(std::make_unique<Spare>(port, settings, role));
      } catch (const Error& error) {
        log::info("no use of " + port.text() + ": " + error.text());
      }
    };
    const std::optional<Port> spare =
        device_.port().has_ip() ? choose_spare(ports, settings, device_.port()) : std::nullopt;
    if (!spare) return spares;
    std::vector<Port> rails = choose_rails(ports, settings, device_.port());
    const size_t taken =
        std::erase_if(rails, [&](const Port& port) { return port.is_same_port(*spare); });
    add(*spare, {true, true, taken != 0});
    for (const Port& port : rails) add(port, {true, false, true});
    return spares;
  }

 private:
  const bool shares_node_;
  Device device_;
};

#else

struct WithDevice final : WithoutDevice {
  WithDevice(const DriverContext& /*context*/, const std::vector<Port>& /*ports*/)
      : WithoutDevice({}, false) {}
  static std::vector<std::unique_ptr<Driver>> open_spares(const Settings& /*settings*/,
                                                          const std::vector<Port>& /*ports*/) {
    return {};
  }
};

#endif

}  // namespace

#if !KEEL_HAVE_VERBS
std::vector<Port> find_ports() {
  throw Error(FI_ENODEV, "no RDMA device was found: this keel was built --without-verbs");
}
#endif

// An MPI asks many times in a row, and opening every device takes a while.
std::optional<Nic> find_nic(const DriverContext& context) {
  struct Survey {
    std::mutex mutex;
    std::vector<Port> ports;
    Nanos expires = 0;
  };
  if (!context.settings.use_verbs) return {};
  auto& survey = per_process<Survey>();
  const std::lock_guard guard(survey.mutex);
  try {
    if (coarse_now() >= survey.expires) {
      survey.ports = find_ports();
      survey.expires = coarse_now() + kSecond;
    }
    return port_for(context, survey.ports);
  } catch (const Error&) {
    // fi_domain will say why, if it matters.
    return {};
  }
}

std::vector<std::unique_ptr<Driver>> open_drivers(const DriverContext& context) {
  const Settings& settings = context.settings;
  std::vector<std::unique_ptr<Driver>> drivers(1);
  if (!settings.use_verbs) {
    drivers[0] = std::make_unique<WithoutDevice>("FI_KEEL_TRANSPORTS excludes verbs", false);
    return drivers;
  }
  std::vector<Port> ports;
  try {
    ports = find_ports();
    auto chosen = std::make_unique<WithDevice>(context, ports);
    for (std::unique_ptr<Driver>& spare : chosen->open_spares(settings, ports))
      drivers.push_back(std::move(spare));
    drivers[0] = std::move(chosen);
    return drivers;
  } catch (const Error& error) {
    // Going on without the device would slow or cut off other nodes for good.
    if (is_shortage(error)) throw;
    if (can_do_without_device(settings)) {
      log::info(error.text());
      const auto is_missed = [&](const Port& port) {
        return port.is_active && is_wanted(port, settings);
      };
      drivers[0] =
          std::make_unique<WithoutDevice>(error.text(), std::ranges::any_of(ports, is_missed));
      return drivers;
    }
    std::string text = error.text();
    if (!settings.use_shm && !settings.use_tcp) {
      text = "FI_KEEL_TRANSPORTS allows only verbs, and " + text;
    } else if (text.find("FI_KEEL_IFACE") == std::string::npos) {
      text = "FI_KEEL_IFACE asks for an RDMA device, and " + text;
    }
    log::tell_user(text);
    throw Error(error.code(), text);
  }
}

}  // namespace keel::verbs
