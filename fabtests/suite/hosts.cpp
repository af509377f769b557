// TCP between hosts. outages.cpp has networks that mend.
#include "fabtests/suite/hosts.h"

#include <unistd.h>

#include <csignal>
#include <set>

using namespace keel::test;
using std::chrono::seconds;

namespace {

// Well beyond the time in which a silent link is found out.
constexpr seconds kLongWait{20};

// `sends` is whether the survivor has bytes under way, or only waits.
void vanish(Host& host, bool has_met, bool sends) {
  setenv("FI_KEEL_PEER_TIMEOUT", "5 s", 1);
  Rank& rank = host.rank;
  Endpoint endpoint;
  join(rank, endpoint);
  const Shared shared(rank, endpoint, kMiB, 1);
  if (has_met) greet(endpoint, host.peer);
  rank.barrier();
  if (rank.index == 1) {
    // With its address gone, not even the kernel's reset gets out.
    shell("ip address flush dev lan");
    rank.reach(1);
    rank.kill(1);
  }
  rank.await_end(1);
  Bytes bytes(kMiB, 2);
  std::vector<Request> requests(sends ? 4 : 1);
  endpoint.receive(1, bytes.data(), 8, 0, requests[0]);
  if (sends) {
    send_with(endpoint, 1, bytes.data(), 8, 0, requests[1], FI_DELIVERY_COMPLETE);
    endpoint.send(1, bytes.data(), kMiB, 0, requests[2]);
    endpoint.read(1, bytes.data(), kMiB, shared.at(1), requests[3]);
  }
  doze_until(endpoint, [&] { return std::ranges::all_of(requests, &Request::done); });
  for (Request& request : requests) {
    CHECK_EQ(request.error, FI_EHOSTUNREACH);
    CHECK_HAS(request.error_text, "silent for 5 s (FI_KEEL_PEER_TIMEOUT)");
    CHECK_HAS(request.error_text, "does not reach the peer at");
    request.done = false;
  }
  poll_for(endpoint, std::chrono::milliseconds(100));
  CHECK(std::ranges::none_of(requests, &Request::done));
}

// The sender's kernel is left with bytes that it cannot send.
void stop_for_long(Host& host) {
  setenv("FI_KEEL_PEER_TIMEOUT", "5 s", 1);
  Rank& rank = host.rank;
  Endpoint endpoint;
  join(rank, endpoint);
  greet(endpoint, host.peer);
  Bytes bytes(64 * kKiB, rank.index);
  std::vector<Request> requests(400);
  if (rank.index == 1) {
    rank.reach(1);
    raise(SIGSTOP);
    for (size_t i = 0; i < requests.size(); ++i)
      endpoint.receive_now(0, bytes.data(), 64 * kKiB, i);
    CHECK(bytes.has(0));
  } else {
    rank.await(1, 1);
    for (size_t i = 0; i < requests.size(); ++i)
      endpoint.send(1, bytes.data(), bytes.size(), i, requests[i]);
    const auto end = Clock::now() + kLongWait;
    doze_until(endpoint, [&] { return Clock::now() > end; });
    CHECK(!requests.back().done);
    kill(rank.pid_of(1), SIGCONT);
    for (Request& request : requests) endpoint.wait(request);
  }
  CHECK(endpoint.counter("peers_lost") == 0 && endpoint.counter("peers_connected") == 1);
  rank.barrier();
}

// The host answers, so it is not dead, but nothing comes back from its port.
void drop_at_firewall(Host& host) {
  Rank& rank = host.rank;
  Endpoint endpoint;
  join(rank, endpoint);
  const std::string rule = " sport " + std::to_string(port_of(endpoint)) + " blackhole";
  if (rank.index == 1) shell("ip rule add" + rule);
  rank.barrier();
  Request request;
  if (rank.index == 0) {
    const CapturedErrors errors;
    endpoint.send(1, nullptr, 0, 0, request);
    doze_until(endpoint, [&] { return !errors.text().empty(); });
    CHECK_HAS(errors.text(), "a firewall drops that (see FI_KEEL_PORT_RANGE)");
    rank.reach(1);
  } else {
    doze_until(endpoint, [&] { return rank.step_of(0) == 1; });
    shell("ip rule delete" + rule);
    endpoint.receive(FI_ADDR_UNSPEC, nullptr, 0, 0, request);
  }
  endpoint.wait(request);
  rank.barrier();
}

// The first answer of the network is late, so the hello has to wait for the caller's next poll.
void compute_after_dialling(Host& host) {
  Rank& rank = host.rank;
  Endpoint endpoint;
  join(rank, endpoint);
  if (rank.index == 1) shell("ip link set lan arp off");
  rank.barrier();
  Request request;
  if (rank.index == 0) {
    endpoint.send(1, nullptr, 0, 0, request);
    rank.reach(1);
    std::this_thread::sleep_for(kLongWait);
  } else {
    rank.await(0, 1);
    shell("ip link set lan arp on");
    endpoint.receive(FI_ADDR_UNSPEC, nullptr, 0, 0, request);
  }
  doze_until(endpoint, [&] { return request.done; });
  CHECK(request.error == 0 && endpoint.counter("tcp_redials") == 0);
  rank.barrier();
}

void know_by_two_addresses(Host& host) {
  Rank& rank = host.rank;
  host.add_network("lan2", "203.0.113.N/24");
  Options options;
  options.service = rank.index == 1 ? "7000" : nullptr;
  options.info_flags = FI_SOURCE;
  Endpoint endpoint(rank.index == 1 ? options : Options());
  rank.barrier();
  if (rank.index == 1) return doze_until(endpoint, [&] { return rank.step_of(0) == 1; });
  for (const auto& [ip, error] : {std::pair{"198.51.100.2", 0}, {"203.0.113.2", FI_EISCONN}}) {
    const fi_addr_t server = insert_text(endpoint, ip, "7000");
    Request request;
    endpoint.send(server, nullptr, 0, 0, request);
    doze_until(endpoint, [&] { return request.done; });
    CHECK_EQ(request.error, error);
  }
  rank.reach(1);
}

}  // namespace

