// Ethernet that fails between two hosts, and mends.
#include "fabtests/suite/hosts.h"

using namespace keel::test;

namespace {

// With `dropped`, what this host sends goes to a hardware address that nobody has, so neither
// kernel hears of any error.
enum class Outage { dropped, down };

void set(const Host& host, Outage outage, const std::string& name, bool is_on) {
  const std::string neighbour = (name == "lan" ? "198.51.100." : "203.0.113.") +
                                std::to_string(host.peer + 1) + " dev " + name;
  shell(outage == Outage::down ? "ip link set " + name + (is_on ? " down" : " up")
        : is_on ? "ip neighbour replace " + neighbour + " lladdr 02:00:00:00:00:99 nud permanent"
                : "ip neighbour delete " + neighbour);
}

void doze_in_round(Traffic& traffic, const std::function<void()>& meanwhile) {
  traffic.round([&] {
    meanwhile();
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  });
}

// The outage lasts until the first host has printed that its peer is silent.
void outlast(Host& host, Outage outage, bool has_met) {
  Rank& rank = host.rank;
  const CapturedErrors said;
  Endpoint endpoint;
  join(rank, endpoint);
  Traffic traffic(rank, endpoint, kMiB);
  if (has_met) traffic.round();
  if (rank.index == 1) set(host, outage, "lan", true);
  rank.barrier();
  bool is_mended = false;
  doze_in_round(traffic, [&] {
    if (rank.index == 0 && said.text().find("has been silent for 10 s") != std::string::npos)
      rank.reach(1);
    if (rank.index == 1 && rank.step_of(0) == 1 && !std::exchange(is_mended, true))
      set(host, outage, "lan", false);
  });
  traffic.round();
  CHECK(endpoint.counter("outages_survived") == 1 && endpoint.counter("peers_lost") == 0);
  if (rank.index == 0) {
    CHECK_HAS(said.text(), "Waiting for it for up to 15 min (FI_KEEL_PEER_TIMEOUT)");
    await_line(endpoint, said, "is reached again after");
    CHECK(std::ranges::count(said.text(), '\n') == 2 && endpoint.counter("outage_ms") >= 10000);
  }
  rank.barrier();
}

void lose_one_of_two(Host& host, Outage outage) {
  Rank& rank = host.rank;
  host.add_network("lan2", "203.0.113.N/24");
  const CapturedErrors said;
  Endpoint endpoint;
  join(rank, endpoint);
  Traffic traffic(rank, endpoint, kMiB);
  traffic.round();
  const auto is_on_first = [&] {
    return std::strstr(endpoint.path(host.peer).reason, "to 198.51.100.") != nullptr;
  };
  for (int round = 0; round < 2; ++round) {
    const bool was_on_first = is_on_first();
    const std::string name = was_on_first ? "lan" : "lan2";
    rank.barrier();
    if (rank.index == 1) set(host, outage, name, true);
    rank.barrier();
    doze_in_round(traffic, [] {});
    CHECK(is_on_first() != was_on_first);
    if (rank.index == 1) set(host, outage, name, false);
  }
  await_line(endpoint, said, "is reached again after");
  rank.barrier();
}

// The sender makes no call after its inject, and the receiver has nothing to send.
void lose_one_while_computing(Host& host) {
  Rank& rank = host.rank;
  unsetenv("FI_KEEL_ASYNC_PROGRESS");
  host.add_network("lan2", "203.0.113.N/24");
  Endpoint endpoint;
  join(rank, endpoint);
  greet(endpoint, host.peer);
  const bool is_on_first =
      std::strstr(endpoint.path(host.peer).reason, "to 198.51.100.") != nullptr;
  rank.wait_until("the counts", [&] { return endpoint.counter("replay_bytes") == 0; });
  rank.barrier();
  if (rank.index == 0) {
    set(host, Outage::dropped, is_on_first ? "lan" : "lan2", true);
    endpoint.inject(1, nullptr, 0, 0);
    while_computing(rank, [&] { rank.await(1, 1); });
    return CHECK_EQ(endpoint.counter("packets_replayed"), 1);
  }
  Request request;
  endpoint.receive(FI_ADDR_UNSPEC, nullptr, 0, 0, request);
  doze_until(endpoint, [&] { return request.done; });
  rank.reach(1);
}

// The peer has died in the outage, and its host says so afterwards.
void die_in_the_outage(Host& host) {
  Rank& rank = host.rank;
  Endpoint endpoint;
  join(rank, endpoint);
  greet(endpoint, host.peer);
  rank.barrier();
  if (rank.index == 1) {
    // A child keeps the host alive. It must not poll its parent's endpoint.
    rank.while_waiting = nullptr;
    if (fork() == 0) thrown_by([&] { rank.await(0, 2); }), _exit(0);
    rank.await(0, 1);
    rank.kill(1);
  }
  set(host, Outage::down, "lan", true);
  rank.reach(1);
  rank.await_end(1);
  const CapturedErrors said;
  Request request;
  send_with(endpoint, 1, nullptr, 0, 0, request, FI_DELIVERY_COMPLETE);
  doze_until(endpoint, [&] { return !said.text().empty(); });
  CHECK(!request.done);
  set(host, Outage::down, "lan", false);
  CHECK_EQ(endpoint.outcome(request), FI_ECONNRESET);
  rank.reach(2);
}

}  // namespace

// Each mostly waits, so they run at once.
TEST_IN(kHosts, outages_are_waited_out_and_a_second_interface_takes_over) {
  const Setting silent = no_async_progress();
  const std::function<void(Host&)> cases[] = {
      [](Host& host) { outlast(host, Outage::dropped, true); },
      [](Host& host) { outlast(host, Outage::dropped, false); },
      [](Host& host) { outlast(host, Outage::down, true); },
      [](Host& host) { outlast(host, Outage::down, false); },
      [](Host& host) { lose_one_of_two(host, Outage::dropped); },
      [](Host& host) { lose_one_of_two(host, Outage::down); },
      lose_one_while_computing,
      die_in_the_outage};
  run_job(std::size(cases), [&](Rank& job) {
    run_hosts([&](Host& host) {
      host.add_network("lan", "198.51.100.N/24");
      cases[job.index](host);
    });
  });
}
