// Verbs connections on a fabric that is slow to answer, or has no IP addresses.
#include <sys/syscall.h>

#include "fabtests/harness/nic.h"
#include "fabtests/suite/suite.h"

using namespace keel::test;

namespace {

void run_without_ipoib(const std::function<void(Rank&)>& prepare,
                       const std::function<void(Rank&, Endpoint&)>& body) {
  const Setting device("KEEL_TEST_NIC", "mlx5");
  run(2, [&](Rank& rank) {
    nic.has_ipoib = false;
    prepare(rank);
    Endpoint endpoint;
    join(rank, endpoint);
    body(rank, endpoint);
    rank.barrier();
  });
}

void allow_tcp(Rank& /*rank*/) { setenv("FI_KEEL_TRANSPORTS", "verbs,tcp", 1); }

}  // namespace

TEST_IN(kImitated, address_errors_route_errors_and_rejections_are_retried) {
  for (const bool blames_kernel : {false, true}) {
    run_pair([=](Rank& rank, Endpoint& endpoint) {
      nic.blames_kernel = blames_kernel;
      nic.full_backlogs = 3;
      if (!blames_kernel) nic.address_errors = nic.route_errors = 3;
      rank.barrier();
      char letter = 'k';
      if (rank.index == 1) return endpoint.receive_now(FI_ADDR_UNSPEC, &letter, 1);
      endpoint.send_now(1, &letter, 1);
      CHECK_EQ(endpoint.counter("verbs_connect_retries"), blames_kernel ? 3 : 6);
      CHECK_EQ(endpoint.counter("verbs_handshake_restarts"), blames_kernel ? 0 : 3);
    });
  }
}

// The peer's kernel may handle the request and the acceptance in either order.
TEST_IN(kImitated, calls_that_cross_never_name_one_queue_pair_twice) {
  const Setting silent = no_async_progress();
  run_pair([](Rank& rank, Endpoint& endpoint) {
    const fi_addr_t peer = 1 - rank.index;
    nic.before_request = [&] { while_computing(rank, [&] { rank.barrier(); }); };
    greet(endpoint, peer);
    CHECK(nic.requests != 0 && !nic.has_named_twice);
    const std::vector<unsigned> accepted = rank.gather(nic.accepted_with.load());
    CHECK((accepted[0] != 0) != (accepted[1] != 0));
  });
}

TEST_IN(kImitated, a_call_fails_at_its_deadline_and_a_later_send_tries_afresh) {
  const Setting timeout("FI_KEEL_PEER_TIMEOUT", "100 ms");
  run_pair_with("FI_KEEL_CONNECT_TIMEOUT", "700 ms", [](Rank& rank, Endpoint& endpoint) {
    char letter = 'k';
    if (rank.index == 1) return endpoint.receive_now(FI_ADDR_UNSPEC, &letter, 1);
    nic.route_errors = 1000;
    const auto start = Clock::now();
    expect_failure(endpoint, 1, FI_EHOSTUNREACH,
                   "(FI_KEEL_CONNECT_TIMEOUT): RDMA_CM_EVENT_ROUTE_ERROR");
    CHECK(Clock::now() - start >= std::chrono::milliseconds(690));
    // Two rounds, in each of which the pauses have doubled from 5 to 125 ms, or twice that.
    CHECK_THAT(1000 - nic.route_errors, <=, 2 * 11);
    CHECK_HAS(thrown_by([&] { endpoint.inject(1, &letter, 1, 0); }), "No route to host");
    nic.route_errors = 0;
    endpoint.inject(1, &letter, 1, 0);
    CHECK_EQ(endpoint.path(1).path, FI_KEEL_PATH_VERBS);
  });
}

