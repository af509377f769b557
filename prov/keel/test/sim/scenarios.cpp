// Behaviour that takes much time, many peers or an exact moment, on the simulated clock.
#include <deque>

#include "client/pattern.h"
#include "prov/keel/test/sim/duo.h"

using namespace keel;
using namespace keel::sim;

TEST(a_sender_gets_one_window_and_then_waits) {
  Duo duo;
  CHECK_EQ(duo.inject_until_refused(), kWindow);
  CHECK(duo.a.stats().credit_waits == 1 && duo.b.stats().credit_overdrafts == 0);
}

// As under MPICH, it keeps one receive that nothing matches.
TEST(a_receiver_that_gets_on_stays_bounded_however_many_send_to_it) {
  for (const size_t count : {2, 5}) {
    Network network(1, {});
    Node receiver(network, 1, {1024, false});
    std::deque<Node> senders;
    for (uint64_t id = 2; id < 2 + count; ++id)
      senders.emplace_back(network, id, proto::ProtocolOptions{1024, false});
    std::byte bytes[48] = {};
    const auto post = [&](uint64_t tag) {
      CHECK_EQ(receiver.receive(0, {{bytes, sizeof bytes}, tag, 0, nullptr, nullptr, kTaggedCall}),
               0);
    };
    post(99);
    size_t taken = 0;
    for (size_t turn = 0; turn < 6 * kWindow; ++turn) {
      network.time += 10 * kMicrosecond;
      // The first sender's head start is a backlog, which the others must wait out.
      for (size_t each = 0; each < (turn < kWindow / 8 ? 1 : count); ++each) {
        for (int i = 0; i < 16; ++i)
          senders[each].send(1, {{bytes, sizeof bytes}, 1, 0, nullptr, FI_TAGGED | FI_INJECT});
        senders[each].progress();
      }
      network.carry_all();
      receiver.progress();
      if (receiver.stats().messages_received > taken) post(1);
      while (receiver.next_event()) ++taken;
      CHECK_THAT(receiver.stats().messages_received - taken, <=, count * kWindow);
    }
    CHECK(taken > 5 * kWindow && senders.back().stats().credit_waits != 0);
    CHECK_EQ(receiver.stats().credit_overdrafts, 0);
  }
}

TEST(an_inject_waits_for_payload_credit_and_gets_an_overdraft_of_that) {
  Duo duo;
  constexpr size_t kPayloadWindow = proto::Windows().payload;
  CHECK_EQ(duo.inject_until_refused(proto::kInjectLimit) * proto::kInjectLimit, kPayloadWindow);
  CHECK_EQ(duo.b.stats().unexpected_bytes, kPayloadWindow);
  for (int turns = 0; duo.b.stats().credit_overdrafts == 0; ++turns, duo.turn())
    CHECK_THAT(turns, <, 10000);
  CHECK_EQ(duo.inject_until_refused(proto::kInjectLimit) * proto::kInjectLimit, kPayloadWindow);
  CHECK_EQ(duo.b.stats().unexpected_bytes, 2 * kPayloadWindow);
}

TEST(an_overdraft_comes_soon_for_a_waiting_receiver_and_late_for_an_idle_one) {
  for (const bool is_waiting : {true, false}) {
    Duo duo;
    if (is_waiting) duo.post(2);
    duo.inject_until_refused();
    const Nanos start = duo.network.time;
    while (duo.b.stats().credit_overdrafts == 0 && duo.network.time < start + kSecond) duo.turn();
    const Nanos waited = duo.network.time - start;
    CHECK(is_waiting ? waited < kMillisecond
                     : waited > 5 * kMillisecond && waited < 20 * kMillisecond);
    CHECK_EQ(duo.inject_until_refused(), kWindow);
  }
}

TEST(a_receiver_that_computes_grants_no_overdraft) {
  Duo duo;
  duo.post(2);
  duo.inject_until_refused();
  for (int polls = 0; polls < 5; ++polls) duo.turn(kSecond);
  CHECK_EQ(duo.b.stats().credit_overdrafts, 0);
}

