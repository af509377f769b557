// Links that break, on the simulated clock. schedules.cpp breaks them at every step.
#include "prov/keel/test/sim/duo.h"

namespace {

using namespace keel;
using namespace keel::sim;
using association::Replay;

// Two endpoints that have exchanged a message, over a link that can break.
struct BreakableDuo : Duo {
  explicit BreakableDuo(const NetworkShape& shape = {.can_break = true}) : Duo(shape) {
    serve_rma_by_device();
    open_region();
    pass();
  }

  void start_send(size_t size = 8, uint64_t flags = FI_DELIVERY_COMPLETE) {
    CHECK_EQ(a.send(2, {{memory.data(), size}, 1, 0, nullptr, kTaggedCall | flags}), 0);
  }
  void pass() {
    post(1);
    start_send();
    CHECK(!await(b, kMillisecond).error && !await(a, kMillisecond).error);
  }
  core::PeerEntry& peer() { return a.worker->peers().at(a.index_of(2)); }
};

TEST(silence_fails_operations_after_the_timeout_and_no_sooner) {
  BreakableDuo duo;
  duo.network.cut(1, 2);
  duo.start_send();
  const Nanos start = duo.network.time;
  const Error error = duo.await(duo.a, 100 * kMillisecond).error;
  CHECK_EQ(error.code(), FI_EHOSTUNREACH);
  CHECK_HAS(error.text(), "silent for 15 min (FI_KEEL_PEER_TIMEOUT)");
  CHECK_EQ((duo.network.time - start) / kSecond, 900);
  duo.run_for(kSecond);
  CHECK(!duo.a.next_event() && duo.a.stats().replay_bytes == 0);
}

TEST(an_inject_that_a_lost_peer_may_lack_makes_an_error_entry_if_that_is_expected) {
  for (const bool is_expected : {true, false}) {
    proto::ProtocolOptions options{1024, false};
    if (is_expected) options.lost_inject_context = &options;
    Duo duo({.can_break = true, .peer_timeout = kSecond}, options);
    while (duo.inject(1) != 0) duo.turn(kMillisecond);
    duo.run_for(kSecond);
    duo.network.cut(1, 2);
    CHECK(duo.inject(2) == 0 && duo.inject(3, 1000) == 0);
    CHECK_EQ(duo.a.send(2, {{duo.bytes, 8}, 4, 0, nullptr, kTaggedCall}), 0);
    CHECK(!duo.await(duo.a).error);
    duo.run_for(10 * kSecond);
    CHECK_EQ(duo.a.stats().peers_lost, 1);
    for (uint64_t tag = 2; is_expected && tag <= 3; ++tag) {
      const Event event = duo.await(duo.a);
      CHECK(event.error.code() == FI_EHOSTUNREACH && event.entry.op_context == &options);
      CHECK(event.entry.flags == (FI_SEND | FI_TAGGED) && event.entry.tag == tag);
    }
    CHECK(!duo.a.next_event());
  }
}

TEST(neither_our_own_stop_nor_any_silence_without_a_limit_ends_an_association) {
  for (const bool is_stopped : {true, false}) {
    BreakableDuo duo({.can_break = true, .peer_timeout = is_stopped ? 10 * kSecond : kForEver});
    duo.network.cut(1, 2);
    duo.post(1);
    duo.start_send();
    duo.run_for(2 * kSecond);
    duo.run_for(24 * 3600 * kSecond, is_stopped ? 12 * 3600 * kSecond : kSecond);
    duo.run_for(2 * kSecond);
    duo.network.heal();
    CHECK(!duo.await(duo.b, kMillisecond).error && !duo.await(duo.a, kMillisecond).error);
    CHECK(duo.a.stats().outages_survived == 1 && duo.a.stats().packets_replayed == 1);
  }
}

TEST(a_first_contact_waits_for_the_network_and_is_tried_afresh_after_the_timeout) {
  Duo duo({.can_break = true, .peer_timeout = 5 * kSecond});
  duo.network.cut(1, 2);
  duo.post(1);
  for (const bool mends : {false, true}) {
    CHECK_EQ(duo.a.send(2, {{}, 1, 0, nullptr, kTaggedCall}), 0);
    duo.run_for(4 * kSecond);
    if (mends) duo.network.heal();
    CHECK_EQ(duo.await(duo.a, kMillisecond).error.code(), mends ? 0 : FI_EHOSTUNREACH);
  }
  CHECK(!duo.await(duo.b).error);
}

// The receiver was never given the sender's address, so only the sender can connect.
TEST(a_first_link_that_breaks_before_its_hello_is_made_again_by_the_side_that_can) {
  Duo duo({.can_break = true});
  duo.post(1);
  CHECK_EQ(duo.a.send(2, {{}, 1, 0, nullptr, kTaggedCall | FI_DELIVERY_COMPLETE}), 0);
  duo.b.progress();
  duo.network.carry_all();
  duo.a.progress();
  duo.network.reset(1, 2);
  for (int turns = 0; turns < 100; ++turns, duo.network.time += 10 * kMillisecond) duo.b.progress();
  CHECK(!duo.await(duo.a, kMillisecond).error && !duo.await(duo.b, kMillisecond).error);
  CHECK(duo.a.stats().packets_replayed == 1 && duo.b.stats().peers_lost == 0);
}

// The target gives the initiator up and frees its entry, while the initiator is stopped.
TEST(an_association_that_the_peer_has_forgotten_is_never_resumed) {
  for (const bool is_clean : {false, true}) {
    BreakableDuo duo({.can_break = true, .peer_timeout = kSecond});
    duo.run_for(2 * kSecond);
    uint64_t word = 0;
    const auto add = [&] {
      CHECK_EQ(duo.a.access(2, {proto::Kind::write, {&++word, 8}, 0, 0, nullptr, FI_COMPLETION}),
               0);
    };
    if (!is_clean) add();
    duo.network.carry_all();
    duo.network.reset(1, 2);
    for (int polls = 0; polls < 20; ++polls) duo.b.progress();
    duo.network.cut(1, 2);
    for (int turns = 0; duo.b.worker->peers().size() != 0;
         ++turns, duo.network.time += 10 * kMillisecond) {
      CHECK_THAT(turns, <, 1000);
      duo.b.progress();
    }
    CHECK_EQ(std::exchange(duo.memory[0], {}), is_clean ? std::byte{0} : std::byte{1});
    duo.network.heal();
    // It finds the break before it has anything to lose.
    if (is_clean) duo.run_for(kSecond);
    add();
    for (uint64_t each = 0; each < word; ++each) {
      const Error error = duo.await(duo.a, kMillisecond).error;
      is_clean ? CHECK(!error) : CHECK_HAS(error.text(), "has forgotten");
    }
    CHECK_EQ(duo.memory[0], is_clean ? std::byte{1} : std::byte{0});
  }
}

TEST(a_put_in_doubt_lands_once_if_the_target_can_tell_and_is_never_repeated) {
  size_t landed = 0;
  for (size_t round = 0; round < 24; ++round) {
    const bool can_tell = round % 2 == 0;
    BreakableDuo duo({.direct = DirectAccess::by_device, .can_break = true});
    duo.network.tells_progress = can_tell;
    uint64_t word = 7;
    const auto put = [&](uint64_t flags) {
      CHECK_EQ(
          duo.a.access(2, {proto::Kind::write, {&word, 8}, 0, 0, nullptr, FI_COMPLETION | flags}),
          0);
    };
    put(0);
    CHECK(!duo.await(duo.a).error && duo.network.served_alone == 1);
    duo.memory[0] = {};
    put(0);
    if (round % 4 < 2) duo.network.carry_all();
    // The target has seen it, and uses the word for something else.
    const bool has_landed = duo.memory[0] == std::byte{7};
    if (has_landed) duo.memory[0] = std::byte{9};
    // Every Duo has the same seed, so this gives each round other random choices.
    for (size_t draw = 0; draw < round; ++draw) duo.network.below(2);
    duo.peer().link->cut(Error(FI_ECONNRESET));
    duo.a.progress();
    const bool is_in_doubt = duo.peer().one_sided.is_active();
    landed += has_landed && is_in_doubt && can_tell ? 1 : 0;
    CHECK_EQ(duo.await(duo.a, kMillisecond).error.code(),
             can_tell || !is_in_doubt ? 0 : FI_ETIMEDOUT);
    CHECK_EQ(duo.memory[0], has_landed ? std::byte{9} : can_tell ? std::byte{7} : std::byte{0});
  }
  CHECK_THAT(landed, >, 0);
}

TEST(traffic_moves_to_the_fallback_and_back_again) {
  BreakableDuo duo({.can_break = true, .has_fallback = true});
  for (uint64_t round = 1; round <= 3; ++round) {
    duo.network.cut(1, 2, 1);
    for (int passes = 0; passes < 20; ++passes, duo.run_for(kSecond)) duo.pass();
    CHECK_EQ(duo.peer().transport, 1);
    // The larger packets of the fallback would not fit on the way back.
    CHECK_EQ(duo.peer().link->caps.packet_limit, kSmallestPacketLimit);
    duo.network.heal();
    for (int passes = 0; duo.peer().transport != 0; ++passes, duo.run_for(100 * kMillisecond)) {
      CHECK_THAT(passes, <, 400);
      duo.pass();
    }
    duo.pass();
    CHECK(duo.a.stats().path_changes == 2 * round && duo.a.stats().outages_survived == round);
  }
}

TEST(copies_are_bounded_for_each_peer_and_for_the_endpoint_and_an_idle_peer_keeps_none) {
  constexpr size_t kBlock = 8 << 10;
  for (const size_t count : {1, 24}) {
    Network network(1, {.capacity = SIZE_MAX, .can_break = true});
    const proto::ProtocolOptions options{1024, false, {1 << 20, 1 << 30}};
    Node hub(network, 1, options);
    std::deque<Node> peers;
    while (peers.size() < count) peers.emplace_back(network, 2 + peers.size(), options);
    const auto run = [&](int turns) {
      for (; turns != 0;
           --turns, network.time += 10 * kMillisecond, network.carry_all(), hub.progress())
        for (Node& peer : peers) peer.progress();
    };
    std::byte bytes[4000] = {};
    const auto inject = [&](const Node& to) {
      return hub.send(to.id, {{bytes, sizeof bytes}, 0, 0, nullptr, FI_TAGGED | FI_INJECT}) == 0;
    };
    for (const Node& peer : peers) inject(peer);
    run(10);
    uint64_t sent = 0;
    for (const Node& peer : peers) {
      // However much the others hold, each gets some room.
      CHECK(inject(peer));
      for (++sent; inject(peer);) ++sent;
    }
    const size_t bound = std::min(count * Replay::kMostBytes, association::ReplayPool::kMostBytes);
    CHECK_THAT(hub.stats().replay_bytes, >=, bound);
    CHECK_THAT(hub.stats().replay_bytes, <=, bound + count * kBlock);
    run(600);
    CHECK_EQ(hub.stats().replay_bytes, 0);
    for (const Node& peer : peers) sent -= peer.stats().messages_received;
    CHECK_EQ(sent, 0);
  }
}

TEST(a_hostile_count_or_association_id_is_refused) {
  using association::Hello;
  const std::function<void(Hello&)> lies[] = {[](Hello& hello) { hello.delivered += 2; },
                                              [](Hello& hello) { hello.delivered = 0; },
                                              [](Hello& hello) { hello.delivered = UINT64_MAX; },
                                              [](Hello& hello) { hello.sent = 0; },
                                              [](Hello& hello) { hello.sent = UINT64_MAX; },
                                              [](Hello& hello) { ++hello.id; },
                                              [](Hello& hello) { hello.id = 0; },
                                              [](Hello& hello) { hello.known_id = 0; },
                                              [](Hello& hello) { hello.packet_limit = 1; },
                                              [](Hello& /*hello*/) {}};
  for (const auto& lie : lies) {
    BreakableDuo duo;
    duo.pass();
    duo.post(1);
    duo.start_send();
    duo.network.reset(1, 2);
    duo.network.tamper = [&](uint64_t from, const PacketHeader& header,
                             std::span<std::byte> payload) {
      if (from == 2 && header.kind == static_cast<uint8_t>(association::Control::hello))
        lie(*reinterpret_cast<Hello*>(payload.data()));
    };
    const bool is_honest = &lie == std::end(lies) - 1;
    CHECK_EQ(duo.await(duo.a, kMillisecond).error.code() == 0, is_honest);
    CHECK_EQ(duo.b.stats().messages_received, is_honest ? 3 : 2);
  }
  BreakableDuo duo;
  CHECK(duo.peer().send_uncounted(
      association::control_header(association::Control::acknowledge, 99)));
  duo.run_for(kSecond);
  CHECK_EQ(duo.b.stats().peers_lost, 1);
}

TEST(a_close_and_an_exit_wait_until_what_a_break_lost_has_arrived) {
  for (const bool exits : {false, true}) {
    BreakableDuo duo;
    duo.network.cut(1, 2);
    CHECK_EQ(duo.inject(1), 0);
    CHECK(duo.a.worker->has_unsent());
    const auto step = [&] { return exits ? duo.a.worker->exit_step() : duo.a.close_step(); };
    for (int turns = 0; turns < 600; ++turns, duo.turn(kSecond)) CHECK(!step());
    duo.network.heal();
    for (int turns = 0; !step(); ++turns, duo.turn(kMillisecond)) CHECK_THAT(turns, <, 1000);
    duo.run_for(kSecond);
    CHECK_EQ(duo.b.stats().messages_received, 2);
  }
}

}  // namespace
