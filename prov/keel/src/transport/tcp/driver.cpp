#include "transport/tcp/driver.h"

#include "base/log.h"
#include "base/shortage.h"
#include "transport/tcp/transport.h"

namespace keel::tcp {
namespace {

// Names the settings that may have brought the failure about, so that the user hears of them.
Error with_settings(const Error& error, const Settings& settings) {
  if (is_shortage(error)) return error;
  std::string text = error.text();
  if (!settings.use_shm && !settings.use_verbs)
    text = "FI_KEEL_TRANSPORTS allows only tcp, and " + text;
  if (settings.port_range && text.find("FI_KEEL_PORT_RANGE") == std::string::npos)
    text += "; check FI_KEEL_PORT_RANGE";
  return {error.code(), text};
}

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
      if (error.code() == FI_EINVAL) throw;
      if (is_essential(error)) throw with_settings(error, context.settings);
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
      // Whoever has a socket address of ours would reach another program there, or nothing.
      const bool is_named = context.family != AF_UNSPEC;
      if (is_essential(error) || (is_named && error.code() == FI_EADDRNOTAVAIL) ||
          (error.code() == FI_EADDRINUSE && (is_named || !context.is_port_fixed)))
        throw with_settings(error, context.settings);
      log::tell_user(with_settings(error, context.settings).text() + "; going on without TCP");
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
