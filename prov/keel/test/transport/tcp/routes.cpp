#include "transport/tcp/routes.h"

#include <net/if.h>

#include "fabtests/harness/runner.h"

using namespace keel;

namespace {

Interface named(const char* name, const char* ip, unsigned megabits = 0,
                unsigned flags = IFF_UP | IFF_RUNNING) {
  const Ip address = Ip::resolve(ip, true);
  return {name, address, Ip::resolve(address.is_v4() ? "255.255.255.0" : "ffff:ffff::", true),
          flags, megabits};
}

std::string listed(const std::vector<Ip>& ips) {
  std::string text;
  for (const Ip& ip : ips) text += (text.empty() ? "" : " ") + ip.text();
  return text;
}

// As a peer gets them, out of 32 bytes.
std::string offered(const std::vector<Interface>& interfaces) {
  Address self = Address::of_new_endpoint();
  tcp::Routes(interfaces, {}, {}).advertise(self);
  return listed(Address::from_bytes(self.to_bytes().data()).ips());
}

}  // namespace

TEST(the_fastest_interfaces_are_offered_and_bridges_and_tunnels_last) {
  std::vector interfaces{named("lo", "127.0.0.1"),
                         named("docker0", "172.17.0.1", 10000),
                         named("eth0", "10.0.0.1", 1000),
                         named("eth1", "10.0.1.1", 25000),
                         named("eth2", "10.0.2.1", 99999, 0),
                         named("eth0", "2001:db8::1", 1000)};
  CHECK_EQ(offered(interfaces), "10.0.1.1 10.0.0.1 172.17.0.1");
  interfaces.push_back(named("vpn", "10.8.0.1", 0, IFF_UP | IFF_RUNNING | IFF_POINTOPOINT));
  interfaces.push_back(named("eth3", "10.0.3.1", 100));
  CHECK_EQ(offered(interfaces), "10.0.1.1 10.0.0.1 10.0.3.1 172.17.0.1");
}

TEST(a_host_whose_network_is_ipv6_offers_that_before_a_bridge) {
  CHECK_EQ(offered({named("docker0", "172.17.0.1"), named("eth0", "fe80::1"),
                    named("eth0", "2001:db8::1")}),
           "2001:db8::1");
}

TEST(a_shared_subnet_is_tried_first_and_an_own_address_not_at_all) {
  const tcp::Routes routes({named("docker0", "172.17.0.1"), named("eth0", "10.0.0.1")}, {}, {});
  Address peer = Address::of_new_endpoint();
  for (const char* ip : {"172.17.0.1", "10.0.9.2", "10.0.0.2"}) peer.add_ip(Ip::resolve(ip, true));
  CHECK_EQ(listed(routes.towards(peer)), "10.0.0.2 10.0.9.2 172.17.0.1");
  peer.node ^= 2;
  CHECK_EQ(listed(routes.towards(peer)), "10.0.0.2 10.0.9.2");
}

TEST(rails_leave_out_bridges_tunnels_and_a_far_slower_network_unless_those_are_listed) {
  const std::vector interfaces{
      named("eth0", "10.0.0.1", 25000), named("eth0", "10.0.5.1", 25000),
      named("eth1", "10.0.1.1", 10000), named("eth1", "2001:db8::1", 10000),
      named("bmc", "10.0.2.1", 1000),   named("docker0", "172.17.0.1", 10000),
      named("tun0", "10.8.0.1"),        named("ens5", "10.0.3.1")};
  const auto rails_with = [&](const char* iface) {
    Settings settings;
    settings.iface = iface;
    std::vector<Ip> ips;
    for (const RailAddress& each :
         tcp::Routes(interfaces, settings, {})
             .rails_beside(interfaces[0].ip, Ip::resolve("10.0.0.2", true)))
      ips.push_back(each.ip);
    return listed(ips);
  };
  CHECK_EQ(rails_with(""), "10.0.1.1 10.0.3.1");
  CHECK_EQ(rails_with("eth0"), "");
  CHECK_EQ(rails_with("eth0, bmc,10.8.0.1"), "10.0.2.1 10.8.0.1");
}
