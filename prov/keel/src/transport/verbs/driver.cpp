#include "transport/verbs/driver.h"

#include "base/log.h"
#include "base/shortage.h"
#include "transport/verbs/ports.h"
#if KEEL_HAVE_VERBS
#include "transport/verbs/transport.h"
#endif

namespace keel::verbs {
namespace {

class WithoutDevice : public Driver {
 public:
  explicit WithoutDevice(std::string reason = {}) : reason_(std::move(reason)) {}

  const char* title() const override { return "verbs"; }
  std::unique_ptr<keel::Transport> open(const TransportContext& /*context*/) override { return {}; }
  std::string absence() const override { return reason_; }

 private:
  const std::string reason_;
};

#if KEEL_HAVE_VERBS

class WithDevice final : public WithoutDevice {
 public:
  explicit WithDevice(const DriverContext& context)
      : device_(choose_port(find_ports(), context.settings.iface, context.source),
                context.settings) {
    log::info("verbs port " + device_.port().text());
  }

  std::unique_ptr<keel::Transport> open(const TransportContext& context) override {
    return std::make_unique<Transport>(context, device_);
  }
  memory::Cache* cache() override { return &device_.cache(); }

 private:
  Device device_;
};

#else

struct WithDevice final : WithoutDevice {
  explicit WithDevice(const DriverContext& /*context*/) { find_ports(); }
};

#endif

}  // namespace

#if !KEEL_HAVE_VERBS
std::vector<Port> find_ports() {
  throw Error(FI_ENODEV, "no RDMA device was found: this keel was built --without-verbs");
}
#endif

std::unique_ptr<Driver> open_driver(const DriverContext& context) {
  const Settings& settings = context.settings;
  if (!settings.use_verbs)
    return std::make_unique<WithoutDevice>("FI_KEEL_TRANSPORTS excludes verbs");
  try {
    return std::make_unique<WithDevice>(context);
  } catch (const Error& error) {
    // Going on without the device would cut off other nodes for good.
    if (is_shortage(error)) throw;
    if (settings.use_shm && settings.iface.empty()) {
      log::info(error.text() + "; only this node is reachable");
      return std::make_unique<WithoutDevice>(error.text());
    }
    log::tell_user(settings.use_shm ? error.text()
                                    : "FI_KEEL_TRANSPORTS allows only verbs, and " + error.text());
    throw;
  }
}

}  // namespace keel::verbs