TEST_IN(kImitated, a_later_send_tries_afresh_however_the_fall_back_to_tcp_failed) {
  const Setting deadline("FI_KEEL_CONNECT_TIMEOUT", "100 ms");
  const Setting timeout("FI_KEEL_PEER_TIMEOUT", "100 ms");
  for (const bool has_firewall : {true, false}) {
    run(2, [&](Rank& rank) {
      allow_tcp(rank);
      Endpoint endpoint;
      std::string text = text_of(endpoint, rank.gather(endpoint.name())[1]);
      rank.while_waiting = [&] { endpoint.poll(); };
      char letter = 'k';
      if (rank.index == 1) {
        endpoint.receive_now(FI_ADDR_UNSPEC, &letter, 1);
        return rank.barrier();
      }
      if (has_firewall) {
        deny_calls({SYS_connect}, ECONNREFUSED);
      } else {
        // On another node, this host's own IP addresses would be of no use to TCP.
        char& node = text[text.find('/', std::strlen("fi_keel://5/")) + 1];
        node = node == '1' ? '2' : '1';
      }
      const fi_addr_t peer = insert_text(endpoint, text);
      nic.route_errors = 1000;
      has_firewall ? expect_failure(endpoint, peer, FI_ECONNREFUSED, "a firewall is in the way")
                   : expect_failure(endpoint, peer, FI_EHOSTUNREACH, "no IP address that leads");
      Request late;
      endpoint.receive(peer, nullptr, 0, 0, late);
      CHECK(endpoint.outcome(late) != 0);
      nic.route_errors = 0;
      endpoint.send_now(peer, &letter, 1);
      CHECK_EQ(endpoint.path(peer).path, FI_KEEL_PATH_VERBS);
      rank.barrier();
    });
  }
}

TEST_IN(kImitated, an_infiniband_port_with_no_ip_address_is_introduced_by_tcp) {
  // Even if TCP is not allowed for anything else, and even if the other port has an address.
  for (const bool is_mixed : {false, true}) {
    const auto prepare = [=](Rank& rank) {
      if (is_mixed) allow_tcp(rank);
      nic.has_ipoib = is_mixed && rank.index == 0;
    };
    run_without_ipoib(prepare, [](Rank& rank, Endpoint& endpoint) {
      exercise(endpoint, 1 - rank.index, 64 * kKiB);
      CHECK_EQ(endpoint.path(1 - rank.index).path, FI_KEEL_PATH_VERBS);
      CHECK(nic.routes_by_lid > 0 && endpoint.counter("links_handed_over") == 1);
      CHECK(endpoint.counter("verbs_rma_requests") > 0 &&
            endpoint.counter("tcp_sent_bytes") < kKiB);
    });
  }
}

TEST_IN(kImitated, tcp_stays_if_the_peer_has_no_port_or_is_on_another_fabric) {
  for (const bool has_port : {false, true}) {
    const auto prepare = [=](Rank& rank) {
      allow_tcp(rank);
      nic.lids_lead_nowhere = true;
      if (has_port || rank.index == 0) return;
      setenv("FI_KEEL_TRANSPORTS", "tcp", 1);
      unsetenv("FI_KEEL_IFACE");
    };
    run_without_ipoib(prepare, [=](Rank& rank, Endpoint& endpoint) {
      const CapturedErrors errors;
      exercise(endpoint, 1 - rank.index, 64 * kKiB);
      CHECK_EQ(endpoint.path(1 - rank.index).path, FI_KEEL_PATH_TCP);
      if (has_port || rank.index == 0) await_line(endpoint, errors, "the handover to verbs failed");
      rank.wait_until("the queue pair to go",
                      [&] { return endpoint.counter("verbs_queue_pairs") == 0; });
    });
  }
}

TEST_IN(kImitated, the_death_of_an_introduced_peer_is_noticed) {
  const Setting device("KEEL_TEST_NIC", "mlx5");
  run(2, [](Rank& rank) {
    nic.has_ipoib = false;
    Endpoint endpoint;
    join(rank, endpoint);
    greet(endpoint, 1 - rank.index);
    rank.barrier();
    if (rank.index == 1) return rank.await(0, 1);
    rank.kill(1);
    Request request;
    endpoint.receive(1, nullptr, 0, 0, request);
    CHECK_EQ(endpoint.outcome(request), FI_ECONNRESET);
  });
}

TEST_IN(kImitated, traffic_class_and_service_level_reach_the_device) {
  const Setting traffic_class("FI_KEEL_TRAFFIC_CLASS", "0x68");
  run_pair_with("FI_KEEL_SERVICE_LEVEL", "3", [](Rank& rank, Endpoint& endpoint) {
    greet(endpoint, 1 - rank.index);
    CHECK(nic.traffic_class == 104 && nic.type_of_service == 104 && nic.service_level == 3);
  });
}