// Its unmatched receive makes it look stuck between any two messages.
TEST(a_slow_receiver_that_polls_in_between_stops_granting_overdrafts) {
  Duo duo;
  duo.post(2);
  for (int message = 0; message < 200; ++message) {
    for (int polls = 0; polls < 100; ++polls, duo.turn())
      while (duo.inject(1) == 0) duo.turn(0);
    duo.post(1);
  }
  CHECK(duo.b.stats().credit_overdrafts > 0 && duo.b.stats().messages_received <= 8 * kWindow);
}

TEST(rma_passes_messages_that_wait_for_credit_unless_it_is_fenced_or_ordered) {
  for (const auto& [flags, is_ordered] : {std::pair{0ULL, false}, {FI_FENCE, false}, {0, true}}) {
    Duo duo({}, {1024, is_ordered});
    duo.open_region();
    duo.inject_until_refused();
    CHECK_EQ(duo.a.send(2, {{}, 1, 0, nullptr, kTaggedCall}), 0);
    CHECK_EQ(
        duo.a.access(2, {proto::Kind::read, {duo.bytes, 8}, 0, 0, nullptr, flags | FI_COMPLETION}),
        0);
    CHECK_EQ(duo.await(duo.a).entry.flags & FI_READ, flags == 0 && !is_ordered ? FI_READ : 0);
  }
}

TEST(a_fenced_message_does_not_wait_for_the_rma_that_passes_it) {
  Duo duo;
  duo.open_region();
  duo.inject_until_refused();
  CHECK_EQ(duo.a.send(2, {{}, 2, 0, nullptr, kTaggedCall | FI_FENCE}), 0);
  duo.post(2);
  // There is always a read on its way.
  for (int turns = 0; !duo.b.next_event(); ++turns, duo.turn()) {
    CHECK_THAT(turns, <, 200);
    CHECK_EQ(duo.a.access(2, {proto::Kind::read, {duo.bytes, 8}, 0, 0, nullptr, FI_COMPLETION}), 0);
  }
}

TEST(replies_for_a_peer_that_does_not_read_are_bounded) {
  // The second initiator ignores the window, as only a faulty one can.
  for (const bool keeps_window : {true, false}) {
    Network network(1);
    proto::Windows windows;
    if (!keeps_window) windows.requests = windows.reply_bytes = UINT32_MAX;
    Node initiator(network, 1, {100000, false, windows});
    Node target(network, 2);
    std::vector<std::byte> memory(4096);
    memory::Region region{0, reinterpret_cast<uintptr_t>(memory.data()), memory.size(), 0,
                          FI_REMOTE_READ};
    target.resources.regions.add(region);
    const size_t before = heap.live_bytes;
    size_t most = 0;
    for (int count = 0; count < 1000; ++count) {
      initiator.access(
          2, {proto::Kind::read, {memory.data(), memory.size()}, 0, 0, nullptr, FI_COMPLETION});
      network.carry_all();
      target.progress();
      most = std::max(most, heap.live_bytes - before);
    }
    // The initiator's requests and the link's packets are in this too.
    CHECK_THAT(most, <, 2 << 20);
    CHECK_EQ(target.stats().peers_lost, keeps_window ? 0 : 1);
  }
}

TEST(an_atomic_whose_ranges_overflow_or_split_an_element_is_refused) {
  const std::array<uint64_t, 2> lengths[] = {
      {8, 8}, {UINT64_MAX - 7, 24}, {uint64_t{1} << 63, (uint64_t{1} << 63) + 16}, {4, 12}};
  for (const auto& [first, second] : lengths) {
    Duo duo;
    duo.open_region();
    core::PeerEntry& peer = duo.a.worker->peers().at(duo.a.index_of(2));
    duo.a.worker->connect(peer);
    const uint64_t payload[] = {0, first, 0, 64, second, 0, 1, 1};
    const PacketHeader header{
        static_cast<uint8_t>(proto::Kind::atomic), 0, {FI_UINT64, FI_SUM}, 2, 0, 0};
    CHECK(peer.try_send(header, {payload, sizeof payload}, {0, sizeof payload}));
    duo.network.carry_all();
    // A poll may end after the hello.
    for (int polls = 0; polls < 3; ++polls) duo.b.progress();
    const bool is_sound = first == 8;
    CHECK_EQ(duo.b.stats().peers_lost, is_sound ? 0 : 1);
    CHECK_EQ(std::ranges::count(duo.memory, std::byte{1}), is_sound ? 2 : 0);
  }
}

