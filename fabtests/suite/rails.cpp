// Large transfers that share several cables, ports or streams.
#include "fabtests/suite/hosts.h"

using namespace keel::test;

namespace {

constexpr const char* kSecondCable = "to 203.0.113.";

uint64_t bytes_on(const Endpoint& endpoint, size_t peer, const std::string& route) {
  uint64_t bytes = 0;
  for (const Endpoint::Rail& rail : endpoint.rails(peer))
    bytes += rail.route.find(route) != std::string::npos ? rail.bytes : 0;
  return bytes;
}

void exchange_with(Endpoint& endpoint, size_t peer, size_t size) {
  const Bytes out(size, peer);
  Bytes in(size, 7);
  Request request;
  endpoint.receive(peer, in.data(), size, 0, request);
  endpoint.send_now(peer, out.data(), size);
  endpoint.wait(request);
  CHECK(in.has(1 - peer));
}

// A message, a put and a get must each have pieces on that route, in both directions at once.
void expect_striping(Rank& rank, Endpoint& endpoint, const std::string& route, size_t size) {
  const size_t peer = 1 - rank.index;
  const Shared readable(rank, endpoint, size, 10 + rank.index);
  Shared writable(rank, endpoint, size, 0);
  uint64_t seed = 20;
  const std::function<void()> steps[] = {
      [&] { exchange_with(endpoint, peer, size); },
      [&] {
        const Bytes out(size, ++seed);
        Request request;
        endpoint.write(peer, out.data(), size, writable.at(peer), request);
        endpoint.wait(request);
        rank.barrier();
        CHECK(writable.bytes.has(seed));
      },
      [&] {
        Bytes in(size, 0);
        Request request;
        endpoint.read(peer, in.data(), size, readable.at(peer), request);
        endpoint.wait(request);
        CHECK(in.has(10 + peer));
      }};
  for (const auto& step : steps) {
    uint64_t before = 0;
    repeat_until(
        rank, "pieces on the rail",
        [&] {
          before = bytes_on(endpoint, peer, route);
          rank.barrier();
          step();
        },
        [&] { return bytes_on(endpoint, peer, route) > before; });
  }
  double shares = 0;
  for (const Endpoint::Rail& rail : endpoint.rails(peer)) shares += rail.share;
  CHECK(shares > 0 && shares < 1.001 && endpoint.counter("rail_bytes") > 0);
  CHECK(endpoint.counter("peers_connected") == 1 && endpoint.counter("outages_survived") == 0);
}

// `total` must be enough traffic to open rails where they are allowed.
void expect_no_rails(Rank& rank, Endpoint& endpoint, size_t size, size_t total) {
  for (size_t sent = 0; sent < total; sent += size) exchange_with(endpoint, 1 - rank.index, size);
  CHECK(endpoint.counter("rails") == 0 && endpoint.counter("rails_opened") == 0);
  rank.barrier();
}

void add_two_cables(const Host& host) {
  host.add_network("lan", "198.51.100.N/24");
  host.add_network("lan2", "203.0.113.N/24");
}

// The second cable must carry traffic before `harm`, none after it, and some again after `mend`.
void lose_a_rail(Rank& rank, Endpoint& endpoint, const std::string& route, size_t size,
                 const std::function<void()>& harm, const std::function<void()>& mend) {
  const size_t peer = 1 - rank.index;
  const CapturedErrors said;
  Traffic traffic(rank, endpoint, size);
  const auto round = [&] { traffic.round(); };
  const auto is_used = [&] { return bytes_on(endpoint, peer, route) != 0; };
  repeat_until(rank, "the rail", round, [&] { return bytes_on(endpoint, peer, route) > 2 * kMiB; });
  bool is_harmed = rank.index != 0;
  traffic.round([&] {
    if (!std::exchange(is_harmed, true)) harm();
  });
  repeat_until(rank, "the rail to go", round, [&] {
    const std::vector<uint64_t> failures = rank.gather(endpoint.counter("rails_failed"));
    return failures[0] + failures[1] != 0 && !is_used();
  });
  if (endpoint.counter("rails_failed") != 0) await_line(endpoint, said, "is left out for now");
  rank.barrier();
  if (rank.index == 0) mend();
  repeat_until(rank, "the rail to come back", round, is_used);
  CHECK(endpoint.counter("outages_survived") == 0 && endpoint.counter("peers_lost") == 0);
  rank.barrier();
}

void use_ports(const std::string& ports) {
  setenv("FI_KEEL_IFACE", ports.c_str(), 1);
  setenv("SLURM_LOCALID", "0", 1);
}

}  // namespace

