#include "transport/tcp/handshake.h"

#include <cstring>

#include "fabtests/harness/runner.h"

namespace keel::tcp {

namespace {

struct Conversation {
  explicit Conversation(const Address& known) : calling(caller, key, known) {}
  Conversation() : calling(caller, key, callee) {}

  // Has each side send in turn, and returns the message of `step` without delivering it.
  Greeting run_to(Step step) {
    for (;;) {
      const Greeting greeting = sender().next_greeting();
      if (greeting.step == step) return greeting;
      CHECK_EQ(receiver_of(greeting.step).on_greeting(greeting), Refusal::none);
    }
  }
  Handshake& receiver_of(Step step) {
    return step == Step::hello || step == Step::proof ? answering : calling;
  }
  Handshake& sender() { return &receiver_of(calling.step()) == &calling ? answering : calling; }

  static inline const Address caller = Address::of_new_endpoint();
  static inline const Address callee = Address::of_new_endpoint();
  AuthKey key;
  AuthKey callees_key;
  Handshake calling;
  Handshake answering{callee, callees_key};
};

}  // namespace

TEST(a_tcp_handshake_names_both_sides_and_gives_no_secret_away) {
  for (const Step step : {Step::hello, Step::challenge, Step::proof, Step::verdict}) {
    Conversation talk;
    const Greeting greeting = talk.run_to(step);
    for (const Address* side : {&Conversation::caller, &Conversation::callee})
      CHECK(memmem(&greeting, sizeof greeting, side->secret.data(), 6) == nullptr);
    CHECK_EQ(talk.receiver_of(step).on_greeting(greeting), Refusal::none);
    CHECK_EQ(talk.answering.peer().id, Conversation::caller.id);
    CHECK_EQ(talk.calling.peer().id, Conversation::callee.id);
  }
}

TEST(a_change_to_any_byte_of_a_tcp_handshake_ends_it) {
  for (const Step step : {Step::hello, Step::challenge, Step::proof, Step::verdict}) {
    for (size_t at = 0; at < sizeof(Greeting); ++at) {
      Conversation talk;
      Greeting greeting = talk.run_to(step);
      reinterpret_cast<uint8_t*>(&greeting)[at] ^= 1;
      Refusal refusal = Refusal::unwelcome;
      test::thrown_by([&] { refusal = talk.receiver_of(step).on_greeting(greeting); });
      CHECK(refusal != Refusal::none);
    }
  }
}

TEST(a_recorded_tcp_handshake_does_not_work_twice) {
  Conversation first;
  const Greeting hello = first.run_to(Step::hello);
  CHECK_EQ(first.answering.on_greeting(hello), Refusal::none);
  const Greeting proof = first.run_to(Step::proof);
  Conversation second;
  CHECK_EQ(second.answering.on_greeting(hello), Refusal::none);
  second.answering.next_greeting();
  CHECK_EQ(second.answering.on_greeting(proof), Refusal::wrong_key);
  CHECK_EQ(first.answering.on_greeting(proof), Refusal::none);
}

TEST(a_tcp_caller_cannot_state_the_id_of_another) {
  const Address victim = Address::of_new_endpoint();
  Address impostor = Address::of_new_endpoint();
  impostor.id = victim.id;
  const AuthKey key;
  Handshake calling(impostor, key, Conversation::callee);
  Handshake answering(Conversation::callee, key);
  CHECK_EQ(answering.on_greeting(calling.next_greeting()), Refusal::none);
  CHECK_EQ(calling.on_greeting(answering.next_greeting()), Refusal::none);
  CHECK_EQ(answering.on_greeting(calling.next_greeting()), Refusal::not_its_address);
}

TEST(a_tcp_refusal_says_what_the_caller_lacks) {
  const auto answer = [](Conversation&& talk, uint64_t key = 0) {
    talk.callees_key.words[0] = key;
    return talk.answering.on_greeting(talk.calling.next_greeting());
  };
  Address guessed = Conversation::callee;
  guessed.secret[0] ^= 1;
  CHECK_EQ(answer(Conversation(guessed)), Refusal::wrong_key);
  CHECK_EQ(answer(Conversation(), 1), Refusal::wrong_key);
  CHECK_EQ(answer(Conversation(Conversation::callee.without_secret())), Refusal::no_secret);
  CHECK_EQ(answer(Conversation(Address::of_new_endpoint())), Refusal::wrong_endpoint);
  Greeting old;
  old.version = 1;
  CHECK_HAS(test::thrown_by([&] { Conversation().answering.on_greeting(old); }), "has version 1");
}

}  // namespace keel::tcp
