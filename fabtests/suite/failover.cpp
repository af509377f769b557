// RDMA ports that fall silent, and come back.
#include "fabtests/harness/nic.h"
#include "fabtests/suite/suite.h"

using namespace keel::test;

namespace {

// A queueing discipline that is added or replaced would fail sends at once, which is no silence.
void with_cable(const std::function<void()>& body) {
  with_network("for link in veth0 veth1; do tc qdisc add dev $link root netem; done",
               "tc qdisc del dev veth0 root && tc qdisc del dev veth1 root", body);
}

void set_loss(Rank& rank, int percent) {
  rank.barrier();
  if (rank.index == 0)
    shell("for link in veth0 veth1; do tc qdisc change dev $link root netem loss " +
          std::to_string(percent) + "%; done");
  rank.barrier();
}

// Returns when both ranks have a path whose reason has that text.
void go_on_until(Rank& rank, Endpoint& endpoint, Traffic& traffic, const std::string& text) {
  repeat_until(
      rank, text.c_str(), [&] { traffic.round(); },
      [&] { return std::strstr(endpoint.path(1 - rank.index).reason, text.c_str()) != nullptr; });
}

}  // namespace

// The device serves the puts, and some are under way when the port falls silent.
TEST_IN(kDisposable, a_silent_port_is_left_for_tcp_and_taken_up_again) {
  with_cable([] {
    for (const bool is_introduced : {false, true}) {
      const Setting device("KEEL_TEST_NIC", is_introduced ? "mlx5" : "");
      run(2, [&](Rank& rank) {
        nic.has_ipoib = !is_introduced;
        setenv("FI_KEEL_TRANSPORTS", "verbs,tcp", 1);
        const CapturedErrors said;
        Endpoint endpoint;
        join(rank, endpoint);
        Traffic traffic(rank, endpoint, 100 * kKiB);
        go_on_until(rank, endpoint, traffic, "through rxe");
        set_loss(rank, 100);
        traffic.round();
        CHECK_EQ(endpoint.path(1 - rank.index).path, FI_KEEL_PATH_TCP);
        const uint64_t served = endpoint.counter("verbs_rma_requests");
        set_loss(rank, 0);
        go_on_until(rank, endpoint, traffic, "through rxe");
        traffic.round();
        CHECK(endpoint.counter("verbs_rma_requests") > served &&
              endpoint.counter("path_changes") == 2);
        await_line(endpoint, said, "has moved from verbs to TCP");
        await_line(endpoint, said, "has moved from TCP to verbs");
        rank.barrier();
      });
    }
  });
}

TEST_IN(kDisposable, an_outage_of_verbs_alone_is_waited_out) {
  with_cable([] {
    for (const bool has_met : {true, false}) {
      run_pair([&](Rank& rank, Endpoint& endpoint) {
        const CapturedErrors said;
        Traffic traffic(rank, endpoint, 100 * kKiB);
        if (has_met) traffic.round();
        set_loss(rank, 100);
        bool is_mended = rank.index != 0;
        traffic.round([&] {
          // The calls of two rounds have met silence.
          if (is_mended || endpoint.counter("verbs_connect_retries") < 2) return;
          shell("for link in veth0 veth1; do tc qdisc change dev $link root netem loss 0%; done");
          is_mended = true;
        });
        traffic.round();
        CHECK(is_mended && endpoint.counter("peers_lost") == 0);
        CHECK(rank.index != 0 || endpoint.counter("outages_survived") == 1);
      });
    }
  });
}

TEST_IN(kDisposable, a_second_port_stands_in_for_a_silent_one) {
  with_second_ports([] {
    with_cable([] {
      for (const char* transports : {"verbs", "verbs,tcp"}) {
        run(2, [&](Rank& rank) {
          const std::string first = "rxe" + std::to_string(rank.index);
          const std::string second = "rxe" + std::to_string(rank.index + 2);
          setenv("FI_KEEL_TRANSPORTS", transports, 1);
          setenv("FI_KEEL_IFACE", (first + "," + second).c_str(), 1);
          setenv("SLURM_LOCALID", "0", 1);
          const CapturedErrors said;
          Endpoint endpoint;
          join(rank, endpoint);
          Traffic traffic(rank, endpoint, 100 * kKiB);
          go_on_until(rank, endpoint, traffic, "through " + first);
          set_loss(rank, 100);
          go_on_until(rank, endpoint, traffic, "through " + second);
          const uint64_t direct = direct_bytes(endpoint);
          traffic.round();
          CHECK_THAT(direct_bytes(endpoint), >, direct);
          await_line(endpoint, said, "to verbs on the second port");
          set_loss(rank, 0);
          go_on_until(rank, endpoint, traffic, "through " + first);
          rank.barrier();
        });
      }
    });
  });
}