TEST_IN(kHosts, two_cables_share_large_transfers_and_bridges_and_tunnels_do_not) {
  run_hosts([](Host& host) {
    add_two_cables(host);
    host.add_network("docker0", "192.0.2.N/28");
    host.add_network("wg0", "192.0.2.10N/28");
    Endpoint endpoint;
    join(host.rank, endpoint);
    expect_no_rails(host.rank, endpoint, 200 * kKiB, 16 * kMiB);
    expect_striping(host.rank, endpoint, kSecondCable, 3 * kMiB + 1);
    CHECK_EQ(bytes_on(endpoint, host.peer, "192.0.2."), 0);
    const std::string report = keel_info(std::to_string(host.rank.pid_of(host.peer)));
    CHECK_HAS(report, "route from 203.0.113.");
    CHECK_HAS(report, ", percent ");
    host.rank.barrier();
  });
}

TEST_IN(kHosts, rails_open_and_carry_while_both_applications_compute) {
  run_hosts([](Host& host) {
    add_two_cables(host);
    // So that the rail is up before the first message is through.
    shell("tc qdisc add dev lan root tbf rate 100mbit burst 64k latency 50ms");
    Endpoint endpoint;
    join(host.rank, endpoint);
    Bytes bytes(32 * kMiB, host.rank.index);
    Request request;
    host.rank.index == 0 ? endpoint.send(1, bytes.data(), bytes.size(), 0, request)
                         : endpoint.receive(0, bytes.data(), bytes.size(), 0, request);
    if (host.rank.index == 1)
      while_computing(host.rank, [&] {
        host.rank.wait_until("the bytes", [&] {
          std::this_thread::sleep_for(std::chrono::milliseconds(20));
          return endpoint.counter("rail_bytes") > bytes.size() / 2;
        });
      });
    while_computing(host.rank, [&] { host.rank.barrier(); });
    endpoint.wait(request);
    CHECK(bytes.has(0));
    host.rank.barrier();
  });
}

TEST_IN(kHosts | kSleeps, a_cable_that_fails_or_crawls_is_left_out_until_it_mends) {
  const std::pair<const char*, const char*> faults[] = {
      {"ip link set lan2 down", "ip link set lan2 up"},
      {"tc qdisc replace dev lan2 root tbf rate 50kbit burst 2k latency 50ms",
       "tc qdisc delete dev lan2 root"}};
  run_job(std::size(faults), [&](Rank& job) {
    run_hosts([&](Host& host) {
      add_two_cables(host);
      setenv("FI_KEEL_MAX_RAILS", "2", 1);
      Endpoint endpoint;
      join(host.rank, endpoint);
      const auto& fault = faults[job.index];
      lose_a_rail(
          host.rank, endpoint, kSecondCable, 2 * kMiB, [&] { shell(fault.first); },
          [&] { shell(fault.second); });
    });
  });
}

TEST_IN(kHosts | kSleeps, packets_leave_a_cable_that_crawls_for_one_that_does_not) {
  run_hosts([](Host& host) {
    add_two_cables(host);
    setenv("FI_KEEL_MAX_RAILS", "2", 1);
    Endpoint endpoint;
    join(host.rank, endpoint);
    expect_striping(host.rank, endpoint, kSecondCable, 2 * kMiB);
    const CapturedErrors said;
    if (host.rank.index == 0)
      shell("tc qdisc add dev lan root tbf rate 200kbit burst 2k latency 1s");
    Bytes bytes(16 * kMiB, host.rank.index);
    host.rank.index == 0 ? endpoint.send_now(1, bytes.data(), bytes.size())
                         : void(endpoint.receive_now(0, bytes.data(), bytes.size()));
    CHECK(bytes.has(0));
    CHECK_HAS(endpoint.path(host.peer).reason, kSecondCable);
    if (host.rank.index == 1) await_line(endpoint, said, "the connection crawled");
    host.rank.barrier();
  });
}

TEST_IN(kHosts, a_network_that_is_far_slower_is_given_up) {
  run_hosts([](Host& host) {
    add_two_cables(host);
    shell("tc qdisc add dev lan2 root tbf rate 40mbit burst 16k latency 200ms");
    setenv("FI_KEEL_MAX_RAILS", "2", 1);
    Endpoint endpoint;
    join(host.rank, endpoint);
    repeat_until(
        host.rank, "the rail to go", [&] { exchange_with(endpoint, host.peer, 4 * kMiB); },
        [&] { return endpoint.counter("rail_bytes") != 0 && endpoint.counter("rails") == 0; });
  });
}

