// Endpoints with more peers than they may have links.
#include "client/pattern.h"
#include "prov/keel/test/sim/duo.h"

using namespace keel;
using namespace keel::sim;

namespace {

// The first node has id 1.
struct Crowd {
  Crowd(size_t count, size_t most_links, bool has_fallback = false)
      : network(1, {DirectAccess::by_device, 64, 8192, false, most_links, true, has_fallback}) {
    while (nodes.size() < count) nodes.emplace_back(network, nodes.size() + 1);
  }

  Node& operator[](uint64_t id) { return nodes[id - 1]; }
  void turn(Nanos time = kMillisecond) {
    network.time += time;
    network.carry_all();
    for (Node& node : nodes)
      if (node.worker && !stopped.contains(node.id)) node.progress();
    CHECK_EQ(network.fault, "");
  }
  Event await(uint64_t id, Nanos step = kMillisecond) {
    for (int turns = 0; turns < 10000; ++turns, turn(step))
      if (const std::optional<Event> event = (*this)[id].next_event()) return *event;
    throw std::runtime_error("no completion came");
  }
  void start_send(uint64_t from, uint64_t to, size_t size) {
    CHECK_EQ((*this)[from].send(to, {{out.data(), size}, 0, 0, nullptr, kTaggedCall}), 0);
  }
  void post(uint64_t at, uint64_t from) {
    CHECK_EQ(
        (*this)[at].receive(from, {{in.data(), in.size()}, 0, 0, nullptr, nullptr, kTaggedCall}),
        0);
  }
  void pass(uint64_t from, uint64_t to) {
    start_send(from, to, 8);
    post(to, from);
    CHECK(!await(to).error && !await(from).error);
  }
  // Node 1 talks to the last two until its link to node 2 has gone.
  void crowd_out() {
    for (const uint64_t id : {nodes.size() - 1, nodes.size()}) pass(1, id);
    for (int turns = 0; turns < 10; ++turns) turn();
    CHECK_EQ((*this)[2].stats().links_suspended, 1);
  }

  std::vector<std::byte> out = std::vector<std::byte>(20000);
  std::vector<std::byte> in = out;
  Network network;
  std::deque<Node> nodes;
  std::set<uint64_t> stopped;
};

}  // namespace

TEST(the_idlest_link_is_the_one_that_is_closed) {
  Crowd crowd(12, 3);
  for (uint64_t passing = 3; passing <= 12; ++passing) {
    crowd.start_send(1, passing, 8);
    for (int times = 0; times < 10; ++times) crowd.pass(1, 2);
    CHECK(!crowd.await(1).error);
  }
  CHECK_EQ(crowd[1].stats().links_suspended, 8);
  CHECK_EQ(crowd[2].stats().links_suspended, 0);
}

TEST(seven_peers_in_turn_with_room_for_six_cost_two_connections_a_round) {
  for (const Nanos pause : {Nanos{0}, 3 * kSecond}) {
    Crowd crowd(8, 6);
    for (size_t round = 0; round < 10; ++round) {
      const uint64_t before = crowd[1].stats().peers_connected;
      for (uint64_t peer = 2; peer <= 8; ++peer) {
        crowd.pass(1, peer);
        for (Nanos left = pause; left > 0; left -= 100 * kMillisecond)
          crowd.turn(100 * kMillisecond);
      }
      CHECK_THAT(crowd[1].stats().peers_connected - before, <=, round == 0 ? 7 : 2);
    }
  }
}

TEST(peers_that_come_back_take_the_places_of_those_that_do_not) {
  Crowd crowd(8, 4);
  for (uint64_t peer = 2; peer <= 8; ++peer) crowd.pass(1, peer);
  uint64_t before = 0;
  for (size_t round = 0; round < 10; ++round) {
    before = crowd[1].stats().peers_connected;
    for (uint64_t peer = 2; peer <= 4; ++peer) crowd.pass(1, peer);
    for (int turns = 0; turns < 5; ++turns) crowd.turn(100 * kMillisecond);
  }
  CHECK_EQ(crowd[1].stats().peers_connected, before);
}

TEST(an_all_to_all_among_ten_times_the_budget_connects_each_pair_about_once) {
  for (const uint64_t budget : {2, 4, 8}) {
    const uint64_t count = 10 * budget + 1;
    Crowd crowd(count, budget, true);
    for (uint64_t round = 1; round <= 5; ++round) {
      for (uint64_t step = 1; step < count; ++step) {
        for (Node& node : crowd.nodes) {
          crowd.start_send(node.id, (node.id - 1 + step) % count + 1, 8);
          crowd.post(node.id, 0);
        }
        for (Node& node : crowd.nodes)
          CHECK(!crowd.await(node.id).error && !crowd.await(node.id).error);
      }
    }
    for (const Node& node : crowd.nodes) {
      CHECK_EQ(node.stats().messages_received, 5 * (count - 1));
      CHECK_THAT(node.stats().peers_connected, <=, count - 1 + budget);
    }
    CHECK_EQ(crowd.network.most_links_seen, budget);
  }
}