TEST_IN(kHosts, a_completed_send_outlives_its_sender_however_small_the_socket_buffer) {
  const Setting silent = no_async_progress();
  for (const size_t size : {4 * kKiB, 60 * kKiB, 128 * kKiB}) {
    run_hosts([&](Host& host) {
      write_file("/proc/sys/net/ipv4/tcp_wmem", "4096 8192 8192");
      host.add_network("lan", "198.51.100.N/24");
      Endpoint endpoint;
      join(host.rank, endpoint);
      greet(endpoint, host.peer);
      Bytes bytes(size, host.rank.index);
      if (host.rank.index == 0) {
        endpoint.send_now(1, bytes.data(), size);
        host.rank.kill(0);
      }
      endpoint.receive_now(0, bytes.data(), size);
      CHECK(bytes.has(0) && endpoint.counter("tcp_eager_bytes") > size);
    });
  }
}

TEST_IN(kHosts, hosts_meet_by_ipv4_or_by_ipv6_alone) {
  for (const auto& [address, suffix] :
       {std::pair{"198.51.100.N", "/24"}, std::pair{"2001:db8::N", "/64 nodad"}}) {
    run_hosts([address = std::string(address), suffix = suffix](Host& host) {
      host.add_network("lan", address + suffix);
      host.expect_route(address);
    });
  }
}

TEST_IN(kHosts, the_interface_that_reaches_the_peer_is_found_among_those_that_do_not) {
  run_hosts([](Host& host) {
    host.add_dead_end("docker0", "172.17.0.1/16");
    host.add_dead_end("tun0", "10.8.0.N/24");
    host.add_network("unplugged", "10.1.0.N/24");
    shell("ip link set unplugged down");
    host.add_dead_end("bmc", "10.2.0.1/24");
    host.add_dead_end("storage", "10.3.0.N/24");
    host.add_network("lan", "198.51.100.N/24");
    host.expect_route("198.51.100.N");
  });
}

TEST_IN(kHosts, a_fifth_interface_is_offered_if_it_has_a_neighbour) {
  run_hosts([](Host& host) {
    for (const std::string number : {"1", "2", "3", "4"})
      host.add_dead_end("dead" + number, "10." + number + ".N.1/24");
    host.add_network("lan", "198.51.100.N/24");
    // As a launcher's traffic would have done. Nothing listens there.
    shell("timeout 20 bash -c ': >/dev/tcp/198.51.100." + std::to_string(host.peer + 1) +
          "/1' 2>&1 | grep -q refused");
    setenv("FI_KEEL_PEER_TIMEOUT", "5 s", 1);
    host.expect_route("198.51.100.N");
  });
}

TEST_IN(kHosts, an_interface_can_be_chosen_by_name) {
  run_hosts([](Host& host) {
    host.add_network("lan", "198.51.100.N/24");
    host.add_network("wg0", "203.0.113.N/24");
    host.expect_route("198.51.100.N");
    setenv("FI_KEEL_IFACE", "wg0", 1);
    host.expect_route("203.0.113.N");
    setenv("FI_KEEL_IFACE", "wg9", 1);
    const CapturedErrors errors;
    CHECK_HAS(thrown_by([] { const Endpoint endpoint; }), "Invalid argument");
    CHECK_HAS(errors.text(), "FI_KEEL_IFACE=\"wg9\" names no usable interface; found: lan (198.");
  });
}

