// Jobs with more peers than queue pairs, and more senders than receive buffers.
#include <unistd.h>

#include <deque>

#include "fabtests/harness/nic.h"
#include "fabtests/suite/suite.h"

using namespace keel::test;

namespace {

// Every send starts before any receive, and the receives go round the other way. So links have to
// close with a large message announced on them, and not yet matched.
void all_to_all(Rank& rank, Endpoint& endpoint) {
  constexpr size_t kSizes[] = {8, 40 * kKiB, 5 * kKiB};
  const auto seed = [](size_t from, size_t to, size_t size) { return from * 100 + to + size; };
  std::deque<Bytes> out;
  std::deque<Request> sends;
  for (size_t step = 1; step < rank.size; ++step) {
    const size_t peer = (rank.index + step) % rank.size;
    for (const size_t size : kSizes)
      endpoint.send(peer, out.emplace_back(size, seed(rank.index, peer, size)).data(), size, 0,
                    sends.emplace_back());
  }
  for (size_t step = 1; step < rank.size; ++step) {
    const size_t peer = (rank.index + step) % rank.size;
    for (const size_t size : kSizes) {
      Bytes in(size, 0);
      endpoint.receive_now(peer, in.data(), size);
      CHECK(in.has(seed(peer, rank.index, size)));
    }
  }
  for (Request& request : sends) endpoint.wait(request);
  rank.barrier();
  CHECK_EQ(endpoint.counter("messages_received"), (rank.size - 1) * std::size(kSizes));
  CHECK_EQ(endpoint.counter("peers_lost"), 0);
  CHECK_THAT(endpoint.counter("links_suspended"), >=, 1);
}

uint64_t not_ready_answers() {
  // The kernel caches hardware counters for 10 ms.
  usleep(20000);
  return device_counter("send_rnr_err");
}

size_t inject_until_refused(Endpoint& endpoint, fi_addr_t peer) {
  size_t count = 0;
  const uint64_t waits = endpoint.counter("verbs_credit_waits");
  for (Patience patience("the credit to run out"); endpoint.counter("verbs_credit_waits") == waits;
       patience.check_clock())
    count += fi_tinject(endpoint.get(), nullptr, 0, peer, 0) == 0 ? 1 : 0;
  return count;
}

}  // namespace

TEST_IN(kImitated, six_ranks_pass_all_to_all_with_three_queue_pairs_each) {
  // By the setting, and by a device that promises many and then runs out.
  for (const char* limit : {"FI_KEEL_MAX_QPS", "KEEL_TEST_MOST_QPS"}) {
    const Setting three(limit, "3");
    const Setting device("KEEL_TEST_NIC", limit[0] == 'F' ? "mlx5" : "e810");
    run(6, {}, [](Rank& rank, Endpoint& endpoint) {
      all_to_all(rank, endpoint);
      CHECK_EQ(nic.most_queue_pairs.load(), 3);
    });
  }
}

TEST_IN(kImitated, one_peer_too_many_costs_two_connections_a_round_or_goes_by_tcp) {
  constexpr size_t kPeers = 4;
  constexpr size_t kRounds = 6;
  for (const bool has_tcp : {false, true}) {
    for (const bool hub_calls : {true, false}) {
      if (!has_tcp && !hub_calls) continue;
      run(kPeers + 1, [&](Rank& rank) {
        if (has_tcp) setenv("FI_KEEL_TRANSPORTS", "verbs,tcp", 1);
        if (rank.index == 0) setenv("FI_KEEL_MAX_QPS", std::to_string(kPeers - 1).c_str(), 1);
        const CapturedErrors said;
        Endpoint endpoint(with_mr_mode(0));
        join(rank, endpoint);
        char letter = 'k';
        for (size_t turn = 0; turn < kRounds * kPeers; ++turn, rank.barrier()) {
          const size_t peer = 1 + turn % kPeers;
          if (rank.index != 0 && rank.index != peer) continue;
          (rank.index == 0) == hub_calls ? endpoint.send_now(peer - rank.index, &letter, 1)
                                         : void(endpoint.receive_now(FI_ADDR_UNSPEC, &letter, 1));
          greet(endpoint, peer - rank.index);
        }
        if (rank.index == 0) {
          CHECK_THAT(endpoint.counter("peers_connected"), <=,
                     kPeers + (has_tcp ? 0 : 2 * (kRounds - 1)));
          if (has_tcp) CHECK_HAS(endpoint.path(kPeers).reason, "all 3 queue pairs of the budget");
          if (has_tcp) CHECK_EQ(endpoint.path(kPeers).path, FI_KEEL_PATH_TCP);
        }
        rank.barrier();
      });
    }
  }
}

