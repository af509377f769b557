// A target that does not poll: when it is nudged, and what its device serves alone.
#include "client/pattern.h"
#include "prov/keel/test/sim/duo.h"

using namespace keel;
using namespace keel::sim;

namespace {

constexpr proto::ProtocolOptions kNudging{
    .queue_limit = 1024, .orders_rma = false, .nudges_peers = true};

void connect(Duo& duo) {
  duo.open_region();
  duo.post(0);
  CHECK_EQ(duo.a.send(2, {{}, 0, 0, nullptr, kTaggedCall}), 0);
  duo.await(duo.a);
  duo.await(duo.b);
}

void poll_alone(Duo& duo, Nanos time, Nanos step) {
  for (const Nanos end = duo.network.time + time; duo.network.time < end;
       duo.network.time += step) {
    duo.network.carry_all();
    duo.a.progress();
  }
}

void start(Duo& duo, proto::Kind kind, uint64_t& word, uint64_t address = 0, uint64_t flags = 0) {
  CHECK_EQ(duo.a.access(2, {kind, {&word, sizeof word}, address, 0, &word, FI_COMPLETION | flags}),
           0);
}

uint64_t word_at(const Duo& duo, size_t offset) {
  uint64_t word = 0;
  std::memcpy(&word, &duo.memory[offset], sizeof word);
  return word;
}

struct DeviceDuo : Duo {
  explicit DeviceDuo(const proto::ProtocolOptions& options)
      : Duo({DirectAccess::by_device}, options) {
    serve_rma_by_device();
    connect(*this);
    // Its answer shows that the first message has been taken.
    uint64_t word = 0;
    start(*this, proto::Kind::write, word, 0, FI_REMOTE_CQ_DATA);
    await(a);
  }
};

}  // namespace

TEST(a_silent_peer_is_nudged_soon_and_then_ever_more_rarely) {
  Duo duo({}, kNudging);
  connect(duo);
  uint64_t word = 0;
  start(duo, proto::Kind::write, word);
  poll_alone(duo, 90 * kMicrosecond, 100);
  CHECK_EQ(duo.a.stats().nudges_sent, 0);
  poll_alone(duo, 100 * kMicrosecond, 100);
  CHECK_EQ(duo.a.stats().nudges_sent, 1);
  poll_alone(duo, 60 * kSecond, kMillisecond);
  const uint64_t nudges = duo.a.stats().nudges_sent;
  CHECK(nudges > 3 && nudges < 10);

  // A new operation does not inherit the long delay.
  start(duo, proto::Kind::write, word);
  poll_alone(duo, 200 * kMicrosecond, 100);
  CHECK_EQ(duo.a.stats().nudges_sent, nudges + 1);
}

TEST(a_peer_that_answers_or_that_only_a_receive_names_is_not_nudged) {
  Duo duo({}, kNudging);
  connect(duo);
  uint64_t word = 0;
  CHECK_EQ(duo.a.receive(2, {{}, 0, 0, nullptr, nullptr, kTaggedCall}), 0);
  for (int round = 0; round < 100; ++round) {
    start(duo, proto::Kind::write, word);
    poll_alone(duo, 50 * kMicrosecond, 100);
    duo.await(duo.a);
  }
  poll_alone(duo, kSecond, kMillisecond);
  CHECK(duo.a.stats().nudges_sent == 0 && !duo.a.worker->needs_attention());
}

TEST(a_send_that_waits_for_its_receive_lets_both_threads_sleep) {
  Duo duo({}, kNudging);
  connect(duo);
  const std::vector<std::byte> bytes(1 << 16);
  CHECK_EQ(duo.a.send(2, {{bytes.data(), bytes.size()}, 5, 0, nullptr, kTaggedCall}), 0);
  CHECK(duo.a.worker->needs_attention());
  duo.run_for(60 * kSecond);
  CHECK(duo.a.stats().nudges_sent == 2 && !duo.a.worker->needs_attention() &&
        !duo.b.worker->needs_attention());
}

TEST(progress_in_the_background_grants_no_overdraft) {
  Duo duo;
  duo.post(2);
  duo.inject_until_refused();
  for (int polls = 0; polls < 10000; ++polls, duo.network.time += 10 * kMicrosecond)
    duo.b.progress_in_background();
  CHECK_EQ(duo.b.stats().credit_overdrafts, 0);
  duo.run_for(kMillisecond, 10 * kMicrosecond);
  CHECK_EQ(duo.b.stats().credit_overdrafts, 1);
}