TEST_IN(kHosts, containers_that_share_only_a_network_use_it_with_no_setting) {
  run_hosts([](Host& host) {
    unsetenv("FI_KEEL_TRANSPORTS");
    CHECK(unshare(CLONE_NEWNS) == 0);
    for (const char* directory : {"/dev/shm", "/sys/class"}) mount_tmpfs(directory);
    host.add_network("lan", "198.51.100.N/24");
    // With no RDMA device, TCP is nothing to remark on.
    const CapturedErrors errors;
    host.expect_route("198.51.100.N");
    CHECK_EQ(errors.text(), "");
  });
}

TEST_IN(kHosts, with_no_route_the_error_names_each_address) {
  run_hosts([](Host& host) {
    host.add_dead_end("one", "10.1.N.1/24");
    host.add_dead_end("two", "10.2.N.1/24");
    setenv("FI_KEEL_PEER_TIMEOUT", "100 ms", 1);
    Endpoint endpoint;
    join(host.rank, endpoint);
    if (host.rank.index == 0)
      expect_failure(endpoint, 1, FI_EHOSTUNREACH,
                     "at 10.1.2.1 (Network is unreachable) or 10.2.2.1 (Network is unreachable)");
    host.rank.barrier();
  });
}

TEST_IN(kHosts, endpoints_listen_within_the_port_range_until_it_is_used_up) {
  run_hosts([](Host& host) {
    host.add_network("lan", "198.51.100.N/24");
    setenv("FI_KEEL_PORT_RANGE", "5000-5001", 1);
    host.expect_route("198.51.100.N");
    const Endpoint first;
    const Endpoint second;
    CHECK(std::set{port_of(first), port_of(second)} == std::set<uint16_t>{5000, 5001});
    const CapturedErrors errors;
    CHECK_HAS(thrown_by([] { const Endpoint third; }), "Address already in use");
    CHECK_HAS(errors.text(), "FI_KEEL_PORT_RANGE");
  });
}

// Each mostly waits, so they run at once.
TEST_IN(kHosts, a_vanished_host_is_told_from_other_long_waits) {
  const Setting silent = no_async_progress();
  const std::function<void(Host&)> cases[] = {[](Host& host) { vanish(host, true, true); },
                                              [](Host& host) { vanish(host, true, false); },
                                              [](Host& host) { vanish(host, false, true); },
                                              stop_for_long,
                                              drop_at_firewall,
                                              compute_after_dialling,
                                              know_by_two_addresses};
  run_job(std::size(cases), [&](Rank& job) {
    run_hosts([&](Host& host) {
      host.add_network("lan", "198.51.100.N/24");
      cases[job.index](host);
    });
  });
}

// Both hosts have the client's IP address, on an interface that leads nowhere.
TEST_IN(kHosts, a_servers_client_cannot_take_the_place_of_another) {
  for (const bool is_connected : {true, false}) {
    run_hosts([&](Host& host) {
      Rank& rank = host.rank;
      host.add_network("lan", "198.51.100.N/24");
      host.add_dead_end("own", "203.0.113.9/24");
      const auto bound = [](const char* ip, const char* port) {
        Options options = serving();
        options.node = ip;
        options.service = port;
        options.info_flags = FI_SOURCE;
        return options;
      };
      Endpoint client(bound("203.0.113.9", "7001"));
      const fi_addr_t server_at = insert_text(client, "198.51.100.1", "7000");
      if (rank.index == 1) {
        rank.barrier();
        const CapturedErrors said;
        expect_failure(client, server_at, FI_EADDRINUSE, "an address that is not its own");
        return rank.barrier();
      }
      Endpoint server(bound("198.51.100.1", "7000"));
      const fi_addr_t client_at = server.insert(client.name());
      const auto exchange = [&] {
        client.send_now(server_at, nullptr, 0);
        server.receive_now(client_at, nullptr, 0);
        server.send_now(client_at, nullptr, 0);
        client.receive_now(server_at, nullptr, 0);
      };
      if (is_connected) exchange();
      rank.while_waiting = [&] { server.poll(), client.poll(); };
      rank.barrier();
      rank.barrier();
      exchange();
      CHECK(server.counter("peers_connected") == 1 && server.counter("peers_lost") == 0);
    });
  }
}