TEST(a_busy_peer_of_the_overflow_takes_the_place_of_a_stale_link) {
  // The end that has no room leads the upgrade, and then follows it.
  for (const uint64_t hub : {1, 4}) {
    Crowd crowd(4, 2, true);
    const uint64_t late = 5 - hub;
    for (const uint64_t peer : {uint64_t{2}, uint64_t{3}, late}) crowd.pass(hub, peer);
    for (int rounds = 0; rounds < 10; ++rounds) {
      for (int turns = 0; turns < 20; ++turns) crowd.turn(100 * kMillisecond);
      crowd.pass(hub, late);
    }
    CHECK(crowd[hub].stats().links_suspended == 0 && crowd[hub].stats().path_changes == 0);
    for (int turns = 0; crowd[hub].stats().path_changes == 0;
         ++turns, crowd.turn(50 * kMillisecond)) {
      CHECK_THAT(turns, <, 1000);
      crowd.pass(hub, late);
    }
    CHECK_EQ(crowd[hub].stats().links_suspended, 1);
  }
}

TEST(a_peer_that_the_fallback_cannot_reach_still_gets_room) {
  for (const bool hub_calls : {true, false}) {
    Crowd crowd(4, 2, true);
    crowd.network.cut(1, 4, 2);
    for (const uint64_t peer : {2, 3}) crowd.pass(1, peer);
    hub_calls ? crowd.start_send(1, 4, 8) : crowd.start_send(4, 1, 8);
    crowd.post(hub_calls ? 4 : 1, 0);
    CHECK(!crowd.await(1).error && !crowd.await(4).error);
    CHECK_EQ(crowd[1].stats().links_suspended, 1);
  }
}

TEST(a_large_message_outlives_its_link_and_is_still_not_copied) {
  Crowd crowd(4, 2);
  client::fill_pattern(crowd.out.data(), crowd.out.size(), 1);
  crowd.start_send(1, 2, crowd.out.size());
  crowd.crowd_out();
  CHECK_EQ(crowd.network.open_keys(), 0);
  crowd.post(2, 1);
  // The FIN may come before the sender's device reports the write.
  crowd.network.holds_completions = true;
  CHECK(!crowd.await(2).error);
  for (int turns = 0; turns < 3; ++turns) crowd.turn();
  CHECK(!crowd[1].next_event());
  crowd.network.holds_completions = false;
  CHECK(!crowd.await(1).error);
  CHECK(crowd.in == crowd.out && crowd.network.direct_copies == 1);
}

TEST(a_sender_gets_no_new_credit_by_reconnecting) {
  Crowd crowd(4, 2);
  const auto inject = [&] {
    return crowd[1].send(2, {{}, 1, 0, nullptr, FI_TAGGED | FI_INJECT}) == 0;
  };
  const auto inject_until_refused = [&] {
    size_t count = 0;
    // Only the application's own polls grant an overdraft.
    for (int refusals = 0; refusals < 500; crowd.turn(), crowd[2].progress_in_background())
      inject() ? (++count, refusals = 0) : ++refusals;
    return count;
  };
  crowd.stopped = {2};
  CHECK_EQ(inject_until_refused(), kWindow);
  crowd.pass(1, 3);
  crowd.start_send(1, 4, 8);
  for (int turns = 0; turns < 500; ++turns, crowd.turn()) crowd[2].progress_in_background();
  CHECK_THAT(crowd[2].stats().links_suspended, >=, 1);
  CHECK_EQ(inject_until_refused(), 0);
}

TEST(a_peer_that_does_not_answer_keeps_only_its_own_link) {
  Crowd crowd(6, 2);
  crowd.pass(1, 2);
  crowd.stopped = {2};
  for (uint64_t id = 3; id <= 6; ++id) crowd.pass(1, id);
  crowd.stopped.clear();
  crowd.pass(2, 1);
}

TEST(a_link_in_constant_use_makes_way_in_the_end) {
  Crowd crowd(4, 2);
  crowd.pass(1, 2);
  crowd.pass(1, 3);
  crowd.start_send(1, 4, 8);
  for (int turns = 0; crowd[4].stats().messages_received == 0; ++turns, crowd.turn()) {
    CHECK_THAT(turns, <, 1000);
    for (const uint64_t id : {2, 3}) crowd[1].send(id, {{}, 1, 0, nullptr, FI_TAGGED | FI_INJECT});
  }
}

TEST(callers_that_never_rest_do_not_keep_an_endpoint_from_calling) {
  Crowd crowd(7, 2);
  for (int turns = 0; crowd[2].stats().messages_received == 0; ++turns, crowd.turn()) {
    CHECK_THAT(turns, <, 3000);
    if (turns == 100) crowd.start_send(1, 2, 8);
    for (uint64_t id = 3; id <= 7; ++id)
      crowd[id].send(1, {{}, 1, 0, nullptr, FI_TAGGED | FI_INJECT});
  }
}

TEST(a_send_that_waits_for_a_suspended_peer_fails_if_that_dies) {
  Crowd crowd(4, 2);
  crowd.start_send(1, 2, crowd.out.size());
  crowd.crowd_out();
  crowd.network.kill(2);
  crowd.stopped = {2};
  CHECK_EQ(crowd.await(1, 10 * kMillisecond).error.code(), FI_ECONNREFUSED);
}

