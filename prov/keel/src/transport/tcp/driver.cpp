#include "transport/tcp/driver.h"

#include "base/log.h"
#include "base/shortage.h"
#include "transport/tcp/transport.h"

namespace keel::tcp {
namespace {

class TcpDriver final : public Driver {
 public:
  TcpDriver(const DriverContext& context, bool must_introduce)
      : only_introduces_(!context.settings.use_tcp),
        is_only_transport_(!context.settings.use_shm &&
                           (!context.settings.use_verbs || must_introduce)) {
    if (only_introduces_ && !must_introduce) return;
    try {
      routes_.emplace(find_interfaces(), context.settings, context.source.ip);
      // For an endpoint that turns out to have no port.
      absence_ = "this endpoint cannot listen for TCP";
    } catch (const Error& error) {
      if (error.code() == FI_EINVAL) log::tell_user(error.what());
      if (error.code() == FI_EINVAL || is_essential(error)) throw;
      log::info(absence_ = "no TCP: " + error.text());
    }
  }

  const char* title() const override { return "TCP"; }
  std::string absence() const override { return absence_; }
  bool only_introduces() const override { return only_introduces_; }

  // A job that needs no TCP must also run where sockets are denied, or its service's port is taken.
  std::unique_ptr<keel::Transport> open(const TransportContext& context) override {
    try {
      return routes_ ? std::make_unique<Transport>(context, *routes_) : nullptr;
    } catch (const Error& error) {
      if (is_essential(error) || (error.code() == FI_EADDRINUSE && !context.is_port_fixed)) throw;
      log::tell_user(error.text() + "; going on without TCP");
      return {};
    }
  }

 private:
  bool is_essential(const Error& error) const { return is_only_transport_ || is_shortage(error); }

  const bool only_introduces_;
  const bool is_only_transport_;
  std::optional<Routes> routes_;
  std::string absence_ = "FI_KEEL_TRANSPORTS excludes tcp";
};

}  // namespace

std::unique_ptr<Driver> open_driver(const DriverContext& context, bool must_introduce) {
  return std::make_unique<TcpDriver>(context, must_introduce);
}

}  // namespace keel::tcp
