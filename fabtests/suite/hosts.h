// Hosts that are network namespaces, joined by veth pairs.
#pragma once

#include <sched.h>

#include <algorithm>

#include "fabtests/suite/suite.h"

namespace keel::test {

class Host {
 public:
  explicit Host(Rank& own) : rank(own), peer(1 - own.index) {
    unsetenv("FI_KEEL_IFACE");
    CHECK(unshare(CLONE_NEWNET) == 0);
    shell("ip link set lo up");
    rank.barrier();
  }

  // In an address, "N" stands for 1 on the first host and 2 on the second.
  void add_network(const std::string& name, const std::string& address) const {
    if (rank.index == 0)
      shell("ip link add " + name + " type veth peer name " + name + " netns " +
            std::to_string(rank.pid_of(1)));
    rank.barrier();
    configure(name, address);
  }
  // An interface with an address, through which no other host can be reached.
  void add_dead_end(const std::string& name, const std::string& address) const {
    shell("ip link add " + name + " type veth peer name " + name + "x && ip link set " + name +
          "x up");
    configure(name, address);
  }
  // Both hosts must exchange data, and by these addresses.
  void expect_route(const std::string& address) const {
    Endpoint endpoint;
    join(rank, endpoint);
    exercise(endpoint, peer, kMiB);
    CHECK_EQ(endpoint.path(peer).path, FI_KEEL_PATH_TCP);
    CHECK_HAS(endpoint.path(peer).reason,
              "from " + numbered(address, rank.index) + " to " + numbered(address, peer));
    CHECK_THAT(endpoint.counter("tcp_sent_bytes"), >, 2 * kMiB);
    rank.barrier();
    rank.while_waiting = nullptr;
  }

  Rank& rank;
  const size_t peer;

 private:
  static std::string numbered(std::string address, size_t index) {
    std::ranges::replace(address, 'N', static_cast<char>('1' + index));
    return address;
  }
  void configure(const std::string& name, const std::string& address) const {
    shell("ip address add " + numbered(address, rank.index) + " dev " + name + " && ip link set " +
          name + " up");
    rank.barrier();
  }
};

inline void run_hosts(const std::function<void(Host&)>& body) {
  run(1, [&](Rank&) {
    enter_namespaces(0);
    run(2, [&](Rank& rank) {
      Host host(rank);
      body(host);
    });
  });
}

}  // namespace keel::test
