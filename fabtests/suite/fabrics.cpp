// Fabrics that drop what keel sends, and ports and devices that change under it.
#include <rdma/rdma_cma.h>

#include "fabtests/harness/nic.h"
#include "fabtests/suite/suite.h"

using namespace keel::test;

namespace {

// Drops the RoCE packets that the filter's further `match` selects. TCP takes the loopback
// interface.
void with_roce_dropped(const std::string& match, const std::function<void()>& body) {
  with_network(
      "for link in veth0 veth1; do tc qdisc add dev $link ingress && tc filter add dev $link "
      "ingress protocol ip u32 match ip dport 4791 0xffff " +
          match + " action drop; done",
      "tc qdisc del dev veth0 ingress && tc qdisc del dev veth1 ingress", body);
}

void run_with_tcp(size_t ranks, const std::function<void(Rank&, Endpoint&)>& body,
                  const std::function<void(Rank&)>& prepare = nullptr) {
  run(ranks, [&](Rank& rank) {
    setenv("FI_KEEL_TRANSPORTS", "verbs,tcp", 1);
    nic.takes_events = true;
    if (prepare) prepare(rank);
    Endpoint endpoint;
    join(rank, endpoint);
    body(rank, endpoint);
    rank.barrier();
  });
}

void talk_until_path_is(Rank& rank, Endpoint& endpoint, fi_keel_path path) {
  const size_t peer = 1 - rank.index;
  repeat_until(
      rank, "the path to change", [&] { exercise(endpoint, peer, 32 * kKiB); },
      [&] { return endpoint.path(peer).path == path; });
}

void expect_one_line(Endpoint& endpoint, const CapturedErrors& said, const char* cause) {
  await_line(endpoint, said, "falling back from verbs to TCP");
  CHECK_HAS(said.text(), cause);
  CHECK_EQ(std::ranges::count(said.text(), '\n'), 1);
}

}  // namespace

// A message goes round a ring, so each rank's wait would add to the last one's.
TEST_IN(kDisposable, a_fabric_that_drops_roce_is_waited_for_by_one_rank_alone) {
  with_roce_dropped("", [] {
    run_with_tcp(4, [](Rank& rank, Endpoint& endpoint) {
      const CapturedErrors said;
      const size_t next = (rank.index + 1) % rank.size;
      char letter = 'k';
      if (rank.index != 0) endpoint.receive_now(FI_ADDR_UNSPEC, &letter, 1);
      const int requests = nic.requests;
      endpoint.inject(next, &letter, 1, 0);
      CHECK_EQ(endpoint.path(next).path, FI_KEEL_PATH_TCP);
      if (rank.index == 0) {
        // Its first request, and two probes of the peer's kernel.
        CHECK_THAT(nic.requests - requests, >=, 3);
        expect_one_line(endpoint, said, "its device does not answer");
        endpoint.receive_now(FI_ADDR_UNSPEC, &letter, 1);
      } else {
        CHECK_HAS(endpoint.path(next).reason, "has gone unanswered");
        expect_one_line(endpoint, said, "has gone unanswered");
      }
    });
  });
}

TEST_IN(kDisposable, a_path_that_drops_full_packets_is_never_trusted) {
  with_roce_dropped("match u16 0x1000 0x1000 at 2", [] {
    run_with_tcp(2, [](Rank& rank, Endpoint& endpoint) {
      const CapturedErrors said;
      const size_t peer = 1 - rank.index;
      exercise(endpoint, peer, 32 * kKiB);
      // Until an upgrade has failed too.
      for (Patience patience("two more queue pairs");; patience.check_clock()) {
        greet(endpoint, peer);
        const bool is_over = nic.tests_posted >= 2 && endpoint.counter("verbs_queue_pairs") == 0;
        if (rank.gather(is_over ? 1 : 0)[0] != 0) break;
      }
      CHECK_EQ(endpoint.path(peer).path, FI_KEEL_PATH_TCP);
      CHECK(endpoint.counter("verbs_sends") == 0 && endpoint.counter("outages_survived") == 0);
      await_line(endpoint, said, "falling back from verbs to TCP");
      CHECK_EQ(std::ranges::count(said.text(), '\n'), 1);
      const std::vector<int> knows = rank.gather(
          said.text().find("no packet of 4096 bytes has crossed") != std::string::npos ? 1 : 0);
      CHECK(knows[0] + knows[1] != 0);
    });
  });
}

// The imitation goes on carrying traffic, so only the event can end the link.
TEST_IN(kImitated, a_port_that_is_down_is_left_at_once_and_taken_up_again) {
  run_with_tcp(2, [](Rank& rank, Endpoint& endpoint) {
    const CapturedErrors said;
    talk_until_path_is(rank, endpoint, FI_KEEL_PATH_VERBS);
    raise_event(IBV_EVENT_PORT_ERR);
    talk_until_path_is(rank, endpoint, FI_KEEL_PATH_TCP);
    await_line(endpoint, said, "has moved from verbs to TCP");
    rank.barrier();
    raise_event(IBV_EVENT_PORT_ACTIVE);
    talk_until_path_is(rank, endpoint, FI_KEEL_PATH_VERBS);
  });
}

