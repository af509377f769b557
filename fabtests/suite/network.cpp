// Networks that lose packets, delay them, and go down.
#include "fabtests/suite/suite.h"

using namespace keel::test;

namespace {

// Runs `undo` even if the body fails.
void with_network(const std::string& change, const std::string& undo,
                  const std::function<void()>& body) {
  shell(change);
  const std::string problem = thrown_by(body);
  shell(undo);
  CHECK_EQ(problem, "");
}

}  // namespace

TEST_IN(kDisposable, packet_loss_loses_nothing) {
  with_network("for link in veth0 veth1; do tc qdisc add dev $link root netem loss 5%; done",
               "tc -s qdisc show dev veth0 | grep -q 'dropped [1-9]' && tc qdisc del dev veth0 "
               "root && tc qdisc del dev veth1 root",
               [] {
                 run_pair([](Rank& rank, Endpoint& endpoint) {
                   for (int round = 0; round < 2; ++round)
                     exercise(endpoint, 1 - rank.index, 64 * kKiB);
                   CHECK_THAT(direct_bytes(endpoint), >, 0);
                 });
               });
}

// A delay above the acknowledgement timeout makes the device send every request twice.
TEST_IN(kDisposable, retransmission_does_not_break_a_large_message) {
  const auto retransmissions = [] {
    return std::stoull(
        read_file("/sys/class/infiniband/rxe0/ports/1/hw_counters/completer_retry_err"));
  };
  const uint64_t before = retransmissions();
  with_network("tc qdisc add dev veth0 root netem delay 1200ms", "tc qdisc del dev veth0 root", [] {
    run_pair([](Rank& rank, Endpoint& endpoint) {
      const fi_addr_t peer = 1 - rank.index;
      greet(endpoint, peer);
      // The small one is still unacknowledged when the large one's window is bound.
      const Bytes out[] = {{8, 1}, {64 * kKiB, 2}};
      Request sends[2];
      for (size_t i = 0; i < 2; ++i) endpoint.send(peer, out[i].data(), out[i].size(), 0, sends[i]);
      for (size_t i = 0; i < 2; ++i) {
        Bytes in(out[i].size(), 0);
        endpoint.receive_now(peer, in.data(), in.size());
        CHECK(in.has(i + 1));
      }
      for (Request& request : sends) endpoint.wait(request);
      CHECK_EQ(endpoint.counter("verbs_window_binds"), 1);
    });
  });
  CHECK_THAT(retransmissions(), >, before);
}

// Both devices are active, but nothing passes between them. TCP takes the loopback interface.
TEST_IN(kDisposable, peers_that_verbs_cannot_reach_use_tcp_and_say_so) {
  with_network("for link in veth0 veth1; do tc qdisc add dev $link root netem loss 100%; done",
               "tc qdisc del dev veth0 root && tc qdisc del dev veth1 root", [] {
                 run(2, [](Rank& rank) {
                   setenv("FI_KEEL_TRANSPORTS", "verbs,tcp", 1);
                   setenv("FI_KEEL_CONNECT_TIMEOUT", "1 s", 1);
                   const CapturedErrors errors;
                   Endpoint endpoint;
                   join(rank, endpoint);
                   exercise(endpoint, 1 - rank.index, 64 * kKiB);
                   CHECK_EQ(endpoint.path(1 - rank.index).path, FI_KEEL_PATH_TCP);
                   CHECK_HAS(errors.text(), "falling back from verbs to TCP");
                   rank.barrier();
                 });
               });
}

// Soft RoCE makes no new connection after this, for any provider, so it comes last.
TEST_IN(kDisposable, a_link_that_goes_down_gives_errors) {
  with_network("true", "ip link set veth1 up && sleep 1", [] {
    run_pair([](Rank& rank, Endpoint& endpoint) {
      greet(endpoint, 1 - rank.index);
      rank.barrier();
      if (rank.index == 0) shell("ip link set veth1 down");
      rank.barrier();
      // One side sends, and the other only waits for it.
      Bytes bytes(kMiB, 1);
      Request request;
      rank.index == 0 ? endpoint.send(1, bytes.data(), kMiB, 0, request)
                      : endpoint.receive(0, bytes.data(), kMiB, 0, request);
      const auto start = Clock::now();
      CHECK(endpoint.outcome(request) != 0);
      CHECK(Clock::now() - start < std::chrono::seconds(14));
      CHECK_EQ(endpoint.path(1 - rank.index).path, FI_KEEL_PATH_FAILED);
    });
  });
}