TEST(a_shortage_that_lasts_fails_what_waits_and_spares_the_peer) {
  Duo duo;
  duo.network.connect_shortage = {FI_EMFILE, "cannot call"};
  const Nanos start = duo.network.time;
  CHECK_EQ(duo.a.send(2, {{}, 1, 0, nullptr, kTaggedCall}), 0);
  const Error error = duo.await(duo.a, 10 * kMillisecond).error;
  CHECK_EQ(error.code(), FI_EMFILE);
  CHECK_HAS(error.text(), "short of file descriptors (ulimit -n) for 10 s: cannot call");
  CHECK_EQ((duo.network.time - start) / kSecond, 10);

  int result = 0;
  while ((result = duo.inject(1)) == -FI_EAGAIN && duo.network.time < start + 30 * kSecond)
    duo.turn(10 * kMillisecond);
  CHECK_EQ(result, -FI_EMFILE);

  duo.network.connect_shortage = {};
  duo.post(1);
  CHECK_EQ(duo.a.send(2, {{}, 1, 0, nullptr, kTaggedCall}), 0);
  CHECK(!duo.await(duo.b).error && duo.a.stats().peers_lost == 0);
}

TEST(a_lack_of_memory_that_lasts_is_named_and_loses_no_message) {
  Duo duo;
  duo.post(2);
  CHECK(duo.inject(1) == 0 && duo.inject(2) == 0);
  // Only what the messages need is short, so that the failure can be told.
  duo.network.carry_all();
  std::optional<Event> event;
  const Nanos start = duo.network.time;
  while (!event && duo.network.time < start + 20 * kSecond) {
    heap.failing = 1;
    duo.network.time += 10 * kMillisecond;
    duo.b.progress();
    event = duo.b.next_event();
  }
  CHECK(event && event->error.code() == FI_ENOMEM && (duo.network.time - start) / kSecond == 10);
  CHECK_HAS(event->error.text(), "short of memory");

  // It takes the request that the failure has left spare.
  duo.post(3);
  int result = 0;
  for (heap.failing = SIZE_MAX; duo.network.time < start + 40 * kSecond;
       duo.network.time += 10 * kMillisecond)
    if ((result = duo.b.receive(0, {{}, 1, 0, nullptr, nullptr, kTaggedCall})) != -FI_EAGAIN) break;
  heap.failing = 0;
  CHECK_EQ(result, -FI_ENOMEM);
  for (const uint64_t tag : {1, 2}) {
    duo.post(tag);
    CHECK(!duo.await(duo.b).error);
  }
}

TEST(multi_receive_buffers_keep_order_whichever_allocation_fails) {
  constexpr uint64_t kMessages = 6;
  constexpr size_t kSize = 200;
  for (size_t nth = 0, failures = SIZE_MAX; std::exchange(failures, heap.failures) != heap.failures;
       ++nth) {
    Duo duo({DirectAccess::none, 64, 8192, true});
    std::byte out[kMessages][kSize];
    uint64_t sent = 0;
    const auto send_next = [&] {
      client::fill_pattern(out[sent], kSize, sent);
      const uint64_t flags = FI_MSG | FI_REMOTE_CQ_DATA | (sent % 2 == 0 ? FI_MATCH_COMPLETE : 0);
      sent += duo.a.send(2, {{out[sent], kSize}, 0, sent, nullptr, flags}) == 0 ? 1 : 0;
    };
    while (sent < kMessages - 2) send_next();
    duo.run_for(100 * kMillisecond);
    heap.skipped = nth;
    heap.failing = 1;
    std::map<const void*, uint64_t> placed;
    // The buffers lie in the order in which they are posted, so their messages must too.
    for (std::byte* buffer = duo.memory.data(); placed.size() < kMessages; buffer += 3 * kSize) {
      if (duo.b.receive(0, {{buffer, 3 * kSize},
                            0,
                            0,
                            nullptr,
                            buffer,
                            FI_MSG | FI_MULTI_RECV | FI_COMPLETION}) != 0)
        continue;
      // This one must not overtake those that the buffer could not take.
      if (sent < kMessages) send_next();
      duo.run_for(10 * kMillisecond, kMillisecond);
      duo.b.worker->cancel(buffer);
      size_t releases = 0;
      while (const std::optional<Event> event = duo.b.next_event()) {
        CHECK(releases == 0 && event->entry.op_context == buffer);
        releases += (event->entry.flags & FI_MULTI_RECV) != 0 ? 1 : 0;
        if (event->entry.len != 0)
          CHECK(placed.emplace(event->entry.buf, event->entry.data).second);
      }
      CHECK_EQ(releases, 1);
    }
    heap.failing = 0;
    uint64_t expected = 0;
    for (const auto& [place, number] : placed)
      CHECK(number == expected++ && client::has_pattern(place, kSize, number));
  }
}