TEST(a_receive_that_names_a_dead_peer_of_the_overflow_fails_after_one_watch) {
  Crowd crowd(4, 2, true);
  for (const uint64_t peer : {2, 3}) crowd.pass(1, peer);
  crowd.network.kill(4);
  crowd.stopped = {4};
  crowd.post(1, 4);
  const Nanos start = crowd.network.time;
  CHECK_EQ(crowd.await(1, 10 * kMillisecond).error.code(), FI_ECONNREFUSED);
  CHECK_THAT(crowd.network.time - start, <, 12 * kSecond);
}

// The cut comes when only one side has had the other's last packet.
TEST(a_cut_in_the_middle_of_a_suspension_gives_no_read_the_bytes_of_another) {
  Crowd crowd(4, 2);
  uint64_t words[] = {11, 22};
  uint64_t seen[2] = {};
  memory::Region region{0, reinterpret_cast<uintptr_t>(words), sizeof words, 0, FI_REMOTE_READ};
  crowd[1].resources.regions.add(region);
  const auto read = [&](size_t index) {
    CHECK_EQ(crowd[2].access(
                 1, {proto::Kind::read, {&seen[index], 8}, 8 * index, 0, nullptr, FI_COMPLETION}),
             0);
  };
  crowd.start_send(2, 1, 8);
  crowd.post(1, 0);
  CHECK(!crowd.await(1).error && !crowd.await(2).error);
  crowd.stopped = {2};
  for (const uint64_t id : {3, 4}) crowd.pass(1, id);
  read(0);
  crowd.network.carry_all();
  for (int polls = 0; polls < 10; ++polls) crowd[2].progress();
  crowd.network.cut(1, 2);
  for (int turns = 0; turns < 500; ++turns) crowd.turn();
  crowd.network.heal();
  crowd.stopped.clear();
  read(1);
  CHECK(!crowd.await(2).error);
  CHECK_EQ(seen[0], 11);
  CHECK(!crowd.await(2).error);
  CHECK_EQ(seen[1], 22);
}

TEST(an_endpoint_that_closes_reconnects_to_finish_its_sends) {
  Crowd crowd(4, 2);
  client::fill_pattern(crowd.out.data(), crowd.out.size(), 1);
  crowd.start_send(1, 2, crowd.out.size());
  crowd.crowd_out();
  for (int turns = 0; !crowd[1].close_step(); ++turns, crowd.turn()) CHECK_THAT(turns, <, 1000);
  crowd.post(2, 0);
  CHECK(!crowd.await(2).error && crowd.in == crowd.out);
}

// A peer exists only from the hub's first send to it until its link has gone, so that the test fits
// in memory.
TEST_IN(kLarge, one_endpoint_talks_to_100000_peers_with_64_links_and_1200_bytes_for_each) {
  constexpr uint64_t kPeers = 100000;
  Crowd crowd(1, 64);
  Node& hub = crowd[1];
  std::map<uint64_t, Node> present;
  std::vector<uint64_t> answers(kPeers + 2);
  uint64_t next = 2;
  uint64_t answered = 0;
  for (int turns = 0; answered < kPeers; ++turns, crowd.turn(2 * kMillisecond)) {
    CHECK_THAT(turns, <, 100000);
    for (; next < kPeers + 2 && present.size() < 128; ++next) {
      Node& peer = present.try_emplace(next, crowd.network, next).first->second;
      CHECK_EQ(peer.receive(0, {{&answers[next], 8}, 0, 0, nullptr, nullptr, kTaggedCall}), 0);
      CHECK_EQ(hub.send(next, {{&next, 8}, 0, 0, nullptr, kTaggedCall | FI_INJECT}), 0);
    }
    for (auto& [id, peer] : present) {
      peer.progress();
      const std::optional<Event> event = peer.next_event();
      if (!event || (event->entry.flags & FI_RECV) == 0) continue;
      CHECK_EQ(answers[id], id);
      CHECK_EQ(peer.send(1, {{&answers[id], 8}, id, 0, nullptr, kTaggedCall}), 0);
      CHECK_EQ(hub.receive(id, {{&answers[id], 8}, id, 0, nullptr, nullptr, kTaggedCall}), 0);
    }
    while (const std::optional<Event> event = hub.next_event()) {
      CHECK(!event->error);
      answered += (event->entry.flags & FI_RECV) != 0 ? 1 : 0;
    }
    std::erase_if(present, [&](const auto& each) {
      const core::PeerEntry& entry = hub.worker->peers().at(each.first - 2);
      return entry.state == association::State::suspended && !entry.is_awaited() &&
             each.second.stats().messages_sent == 1;
    });
  }
  present.clear();
  CHECK(crowd.network.most_links_seen == 64 && hub.stats().peers_lost == 0);
  CHECK_THAT(hub.stats().links_suspended, >=, kPeers - 64);
  const size_t with_hub = heap.live_bytes;
  crowd.nodes.clear();
  CHECK_THAT((with_hub - heap.live_bytes) / kPeers, <=, 1200);
}