TEST_IN(kImitated, the_default_budget_has_room_for_another_node_of_192_ranks) {
  const Setting device("KEEL_TEST_NIC", "mlx5");
  run_pair_with("OMPI_COMM_WORLD_LOCAL_SIZE", "192", [](Rank& rank, Endpoint& endpoint) {
    greet(endpoint, 1 - rank.index);
    CHECK_HAS(endpoint.path(1 - rank.index).reason, "up to 341 queue pairs");
  });
}

TEST_IN(kImitated, a_ring_of_ranks_gets_by_with_one_queue_pair_each) {
  const Setting one("KEEL_TEST_MOST_QPS", "1");
  run(3, {}, all_to_all);
}

TEST_IN(kImitated, queues_count_against_the_memlock_limit) {
  const Setting device("KEEL_TEST_NIC", "mlx5");
  run(5, [](Rank& rank) {
    limit_memlock(768 * kKiB);
    Endpoint endpoint;
    join(rank, endpoint);
    all_to_all(rank, endpoint);
    CHECK_EQ(nic.most_queue_pairs.load(), 2);
    rank.barrier();
  });
}

TEST_IN(kImitated, ports_with_no_ip_address_share_a_budget_too) {
  const Setting device("KEEL_TEST_NIC", "hfi1");
  const Setting two("FI_KEEL_MAX_QPS", "2");
  run(4, [](Rank& rank) {
    nic.has_ipoib = false;
    Endpoint endpoint;
    join(rank, endpoint);
    all_to_all(rank, endpoint);
    CHECK(nic.most_queue_pairs == 2 && endpoint.counter("links_handed_over") >= 3);
    rank.barrier();
  });
}

TEST_IN(kImitated, an_introduced_peer_is_called_back_by_one_that_never_had_its_address) {
  const Setting device("KEEL_TEST_NIC", "hfi1");
  const Setting two("FI_KEEL_MAX_QPS", "2");
  run(4, [](Rank& rank) {
    nic.has_ipoib = false;
    Endpoint endpoint;
    const Name server = rank.gather(endpoint.name())[0];
    rank.while_waiting = [&] { endpoint.poll(); };
    Bytes bytes(40 * kKiB, rank.index);
    if (rank.index != 0) {
      endpoint.send_now(endpoint.insert(server), bytes.data(), bytes.size(), rank.index);
    } else {
      rank.wait_until("the announcements",
                      [&] { return endpoint.counter("messages_received") == 3; });
      for (uint64_t tag = 1; tag <= 3; ++tag) {
        endpoint.receive_now(FI_ADDR_UNSPEC, bytes.data(), bytes.size(), tag);
        CHECK(bytes.has(tag));
      }
      CHECK_THAT(endpoint.counter("links_handed_over"), >=, 4);
    }
    rank.barrier();
  });
}

TEST_IN(kImitated, peers_that_compute_make_room_and_serve_rma) {
  const Setting two("FI_KEEL_MAX_QPS", "2");
  run(4, {}, [](Rank& rank, Endpoint& endpoint) {
    const Shared shared(rank, endpoint, 32 * kKiB, rank.index);
    if (rank.index != 0) return while_computing(rank, [&] { rank.await(0, 1); });
    for (const size_t peer : {1, 2, 3, 1, 2, 3}) {
      Bytes in(32 * kKiB, 0);
      Request request;
      endpoint.read(peer, in.data(), in.size(), shared.at(peer), request);
      endpoint.wait(request);
      CHECK(in.has(peer));
    }
    CHECK(nic.most_queue_pairs == 2 && endpoint.counter("links_suspended") >= 2);
    rank.reach(1);
  });
}

TEST_IN(kImitated, an_idle_endpoint_gives_a_queue_pair_to_another_of_its_process) {
  run(3, [](Rank& rank) {
    if (rank.index == 0) setenv("KEEL_TEST_MOST_QPS", "2", 1);
    Endpoint idle(with_mr_mode(0));
    join(rank, idle);
    for (const size_t peer : {1, 2})
      if (rank.index == 0 || rank.index == peer) greet(idle, peer - rank.index);
    Endpoint other(with_mr_mode(0));
    join(rank, other);
    if (rank.index < 2) greet(other, 1 - rank.index);
    if (rank.index == 0) CHECK_THAT(idle.counter("links_suspended"), >=, 1);
    rank.barrier();
  });
}