TEST(closing_and_exit_wait_an_hour_for_a_peer_that_takes_nothing) {
  for (const bool exits : {false, true}) {
    Duo duo({DirectAccess::none, 4, 8192, true});
    CHECK_EQ(duo.inject(1), 0);
    const auto step = [&] { return exits ? duo.a.worker->exit_step() : duo.a.close_step(); };
    for (int minutes = 0; minutes < 60; ++minutes, duo.network.time += 60 * kSecond) CHECK(!step());
    for (int turns = 0; !step(); ++turns, duo.turn()) CHECK_THAT(turns, <, 1000);
    duo.run_for(kSecond);
    CHECK_EQ(duo.b.stats().messages_received, 1);
  }
}

TEST(a_close_goes_on_with_sends_that_wait_for_earlier_answers) {
  Duo duo;
  constexpr size_t kSends = proto::Windows().requests + 10;
  for (size_t i = 0; i < kSends; ++i)
    CHECK_EQ(duo.a.send(2, {{duo.bytes, 8}, i, 0, nullptr, kTaggedCall | FI_DELIVERY_COMPLETE}), 0);
  for (int turns = 0; !duo.a.close_step(); ++turns, duo.turn()) CHECK_THAT(turns, <, 1000);
  duo.run_for(kSecond);
  CHECK_EQ(duo.b.stats().messages_received, kSends);
}

TEST(a_close_goes_on_with_sends_that_wait_for_their_link_to_be_released) {
  Duo duo;
  CHECK_EQ(duo.inject(1), 0);
  duo.post(1, 1);
  duo.run_for(kSecond);
  duo.b.remove_address(1);
  // One asks, and then the other agrees.
  for (Node* node : {&duo.b, &duo.a})
    for (int turns = 0; turns < 200; ++turns, duo.network.carry_all()) {
      duo.network.time += 10 * kMillisecond;
      node->progress();
    }
  CHECK_EQ(duo.a.send(2, {{duo.bytes, 8}, 2, 0, nullptr, kTaggedCall}), 0);
  CHECK(!duo.a.close_step());
  for (int turns = 0; !duo.a.close_step(); ++turns, duo.turn(10 * kMillisecond))
    CHECK_THAT(turns, <, 1000);
  duo.run_for(kSecond);
  CHECK(duo.b.stats().messages_received == 2 && duo.b.stats().links_released == 1);
}

TEST(closing_waits_without_limit_for_a_peer_that_is_writing) {
  Duo duo;
  CHECK_EQ(duo.inject(1), 0);
  duo.turn();
  duo.network.is_being_written[1] = true;
  for (int minutes = 0; minutes < 60; ++minutes, duo.network.time += 60 * kSecond)
    CHECK(!duo.a.close_step());
  duo.network.is_being_written[1] = false;
  CHECK(duo.a.close_step());
}

