// Memory and descriptors stay bounded, whatever the peers do and however many there are.
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <deque>

#include "fabtests/suite/suite.h"

using namespace keel::test;

TEST_IN(kAll, a_flood_neither_deadlocks_nor_outgrows_the_cap) {
  constexpr size_t kSenders = 8;
  run(kSenders + 1, {}, [](Rank& rank, Endpoint& endpoint) {
    const size_t size = large(4 * kKiB, 15 * kKiB);
    const size_t count = large(unless_sanitized(1500, 320), 90);
    if (rank.index != 0) {
      std::deque<Bytes> buffers;
      std::deque<Request> requests;
      for (size_t tag = 0; tag < count; ++tag) {
        const Bytes& bytes = buffers.emplace_back(size, rank.index * count + tag);
        const bool injects = rank.index % 2 == 0 && size <= endpoint.info().tx_attr->inject_size;
        injects ? endpoint.inject(0, bytes.data(), size, tag)
                : endpoint.send(0, bytes.data(), size, tag, requests.emplace_back());
      }
      for (Request& request : requests) endpoint.wait(request);
      return;
    }
    rank.wait_until("the flood",
                    [&] { return endpoint.counter("messages_unexpected") == kSenders * count; });
    // An inject must outlive its sender, so all of it comes. A send keeps its payload beyond the
    // cap.
    const size_t injectors = size <= endpoint.info().tx_attr->inject_size ? kSenders / 2 : 0;
    const size_t sent = endpoint.counter("unexpected_bytes") - injectors * count * size;
    CHECK_THAT(sent, <=, (kSenders - injectors) * kMiB);
    CHECK_THAT(sent, >, (kSenders - injectors) * (kMiB - size - 1));
    Bytes bytes(size, 0);
    for (size_t tag = count; tag-- > 0;) {
      for (size_t sender = 1; sender <= kSenders; ++sender) {
        endpoint.receive_now(sender, bytes.data(), size, tag);
        CHECK(bytes.has(sender * count + tag));
      }
    }
    CHECK_EQ(endpoint.counter("unexpected_bytes"), 0);
  });
}

// The limit also bounds the descriptors in flight between all of a user's processes, but not
// root's.
TEST_IN(kLong, all_to_all_among_hundreds_of_endpoints_needs_few_descriptors) {
  const size_t ranks = at_scale(9, 24);
  constexpr size_t kEach = 24;
  run(ranks, [&](Rank& rank) {
    const rlimit limit{1024, 1024};
    CHECK(setrlimit(RLIMIT_NOFILE, &limit) == 0);
    become_user(some_user());
    std::deque<Endpoint> endpoints(1);
    while (endpoints.size() < kEach) endpoints.emplace_back(endpoints[0], Options());
    std::vector<Name> names(ranks * kEach);
    for (size_t i = 0; i < kEach; ++i) {
      const std::vector<Name> each = rank.gather(endpoints[i].name());
      for (size_t other = 0; other < ranks; ++other) names[other * kEach + i] = each[other];
    }
    for (const Name& name : names)
      for (const Endpoint& endpoint : endpoints) endpoint.insert(name);
    rank.while_waiting = [&] {
      for (Endpoint& endpoint : endpoints) endpoint.poll();
    };

    const size_t everyone = ranks * kEach;
    std::vector<uint64_t> ids(kEach);
    std::vector<uint64_t> received(kEach * everyone, UINT64_MAX);
    std::vector<Request> requests(2 * kEach * everyone);
    for (size_t i = 0; i < kEach; ++i) {
      ids[i] = rank.index * kEach + i;
      for (size_t peer = 0; peer < everyone; ++peer) {
        endpoints[i].receive(peer, &received[i * everyone + peer], 8, 0,
                             requests[2 * (i * everyone + peer)]);
        endpoints[i].send(peer, &ids[i], 8, 0, requests[2 * (i * everyone + peer) + 1]);
      }
      rank.while_waiting();
    }
    // The order in which they end is chance, so each wait is for any message.
    for (uint64_t count = 0; count < kEach * everyone;
         count = endpoints[0].counter("messages_received"))
      rank.wait_until("a message",
                      [&] { return endpoints[0].counter("messages_received") > count; });
    for (const Request& request : requests) {
      rank.wait_until("all to all", [&] { return request.done; });
      CHECK_EQ(request.error_text, "");
    }
    for (size_t i = 0; i < received.size(); ++i) CHECK_EQ(received[i], i % everyone);
    const std::vector<uint64_t> retries = rank.gather(endpoints[0].counter("shortage_retries"));
    CHECK_THAT(*std::ranges::max_element(retries), >, 0);
    rank.wait_until("few descriptors", [&] { return count_entries("/proc/self/fd") < 8 * kEach; });
    rank.barrier();
  });
}

