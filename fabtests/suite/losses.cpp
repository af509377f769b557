// What the user is told, with no setting, when a peer is lost.
#include <algorithm>
#include <deque>

#include "fabtests/suite/suite.h"

using namespace keel::test;

namespace {

size_t lines_in(const std::string& text) { return std::ranges::count(text, '\n'); }

}  // namespace

TEST_IN(kAll, an_operation_that_fails_for_a_dead_peer_gets_one_line) {
  run(2, [](Rank& rank) {
    Endpoint endpoint;
    join(rank, endpoint);
    greet(endpoint, 1 - rank.index);
    rank.barrier();
    if (rank.index == 1) rank.kill(1);
    const CapturedErrors said;
    for (int time = 0; time < 3; ++time) {
      Request request;
      endpoint.receive(1, nullptr, 0, 0, request);
      CHECK(endpoint.outcome(request) != 0);
    }
    CHECK_EQ(lines_in(said.text()), 1);
    CHECK_HAS(said.text(), "cannot reach " + peer_name(rank, 1) + ": ");
    CHECK_HAS(said.text(), "See whether its process has failed or was killed");
    CHECK(said.text().find("silent") == std::string::npos);
  });
}

TEST_IN(kShm | kTcp, many_lost_peers_get_a_few_lines) {
  run(2, [](Rank& rank) {
    constexpr size_t kPeers = 20;
    Endpoint endpoint;
    join(rank, endpoint);
    std::deque<Endpoint> victims;
    for (size_t i = 0; i < kPeers; ++i) {
      const Name name = rank.index == 1 ? victims.emplace_back(endpoint, Options()).name() : Name();
      const fi_addr_t peer = endpoint.insert(rank.gather(name)[1]);
      if (rank.index == 0) endpoint.send_now(peer, nullptr, 0);
      if (rank.index == 1) victims.back().receive_now(FI_ADDR_UNSPEC, nullptr, 0);
    }
    rank.barrier();
    if (rank.index == 1) rank.kill(1);
    const CapturedErrors said;
    std::vector<Request> requests(kPeers);
    for (size_t i = 0; i < kPeers; ++i) endpoint.receive(2 + i, nullptr, 0, 0, requests[i]);
    for (Request& request : requests) CHECK(endpoint.outcome(request) != 0);
    CHECK_EQ(lines_in(said.text()), 4);
    CHECK_HAS(said.text(), "more peers are lost");
  });
}

TEST_IN(kAll, a_peer_that_closes_in_good_order_gets_no_line) {
  run(2, [](Rank& rank) {
    Endpoint endpoint;
    join(rank, endpoint);
    greet(endpoint, 1 - rank.index);
    if (rank.index == 1) return rank.await(0, 1);
    const CapturedErrors said;
    Request request;
    endpoint.receive(1, nullptr, 0, 0, request);
    rank.reach(1);
    rank.wait_until("the peer to be missed", [&] { return endpoint.counter("peers_lost") == 1; });
    endpoint.close();
    CHECK_EQ(said.text(), "");
  });
}

TEST_IN(kAll, a_close_says_what_was_lost_with_a_peer_that_died_first) {
  const Setting silent = no_async_progress();
  run(2, [](Rank& rank) {
    Endpoint endpoint;
    join(rank, endpoint);
    greet(endpoint, 1 - rank.index);
    const Bytes bytes(256 * kKiB, 1);
    Request requests[2];
    for (const uint64_t tag : {0, 1})
      rank.index == 0 ? endpoint.send(1, bytes.data(), bytes.size(), tag, requests[tag])
                      : probe(endpoint, 0, tag, requests[tag]);
    rank.barrier();
    rank.while_waiting = nullptr;
    rank.barrier();
    if (rank.index == 1) rank.kill(1);
    const CapturedErrors said;
    endpoint.close();
    CHECK_HAS(said.text(), "cannot reach " + peer_name(rank, 1) + ": ");
    CHECK_HAS(said.text(), "Messages lost with it: 2. ");
  });
}