// A flow's port chooses its class. Two that share one gain nothing, and a later trial has others.
TEST_IN(kHosts | kSleeps, more_streams_stay_only_where_they_are_faster) {
  run_job(2, [](Rank& job) {
    run_hosts([&](Host& host) {
      const bool is_per_flow = job.index == 0;
      host.add_network("lan", "198.51.100.N/24");
      shell(is_per_flow
                ? "(echo qdisc add dev lan root handle 1: htb; for n in $(seq 64); do "
                  "echo class add dev lan parent 1: classid 1:$n htb rate 80mbit quantum 9000; "
                  "echo filter add dev lan parent 1: protocol ip prio 1 u32 match ip dport $((n * "
                  "2 % 128)) 0x7e flowid 1:$n; "
                  "done) | tc -batch -"
                : "tc qdisc add dev lan root tbf rate 160mbit burst 32k latency 50ms");
      setenv("FI_KEEL_MAX_RAILS", "4", 1);
      Endpoint endpoint;
      join(host.rank, endpoint);
      Bytes bytes(kMiB, host.rank.index);
      const auto step = [&] {
        host.rank.index == 0 ? endpoint.send_now(1, bytes.data(), bytes.size())
                             : void(endpoint.receive_now(0, bytes.data(), bytes.size()));
      };
      // Four are tried only once two have won.
      repeat_until(host.rank, "a verdict", step, [&] {
        return host.rank.index == 0 || (endpoint.counter("rail_bytes") != 0 &&
                                        endpoint.counter("rails") == (is_per_flow ? 3 : 0));
      });
      CHECK(bytes.has(0) && (host.rank.index == 1 || endpoint.counter("rails_opened") == 0));
    });
  });
}

TEST_IN(kHosts, settings_choose_the_rails_and_a_server_has_none) {
  run_hosts([](Host& host) {
    add_two_cables(host);
    host.add_network("wg0", "192.0.2.N/24");
    const auto with_endpoint = [&](const Options& options, const auto& body) {
      Endpoint endpoint(options);
      join(host.rank, endpoint);
      body(endpoint);
      host.rank.barrier();
      host.rank.while_waiting = nullptr;
    };
    const auto has_none = [&](Endpoint& endpoint) {
      expect_no_rails(host.rank, endpoint, 2 * kMiB, 32 * kMiB);
    };
    with_endpoint(serving(), has_none);
    {
      // A limit on one side is enough.
      const Setting off("FI_KEEL_MAX_RAILS", host.rank.index == 0 ? "1" : "8");
      with_endpoint({}, has_none);
    }
    setenv("FI_KEEL_IFACE", "lan, wg0", 1);
    with_endpoint({}, [&](Endpoint& endpoint) {
      expect_striping(host.rank, endpoint, "to 192.0.2.", 2 * kMiB);
      CHECK_EQ(bytes_on(endpoint, host.peer, kSecondCable), 0);
    });
  });
}

TEST_IN(kTcp, a_host_opens_no_rails_to_itself) {
  run_pair(
      [](Rank& rank, Endpoint& endpoint) { expect_no_rails(rank, endpoint, 2 * kMiB, 16 * kMiB); });
}

TEST_IN(kImitated, a_rank_stripes_over_the_ports_that_its_node_leaves_free) {
  for (const char* ranks : {"1", "2(x3)"}) {
    const Setting local("SLURM_STEP_TASKS_PER_NODE", ranks);
    run(2, [&](Rank& rank) {
      use_ports("rxe0,rxe1");
      Endpoint endpoint(with_mr_mode(0));
      join(rank, endpoint);
      if (ranks[0] != '1') return expect_no_rails(rank, endpoint, kMiB, 8 * kMiB);
      expect_striping(rank, endpoint, "from rxe1", kMiB);
      // Each device registers a buffer once, however it is divided.
      const HugeBuffer buffer(2 * kMiB);
      const uint64_t misses = endpoint.counter("mr_misses");
      const uint64_t before = endpoint.counter("rail_bytes");
      for (size_t round = 0; round < 4; ++round)
        rank.index == 0 ? endpoint.send_now(1, buffer.data, buffer.size)
                        : void(endpoint.receive_now(0, buffer.data, buffer.size));
      CHECK_EQ(endpoint.counter("mr_misses") - misses, 2);
      CHECK(rank.index == 0 || endpoint.counter("rail_bytes") > before);
      rank.barrier();
    });
  }
}

// This group has the newer kernel. On a busy host, the older one's soft RoCE would now and then
// stop the ordered link too.
TEST_IN(kImitated, a_silent_port_is_left_out_of_the_rails_until_it_mends) {
  with_second_ports([] {
    const auto set_loss = [](const std::string& loss) {
      shell("for link in spare0 spare1; do tc qdisc replace dev $link root netem loss " + loss +
            "; done");
    };
    set_loss("0%");
    run(2, [&](Rank& rank) {
      const std::string second = "rxe" + std::to_string(rank.index + 2);
      use_ports("rxe" + std::to_string(rank.index) + "," + second);
      Endpoint endpoint(with_mr_mode(0));
      join(rank, endpoint);
      lose_a_rail(
          rank, endpoint, "from " + second, 768 * kKiB, [&] { set_loss("100%"); },
          [&] { set_loss("0%"); });
    });
  });
}