TEST_IN(kImitated, sixteen_senders_flood_one_receiver_and_none_finds_it_not_ready) {
  constexpr uint64_t kEach = 150;
  const Setting silent = no_async_progress();
  for (const char* name : {"mlx5", "e810"}) {
    const Setting device("KEEL_TEST_NIC", name);
    const uint64_t before = not_ready_answers();
    run(17, with_mr_mode(0), [](Rank& rank, Endpoint& endpoint) {
      if (rank.index != 0) {
        greet(endpoint, 0);
        rank.await(0, 1);
        for (uint64_t number = 0; number < kEach; ++number) {
          endpoint.retry("fi_tinject", [&] {
            if (endpoint.counter("verbs_credit_waits") != 0) rank.reach(1);
            return fi_tinject(endpoint.get(), &number, sizeof number, 0, 0);
          });
        }
        return;
      }
      for (size_t peer = 1; peer < rank.size; ++peer) greet(endpoint, peer);
      rank.reach(1);
      while_computing(rank, [&] {
        for (size_t peer = 1; peer < rank.size; ++peer) rank.await(peer, 1);
      });
      for (uint64_t number = 0, got = 0; number < kEach; ++number) {
        for (size_t peer = 1; peer < rank.size; ++peer) {
          endpoint.receive_now(peer, &got, sizeof got);
          CHECK_EQ(got, number);
        }
      }
    });
    CHECK_EQ(not_ready_answers(), before);
  }
}

TEST_IN(kImitated, each_of_24_peers_can_send_32_small_messages_to_a_rank_that_is_not_polling) {
  constexpr size_t kPeers = 24;
  const Setting silent = no_async_progress();
  run(2, [](Rank& rank) {
    std::deque<Endpoint> own;
    own.emplace_back(with_mr_mode(0));
    while (rank.index == 1 && own.size() < kPeers) own.emplace_back(own.front(), Options());
    rank.while_waiting = [&] {
      for (Endpoint& each : own) each.poll();
    };
    for (size_t index = 0; index < kPeers; ++index) {
      Endpoint& endpoint = own[index * rank.index];
      endpoint.insert(rank.gather(endpoint.name())[1 - rank.index]);
    }
    for (size_t index = 0; index < kPeers; ++index)
      rank.index == 0 ? greet(own[0], index) : greet(own[index], 0);
    rank.barrier();
    if (rank.index == 0) {
      CHECK_THAT(own[0].counter("verbs_receive_bytes"), <=, 8 * kMiB);
      while_computing(rank, [&] { rank.reach(1), rank.await(1, 1); });
    } else {
      rank.await(0, 1);
      for (Endpoint& each : own) CHECK_THAT(inject_until_refused(each, 0), >=, 32);
      rank.reach(1);
    }
    rank.barrier();
  });
}

// With this limit there are 51 buffers to share, and the first five senders get three quarters.
TEST_IN(kImitated, idle_senders_give_their_credit_up_to_one_that_streams) {
  const Setting silent = no_async_progress();
  constexpr size_t kLast = 6;
  run(kLast + 1, [](Rank& rank) {
    limit_memlock(8 * kMiB);
    Endpoint endpoint(with_mr_mode(0));
    join(rank, endpoint);
    for (size_t peer = 1; peer <= kLast; ++peer, rank.barrier())
      if (rank.index == 0 || rank.index == peer) greet(endpoint, peer - rank.index);
    if (rank.index == 0) {
      for (uint64_t step = 1; rank.step_of(kLast) != UINT64_MAX; step += 2) {
        poll_for(endpoint, std::chrono::milliseconds(50));
        rank.reach(step);
        while_computing(rank, [&] { rank.await(kLast, step + 1); });
      }
    } else if (rank.index == kLast) {
      Patience patience("a larger window");
      for (uint64_t step = 1;; step += 2, patience.check_clock()) {
        rank.await(0, step);
        poll_for(endpoint, std::chrono::milliseconds(20));
        if (inject_until_refused(endpoint, 0) > 40) break;
        rank.reach(step + 1);
      }
      rank.reach(UINT64_MAX);
    }
    rank.barrier();
  });
}

TEST_IN(kImitated, a_peer_costs_151_kib_of_buffers_without_a_shared_receive_queue) {
  const Setting device("KEEL_TEST_NIC", "e810");
  run(3, {}, [](Rank& rank, Endpoint& endpoint) {
    for (const size_t peer : {1, 2})
      if (rank.index == 0 || rank.index == peer) greet(endpoint, peer - rank.index);
    CHECK_EQ(endpoint.counter("verbs_receive_bytes"), (rank.index == 0 ? 2 : 1) * 154368);
  });
}
