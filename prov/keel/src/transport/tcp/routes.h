// Which of this host's addresses an endpoint gives out, and which of a peer's it tries first.
// These are only guesses: an initiator tries one after another until the peer itself answers.
#pragma once

#include "base/interfaces.h"
#include "base/settings.h"
#include "transport/transport.h"

namespace keel::tcp {

class Routes {
 public:
  // Throws FI_EINVAL if FI_KEEL_IFACE names nothing. `source` is the application's choice, if any.
  Routes(std::vector<Interface> interfaces, const Settings& settings, const Ip& source);

  const std::vector<Interface>& interfaces() const { return interfaces_; }
  // Why an interface is not given out, or nothing.
  static std::string_view problem_of(const Interface& interface);
  // Bridges for guests, and tunnels. They seldom lead to another host, and never fast.
  static bool is_bridge_or_tunnel(const Interface& interface);

  // Unspecified for all addresses.
  const Ip& listening_ip() const { return only_; }
  bool has_ipv6() const;
  // Whether the interface is usable, and in FI_KEEL_IFACE if that setting is a list.
  bool is_allowed(const Interface& interface) const;
  // Adds the best addresses that have room. The family is as in TransportContext.
  void advertise(Address& self, int family = AF_UNSPEC) const;
  // The peer's addresses that may lead to it, the likeliest first.
  std::vector<Ip> towards(const Address& peer) const;
  bool is_own(const Ip& ip) const;
  // Whether the interface may carry a rail.
  bool suits_rails(const Interface& interface) const;
  // For a link from `own` to `peer`: one address for each other interface that suits rails.
  std::vector<RailAddress> rails_beside(const Ip& own, const Ip& peer) const;

 private:
  // Sorted, the best first.
  std::vector<Interface> interfaces_;
  Ip only_;
  // FI_KEEL_IFACE, if it names several interfaces.
  std::string list_;
};

}  // namespace keel::tcp