TEST_IN(kImitated, a_new_lid_gets_a_new_link_and_a_changed_table_a_probe) {
  const Setting device("KEEL_TEST_NIC", "mlx5");
  const Setting no_nudges = no_async_progress();
  run_with_tcp(
      2,
      [](Rank& rank, Endpoint& endpoint) {
        const CapturedErrors said;
        greet(endpoint, 1 - rank.index);
        for (const ibv_event_type change : {IBV_EVENT_GID_CHANGE, IBV_EVENT_PKEY_CHANGE}) {
          const int probes = nic.probes_posted;
          // None is posted while the device is at work.
          rank.wait_until("a probe",
                          [&] { return raise_event(change), nic.probes_posted > probes; });
          poll_for(endpoint, std::chrono::milliseconds(20));
        }
        raise_event(IBV_EVENT_LID_CHANGE, 2);
        greet(endpoint, 1 - rank.index);
        CHECK_EQ(endpoint.counter("links_handed_over"), 1);
        rank.barrier();
        if (rank.index == 0) raise_event(IBV_EVENT_LID_CHANGE);
        rank.wait_until("another link", [&] { return endpoint.counter("links_handed_over") == 2; });
        talk_until_path_is(rank, endpoint, FI_KEEL_PATH_VERBS);
      },
      [](Rank&) { nic.has_ipoib = false; });
}

TEST_IN(kImitated, a_listener_follows_its_address_to_another_port) {
  run(2, [](Rank& rank) {
    nic.takes_events = true;
    Endpoint endpoint;
    join(rank, endpoint);
    if (rank.index == 1) {
      nic.listener_event = RDMA_CM_EVENT_ADDR_CHANGE;
      raise_event(IBV_EVENT_GID_CHANGE);
      rank.wait_until("a new listener", [] { return nic.listeners == 2; });
    }
    rank.barrier();
    char letter = 'k';
    rank.index == 0 ? endpoint.send_now(1, &letter, 1)
                    : void(endpoint.receive_now(FI_ADDR_UNSPEC, &letter, 1));
    CHECK_EQ(endpoint.path(1 - rank.index).path, FI_KEEL_PATH_VERBS);
    rank.barrier();
  });
}

TEST_IN(kImitated, a_device_that_goes_away_is_left_for_tcp_and_keeps_nobody_awake) {
  run_with_tcp(2, [](Rank& rank, Endpoint& endpoint) {
    const CapturedErrors said;
    talk_until_path_is(rank, endpoint, FI_KEEL_PATH_VERBS);
    remove_devices();
    talk_until_path_is(rank, endpoint, FI_KEEL_PATH_TCP);
    CHECK_EQ(watchers_of_removed_devices(), 0);
    Endpoint late(endpoint, {});
    const fi_addr_t peer = late.insert(rank.gather(late.name())[1 - rank.index]);
    greet(late, peer);
    CHECK_HAS(late.path(peer).reason, "has failed, or has been removed");
    rank.barrier();
  });
}

TEST_IN(kImitated, introduced_ports_agree_on_a_partition_of_which_one_is_a_full_member) {
  const Setting device("KEEL_TEST_NIC", "mlx5");
  struct Case {
    std::vector<uint16_t> tables[2];
    // Of the two ports, or 0 if there is none.
    uint16_t chosen[2];
  };
  for (const Case& each : {Case{{{0x7fff, 0, 0x8005}, {0x7fff, 0x8005}}, {0x8005, 0x8005}},
                           Case{{{0x8005}, {0x0005}}, {0x8005, 0x0005}},
                           Case{{{0x7fff, 0x8005}, {0x7fff, 0x8006}}, {}}}) {
    run_with_tcp(
        2,
        [&](Rank& rank, Endpoint& endpoint) {
          const CapturedErrors said;
          greet(endpoint, 1 - rank.index);
          const bool has_one = each.chosen[0] != 0;
          CHECK_EQ(endpoint.path(1 - rank.index).path,
                   has_one ? FI_KEEL_PATH_VERBS : FI_KEEL_PATH_TCP);
          if (has_one) return CHECK_EQ(nic.partition.load(), each.chosen[rank.index]);
          const std::vector<int> knows = rank.gather(
              std::strstr(endpoint.path(1 - rank.index).reason, "in the partition 0x800") != nullptr
                  ? 1
                  : 0);
          CHECK_EQ(knows[0] + knows[1], 1);
        },
        [&](Rank& rank) {
          nic.has_ipoib = false;
          nic.partitions = each.tables[rank.index];
        });
  }
}
