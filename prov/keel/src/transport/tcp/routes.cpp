#include "transport/tcp/routes.h"

#include <net/if.h>

#include <algorithm>
#include <set>
#include <tuple>

namespace keel::tcp {
namespace {

// IFF_LOWER_UP, whose header clashes with glibc's. IFF_RUNNING follows it after up to a second.
constexpr unsigned kLowerUp = 1 << 16;

auto merit_of(const Interface& interface) {
  return std::tuple(Routes::problem_of(interface).empty(), !Routes::is_bridge_or_tunnel(interface),
                    (interface.flags & (IFF_RUNNING | kLowerUp)) != 0, interface.ip.is_v4(),
                    interface.megabits);
}

}  // namespace

bool Routes::is_bridge_or_tunnel(const Interface& interface) {
  constexpr std::string_view kNames[] = {"docker", "br-",  "virbr", "lxc",  "lxd",      "podman",
                                         "cni",    "cali", "kube",  "vbox", "vmnet",    "flannel",
                                         "tun",    "tap",  "wg",    "zt",   "tailscale"};
  return (interface.flags & (IFF_POINTOPOINT | IFF_NOARP | IFF_LOOPBACK)) != 0 ||
         interface.ip.is_link_local() || std::ranges::any_of(kNames, [&](std::string_view name) {
           return interface.name.starts_with(name);
         });
}

std::string_view Routes::problem_of(const Interface& interface) {
  if ((interface.flags & IFF_UP) == 0) return "it is down";
  if (interface.ip.is_relative()) return "it leads only to this host";
  if (interface.ip.is_link_local() && !interface.ip.is_v4())
    return "a link-local address means nothing to a peer";
  return {};
}

Routes::Routes(std::vector<Interface> interfaces, const Settings& settings, const Ip& source)
    : interfaces_(std::move(interfaces)), only_(source.is_unspecified() ? Ip() : source) {
  // Ties keep their order, so that identical hosts choose the same network.
  std::stable_sort(
      interfaces_.begin(), interfaces_.end(),
      [](const Interface& one, const Interface& other) { return merit_of(one) > merit_of(other); });
  if (settings.iface.empty()) return;
  std::string seen;
  const Interface* first = nullptr;
  for (const Interface& each : interfaces_) {
    const bool is_usable = problem_of(each).empty() || each.ip.is_relative();
    if (each.is_named(settings.iface) && is_usable) {
      if (first == nullptr) first = &each;
      if (each.name != first->name) list_ = settings.iface;
    }
    seen +=
        format("%s%s (%s%s%s)", seen.empty() ? "" : "; ", each.name.c_str(), each.ip.text().c_str(),
               is_usable ? "" : ": ", is_usable ? "" : problem_of(each).data());
  }
  if (first != nullptr) {
    if (list_.empty()) only_ = first->ip;
    return;
  }
  // Otherwise it names an RDMA device, and verbs has checked that.
  const auto is_named = [&](const Interface& each) { return each.is_named(settings.iface); };
  if (!settings.use_verbs || std::ranges::any_of(interfaces_, is_named))
    throw Error(FI_EINVAL, format("FI_KEEL_IFACE=\"%s\" names no usable interface; found: %s",
                                  settings.iface.c_str(), seen.empty() ? "none" : seen.c_str()));
}

bool Routes::has_ipv6() const {
  return std::ranges::any_of(interfaces_, [](const Interface& each) { return !each.ip.is_v4(); });
}

bool Routes::is_allowed(const Interface& interface) const {
  return problem_of(interface).empty() && (list_.empty() || interface.is_named(list_));
}

// An Address has room for only a few IP addresses. The best is followed by those that seem to lead
// somewhere. An IPv4 address also fits a sockaddr_in6, as the last resort.
void Routes::advertise(Address& self, int family) const {
  if (!only_.is_unspecified()) return self.add_ip(only_);
  std::vector<Interface> allowed;
  std::ranges::copy_if(interfaces_, std::back_inserter(allowed),
                       [&](const Interface& each) { return is_allowed(each); });
  if (allowed.size() >= Address::kMostIps)
    std::stable_partition(allowed.begin() + 1, allowed.end(), [](const Interface& each) {
      return each.has_neighbours && !is_bridge_or_tunnel(each);
    });
  for (const Interface& each : allowed)
    if (family == AF_INET6 && !each.ip.is_v4()) self.add_ip(each.ip);
  for (const Interface& each : allowed)
    if (each.ip.is_v4() || family != AF_INET) self.add_ip(each.ip);
}

// An interface with no carrier is included, since its cable may yet be mended.
bool Routes::suits_rails(const Interface& interface) const {
  if (!only_.is_unspecified() || !is_allowed(interface)) return false;
  return !list_.empty() || (!is_bridge_or_tunnel(interface) &&
                            std::ranges::none_of(interfaces_, [&](const Interface& other) {
                              return interface.megabits != 0 && is_allowed(other) &&
                                     !is_bridge_or_tunnel(other) &&
                                     other.megabits > kFarSlower * interface.megabits;
                            }));
}

std::vector<RailAddress> Routes::rails_beside(const Ip& own, const Ip& peer) const {
  const auto used = std::ranges::find(interfaces_, own, &Interface::ip);
  if (used == interfaces_.end()) return {};
  std::set<std::string> names{used->name};
  std::vector<RailAddress> addresses;
  for (const Interface& each : interfaces_)
    if (suits_rails(each) && each.ip.is_v4() == own.is_v4() && names.insert(each.name).second)
      addresses.push_back({each.ip, each.netmask, !used->has_in_subnet(peer)});
  return addresses;
}

bool Routes::is_own(const Ip& ip) const {
  return ip.is_relative() ||
         std::ranges::any_of(interfaces_, [&](const Interface& each) { return each.ip == ip; });
}

std::vector<Ip> Routes::towards(const Address& peer) const {
  std::vector<Ip> ips = peer.ips();
  // A peer with no network can still be one of this host's.
  if (ips.front().is_unspecified()) ips.front() = Ip::resolve("127.0.0.1", true);
  // An address that is the same on every host would lead to ourselves.
  if (!peer.may_be_on(this_node())) std::erase_if(ips, [&](const Ip& ip) { return is_own(ip); });
  const auto promise = [&](const Ip& ip) {
    return std::tuple(!is_own(ip), std::ranges::any_of(interfaces_, [&](const Interface& each) {
      return problem_of(each).empty() && !is_bridge_or_tunnel(each) && each.has_in_subnet(ip);
    }));
  };
  std::stable_sort(ips.begin(), ips.end(),
                   [&](const Ip& one, const Ip& other) { return promise(one) > promise(other); });
  return ips;
}

}  // namespace keel::tcp