TEST_IN(kLong, an_unused_address_costs_at_most_128_bytes) {
  run(1, {}, [](Rank&, Endpoint& endpoint) {
    constexpr size_t kCount = 100000;
    const size_t before = resident_bytes();
    for (size_t id = 1; id <= kCount; ++id) {
      const std::string text = "fi_keel://5/1/1/" + std::to_string(id) + "/0/127.0.0.1";
      CHECK_EQ(fi_av_insertsvc(endpoint.vector(), text.c_str(), nullptr, nullptr, 0, nullptr), 1);
    }
    CHECK_THAT((resident_bytes() - before) / kCount, <=, 128);
  });
}

// What rank 0's memory grows by for each endpoint of rank 1's that it talks to.
static size_t cost_per_peer(size_t peers, size_t messages, size_t size) {
  return job_result(2, [&](Rank& rank) {
    choose_transport(rank.index);
    Endpoint endpoint;
    join(rank, endpoint);
    Bytes bytes(size, 1);
    std::deque<Endpoint> others;
    size_t before = 0;
    // The first few also pay for what all peers share.
    for (size_t i = 0; i < 4 + peers; ++i) {
      if (i == 4) before = resident_bytes();
      Endpoint& own = rank.index == 0 ? endpoint : others.emplace_back(endpoint, Options());
      const fi_addr_t peer = own.insert(rank.gather(own.name())[1 - rank.index]);
      for (size_t message = 0; message < messages; ++message) {
        own.send_now(peer, bytes.data(), size);
        own.receive_now(peer, bytes.data(), size);
      }
    }
    const size_t cost = (resident_bytes() - before) / peers;
    rank.barrier();
    return cost;
  });
}

TEST_IN(kLong, an_active_local_peer_costs_at_most_128_kib) {
  // Enough traffic to touch every page of both rings.
  const size_t cost = cost_per_peer(100, 300, kKiB);
  CHECK_THAT(cost, >, 100 * kKiB);
  CHECK_THAT(cost, <=, 128 * kKiB);
}

TEST_IN(kLong, all_peers_are_sent_to_through_one_lane) {
  constexpr size_t kPeers = 40;
  run_pair_with("FI_KEEL_SINGLE_COPY", "off", [](Rank& rank, Endpoint& endpoint) {
    Bytes bytes(4 * kMiB, 1);
    std::deque<Endpoint> others;
    size_t before = 0;
    for (size_t i = 0; i <= kPeers; ++i) {
      if (i == 1) before = resident_bytes();
      Endpoint& own = rank.index == 0 ? endpoint : others.emplace_back(endpoint, Options());
      const fi_addr_t peer = own.insert(rank.gather(own.name())[1 - rank.index]);
      rank.index == 0 ? own.send_now(peer, bytes.data(), bytes.size())
                      : own.receive_now(peer, bytes.data(), bytes.size());
    }
    if (rank.index == 0) {
      CHECK_THAT(endpoint.counter("shm_lane_bytes"), >, kPeers * 32 * kKiB);
      CHECK_THAT((resident_bytes() - before) / kPeers, <=, 128 * kKiB);
    }
    rank.barrier();
  });
}