TEST(a_fence_holds_between_the_device_and_the_packets) {
  DeviceDuo duo({1024, false});
  uint64_t words[] = {1, 2, 3};
  // With CQ data, a write needs its target.
  start(duo, proto::Kind::write, words[0], 0, FI_REMOTE_CQ_DATA);
  start(duo, proto::Kind::write, words[1], 8);
  start(duo, proto::Kind::write, words[2], 16, FI_FENCE);
  poll_alone(duo, kMillisecond, kMicrosecond);
  CHECK(word_at(duo, 0) == 0 && word_at(duo, 8) == 2 && word_at(duo, 16) == 0);
  duo.run_for(kMillisecond, 10 * kMicrosecond);
  CHECK(word_at(duo, 16) == 3 && duo.network.served_alone == 2);

  start(duo, proto::Kind::write, words[0], 24);
  CHECK_EQ(duo.a.send(2, {{}, 0, 0, nullptr, kTaggedCall | FI_FENCE}), 0);
  CHECK_EQ(duo.a.stats().messages_sent, 2);
  // Had the message gone, it would be carried with the write.
  duo.network.carry_all();
  duo.b.progress();
  CHECK(word_at(duo, 24) == 1 && duo.b.stats().messages_received == 1);
  duo.run_for(kMillisecond, 10 * kMicrosecond);
  CHECK_EQ(duo.b.stats().messages_received, 2);
}

TEST(a_requested_order_holds_between_the_device_and_the_packets) {
  DeviceDuo duo({1024, true});
  uint64_t words[] = {1, 2, 3, 4, 5};
  uint64_t seen[2] = {};
  start(duo, proto::Kind::write, words[0], 0, FI_REMOTE_CQ_DATA);
  start(duo, proto::Kind::write, words[1]);
  start(duo, proto::Kind::read, seen[0]);
  // The device refuses this one, and drops the two behind it.
  start(duo, proto::Kind::write, words[2], duo.memory.size());
  start(duo, proto::Kind::write, words[3]);
  start(duo, proto::Kind::read, seen[1]);
  start(duo, proto::Kind::write, words[4]);
  poll_alone(duo, kMillisecond, kMicrosecond);
  CHECK_EQ(word_at(duo, 0), 0);
  for (size_t i = 0; i < 7; ++i) CHECK_EQ(duo.await(duo.a).error.code(), i == 3 ? FI_EACCES : 0);
  CHECK(seen[0] == 2 && seen[1] == 4 && word_at(duo, 0) == 5);
  // The last follows them in a packet, since its key has just been refused.
  CHECK(duo.network.served_alone == 2 && duo.network.flushed == 3);
}

TEST(rma_that_must_follow_a_message_waits_until_that_has_been_taken) {
  enum Cause { kFencedRma, kFencedMessage, kOrder };
  for (const Cause cause : {kFencedRma, kFencedMessage, kOrder}) {
    DeviceDuo duo({.queue_limit = 1024,
                   .orders_rma = cause == kOrder,
                   .orders_rma_after_messages = cause == kOrder});
    uint64_t words[] = {1, 2};
    CHECK_EQ(duo.inject(5), 0);
    if (cause == kFencedMessage)
      CHECK_EQ(duo.a.send(2, {{}, 6, 0, nullptr, FI_TAGGED | FI_INJECT | FI_FENCE}), 0);
    start(duo, proto::Kind::write, words[0], 0, cause == kFencedRma ? FI_FENCE : 0);
    start(duo, proto::Kind::write, words[1], 8);
    poll_alone(duo, kMillisecond, kMicrosecond);
    CHECK(word_at(duo, 0) == 0 && word_at(duo, 8) == 0);
    duo.run_for(kMillisecond, 10 * kMicrosecond);
    CHECK(word_at(duo, 0) == 1 && word_at(duo, 8) == 2 && duo.network.served_alone == 1);
  }
}

TEST(what_the_device_serves_neither_brings_nor_hides_a_nudge) {
  DeviceDuo duo(kNudging);
  uint64_t word = 0;
  const auto keep_reading = [&] {
    for (int round = 0; round < 100; ++round) {
      // More than the device takes at once.
      for (int i = 0; i < 100; ++i) start(duo, proto::Kind::read, word);
      poll_alone(duo, 20 * kMicrosecond, 100);
    }
  };
  keep_reading();
  CHECK_EQ(duo.a.stats().nudges_sent, 0);
  start(duo, proto::Kind::write, word, 0, FI_REMOTE_CQ_DATA);
  keep_reading();
  CHECK_THAT(duo.a.stats().nudges_sent, >, 0);
}