TEST(a_servers_cancel_is_timely_when_slow_polls_follow_a_tight_loop) {
  for (const auto& [spins, finds_work] :
       {std::pair{0, false}, {70, false}, {1000, false}, {0, true}, {1000, true}}) {
    Duo duo;
    Node other(duo.network, 3);
    duo.a.worker->protocols().is_server = true;
    const uint64_t flags = kTaggedCall | FI_MATCH_COMPLETE;
    CHECK_EQ(duo.a.send(2, {{duo.bytes, 8}, 1, 0, &duo, flags}), 0);
    const proto::SendCall chatter{{duo.bytes, 8}, 1, 0, nullptr, FI_TAGGED | FI_INJECT};
    CHECK_EQ(other.send(1, chatter), 0);
    for (int turns = 0; turns < 100; ++turns, duo.turn()) other.progress();
    duo.a.worker->cancel(&duo);
    for (int spin = 0; spin < spins; ++spin) duo.a.progress();
    for (int polls = 0; polls < 22; ++polls) {
      if (finds_work) CHECK_EQ(other.send(1, chatter), 0);
      other.progress();
      duo.network.carry_all();
      duo.network.time += 50 * kMillisecond;
      duo.a.progress();
    }
    const std::optional<Event> event = duo.a.next_event();
    CHECK(event && event->error.code() == FI_ETIMEDOUT);
  }
}

TEST(the_checks_of_many_peers_are_spread_and_still_timely) {
  constexpr uint64_t kPeers = 2000;
  Network network(1);
  Node node(network, 1);
  for (uint64_t peer = 2; peer < 2 + kPeers; ++peer)
    node.worker->connect(node.worker->peers().at(node.index_of(peer)));
  // After a long absence all are overdue.
  network.time += 100 * kSecond;
  for (Nanos time = 0; time < kSecond; time += 4 * kMillisecond) {
    const size_t before = network.liveness_checks;
    network.time += 4 * kMillisecond;
    node.progress();
    CHECK_THAT(network.liveness_checks - before, <=, kPeers / 50);
  }
  CHECK_THAT(network.liveness_checks, >=, 4 * kPeers);
}

TEST(a_removed_peer_costs_nothing_and_can_still_send) {
  Duo duo;
  CHECK_EQ(duo.inject(1), 0);
  duo.post(1);
  CHECK(!duo.await(duo.b).error);
  duo.b.remove_address(1);
  duo.run_for(kSecond);
  CHECK(duo.b.worker->peers().size() == 0 && duo.a.stats().links_released == 1);
  CHECK_EQ(duo.inject(1), 0);
  duo.post(1);
  CHECK(!duo.await(duo.b).error && duo.a.stats().peers_lost + duo.b.stats().peers_lost == 0);
}

// Or a server's memory would grow with the rate at which clients come and go.
TEST(peers_that_have_gone_cost_nothing_from_the_next_tick_on) {
  enum class Removal { never_inserted, before_the_end, after_the_end };
  constexpr uint64_t kClients = 100;
  for (const Removal removal :
       {Removal::never_inserted, Removal::before_the_end, Removal::after_the_end}) {
    Duo duo;
    Node& server = duo.b;
    std::deque<Node> clients;
    const auto tick = [&] {
      duo.turn(4 * kMillisecond);
      for (Node& client : clients) client.progress();
    };
    const auto remove_all = [&] {
      for (uint64_t id = 3; id < 3 + kClients; ++id) server.remove_address(id);
    };
    for (uint64_t id = 3; id < 3 + kClients; ++id) {
      duo.post(1, removal == Removal::never_inserted ? 0 : id);
      Node& client = clients.emplace_back(duo.network, id);
      CHECK_EQ(client.send(2, {{duo.bytes, 8}, 1, 0, nullptr, FI_TAGGED | FI_INJECT}), 0);
      CHECK(!duo.await(server, 0).error);
    }
    tick();
    if (removal == Removal::before_the_end) remove_all();
    tick();
    CHECK_EQ(server.worker->peers().size(), kClients);
    clients.clear();
    for (int ticks = 0; server.stats().peers_lost != kClients; ++ticks, tick())
      CHECK_THAT(ticks, <, 1000);
    tick();
    if (removal == Removal::after_the_end) {
      CHECK_EQ(server.worker->peers().size(), kClients);
      remove_all();
      tick();
    }
    CHECK_EQ(server.worker->peers().size(), 0);
  }
}