TEST_IN(kLong, domains_opened_one_after_another_all_get_a_cache_and_leak_nothing) {
  run(1, [](Rank& rank) {
    const auto open_one = [] {
      const Endpoint endpoint;
      fi_keel_cache_trial trial{sizeof trial, 1, 0, 0, 0, {}};
      check(endpoint.domain_extension().try_cache(endpoint.domain(), &trial), "try_cache");
      CHECK_EQ(std::string(trial.status), "userfaultfd monitor");
    };
    const size_t threads = count_entries("/proc/self/task");
    // The first also loads libfabric's providers.
    beside_allocating_threads(open_one);
    const size_t descriptors = count_entries("/proc/self/fd");
    beside_allocating_threads([&] {
      for (size_t cycle = 0; cycle < at_scale(100, 1000); ++cycle) open_one();
    });
    CHECK_EQ(count_entries("/proc/self/fd"), descriptors);
    rank.wait_until("the threads to end",
                    [&] { return count_entries("/proc/self/task") == threads; });
  });
}

TEST_IN(kVerbs, an_idle_connection_costs_under_64_kib) {
  // An imitated device's queues would count as keel's.
  const Setting device("KEEL_TEST_NIC", "");
  // The thread's first turn would bring in its stack and its heap.
  const Setting counted = no_async_progress();
  CHECK_THAT(cost_per_peer(16, 70, 8), <, 64 * kKiB);
}

namespace {

// A server that polls looks for calls only every few milliseconds, so several clients share a wait.
constexpr size_t kAtOnce = 4;

void visit_at_once(const Endpoint& base, const Name& server) {
  struct Visit {
    Visit(const Endpoint& base, const Name& server) : client(base, {}) {
      const fi_addr_t peer = client.insert(server);
      client.receive(peer, &answer, 1, 0, answered);
      client.send(peer, &name, sizeof name, 0, sent);
    }
    Endpoint client;
    Name name = client.name();
    char answer = 0;
    Request sent;
    Request answered;
  };
  std::deque<Visit> visits;
  while (visits.size() < kAtOnce) visits.emplace_back(base, server);
  for (Patience patience("the server"); !visits.empty(); patience.spend()) {
    for (Visit& visit : visits) visit.client.poll();
    const Visit& first = visits.front();
    CHECK(first.sent.error == 0 && first.answered.error == 0);
    if (first.sent.done && first.answered.done) visits.pop_front();
  }
}

}  // namespace

TEST_IN(kLong | kTcp, memory_and_descriptors_level_off_over_5000_restarts) {
  run_pair([](Rank& rank, Endpoint& endpoint) {
    const Name server = rank.gather(endpoint.name())[0];
    size_t memory = 0;
    size_t descriptors = 0;
    for (size_t life = 1; life <= 5000; ++life) {
      if (rank.index == 1) {
        if (life % kAtOnce == 0) visit_at_once(endpoint, server);
        continue;
      }
      Name name{};
      endpoint.receive_now(FI_ADDR_UNSPEC, &name, sizeof name);
      fi_addr_t peer = endpoint.insert(name);
      endpoint.send_now(peer, &name, 1);
      check(fi_av_remove(endpoint.vector(), &peer, 1, 0), "fi_av_remove");
      if (life % 500 != 0) continue;
      rank.wait_until("the peers to be noticed gone", [&] {
        return endpoint.counter("peers_lost") + endpoint.counter("links_released") >= life;
      });
      if (life == 1500)
        memory = resident_bytes_in_use(), descriptors = count_entries("/proc/self/fd");
    }
    if (rank.index != 0) return;
    CHECK_THAT(resident_bytes_in_use(), <, memory + 512 * kKiB);
    // Either count may include the short-lived connection of a nudge.
    rank.wait_until("the descriptors to level off",
                    [&] { return count_entries("/proc/self/fd") <= descriptors; });
  });
}