TEST(an_inject_that_the_device_drops_outlives_the_close_of_its_sender) {
  for (const bool is_redone_first : {true, false}) {
    DeviceDuo duo({1024, false});
    uint64_t word = 7;
    for (const uint64_t address : {uint64_t{duo.memory.size()}, uint64_t{0}})
      CHECK_EQ(duo.a.access(2, {proto::Kind::write, {&word, 8}, address, 0, nullptr, FI_INJECT}),
               0);
    word = 0;
    duo.network.carry_all();
    if (is_redone_first) duo.a.worker->transports()[0].transport->poll();
    for (int steps = 0; !duo.a.close_step(); duo.network.carry_all()) CHECK_THAT(++steps, <, 100);
    duo.run_for(kMillisecond, 10 * kMicrosecond);
    CHECK(word_at(duo, 0) == 7 && duo.network.flushed == 2);
  }
}

TEST(a_close_waits_for_its_sends_as_long_as_that_can_help) {
  constexpr Nanos kLate = 3600 * kSecond;
  enum Receiver { kPolls, kIsLate, kClosesToo, kGetsMuch, kServes };
  for (const Receiver receiver : {kPolls, kIsLate, kClosesToo, kGetsMuch, kServes}) {
    Duo duo({DirectAccess::by_device});
    duo.b.worker->protocols().is_server = receiver == kServes;
    connect(duo);
    const size_t size = receiver >= kGetsMuch ? 257 << 20 : 1 << 16;
    const auto bytes = std::make_unique_for_overwrite<std::byte[]>(size);
    CHECK_EQ(duo.a.send(2, {{bytes.get(), size}, 5, 0, nullptr, kTaggedCall}), 0);
    CHECK_EQ(duo.b.send(1, {{bytes.get(), size}, 5, 0, nullptr, kTaggedCall}), 0);
    const Nanos start = duo.network.time;
    const auto waited = [&] { return duo.network.time - start; };
    bool has_posted = false;
    while (!duo.a.close_step()) {
      const bool is_held_up = receiver == kIsLate || receiver == kServes;
      duo.network.time += is_held_up && waited() <= kLate ? kSecond : 10 * kMicrosecond;
      CHECK_THAT(waited(), <, kLate + 10 * kSecond);
      duo.network.carry_all();
      if (receiver == kClosesToo) {
        if (duo.b.worker) duo.b.close_step();
      } else if (receiver != kIsLate || waited() > kLate) {
        duo.b.progress();
      }
      // A server does not fetch so much, so only its receive ends the wait.
      if (receiver == kServes && waited() > kLate && !std::exchange(has_posted, true)) duo.post(5);
    }
    CHECK_EQ(waited() > kSecond, receiver == kIsLate || receiver == kServes);
    CHECK_EQ(waited() > kLate, receiver == kIsLate || receiver == kServes);
    if (receiver != kClosesToo)
      CHECK_EQ(duo.b.stats().unexpected_bytes, receiver == kServes ? 0 : size);
  }
}

TEST(a_put_whose_acknowledgement_may_be_lost_is_not_made_again) {
  size_t landed = 0;
  for (uint64_t round = 1; round <= 20; ++round) {
    DeviceDuo duo({1024, false});
    // Every Duo has the same seed, so this gives each round other random choices.
    for (uint64_t draw = 0; draw < round; ++draw) duo.network.below(2);
    duo.network.silence_odds = 1;
    uint64_t word = 7;
    start(duo, proto::Kind::write, word);
    duo.network.carry_all();
    // The target has seen it, and uses the word for something else.
    landed += word_at(duo, 0) == 7 ? 1 : 0;
    duo.memory[0] = std::byte{9};
    const Error error = duo.await(duo.a).error;
    CHECK_EQ(error.code(), FI_ETIMEDOUT);
    CHECK_HAS(error.text(), "may have taken effect");
    duo.run_for(kSecond);
    CHECK_EQ(word_at(duo, 0), 9);
  }
  CHECK_THAT(landed, >, 0);
}
