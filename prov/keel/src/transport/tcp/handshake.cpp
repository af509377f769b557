#include "transport/tcp/handshake.h"

#include <cstring>

#include "base/hash.h"

namespace keel::tcp {

void Greeting::check_start(std::span<const std::byte> bytes) {
  Greeting start;
  std::memcpy(static_cast<void*>(&start), bytes.data(), std::min(bytes.size(), sizeof start));
  check_protocol(start.magic, start.version);
}

Handshake::Handshake(const Address& self, const AuthKey& auth_key, const Address& acceptor,
                     Intent intent)
    : self_(self),
      auth_key_(auth_key),
      peer_(acceptor),
      key_(ProofKey::for_connecting(acceptor, auth_key)),
      intent_(intent) {}

Handshake::Handshake(const Address& self, const AuthKey& auth_key)
    : self_(self), auth_key_(auth_key) {}

void Handshake::advance(const Greeting& greeting) {
  last_proof_ = greeting.proof;
  step_ = static_cast<Step>(static_cast<uint8_t>(step_) + 1);
}

Greeting Handshake::next_greeting() {
  Greeting greeting;
  greeting.step = step_;
  greeting.generation = intent_.generation;
  greeting.rail = intent_.rail;
  greeting.credential = key_->credential();
  if (step_ == Step::proof) greeting.claim = self_.claim();
  greeting.to = peer_.id;
  greeting.from = self_.without_secret().to_bytes();
  fill_randomly(greeting.nonce);
  greeting.proof = key_->proof_of(greeting, last_proof_);
  advance(greeting);
  return greeting;
}

Refusal Handshake::on_greeting(const Greeting& greeting) {
  Greeting::check_start(object_bytes(greeting));
  if (greeting.refusal != Refusal::none) return greeting.refusal;
  if (greeting.step != step_) throw Error(FI_EINVAL, "the peer's handshake is out of order");
  if (step_ == Step::hello) {
    if (greeting.to != 0 && greeting.to != self_.id) return Refusal::wrong_endpoint;
    const uint64_t initiator_id = greeting.credential == Credential::ticket
                                      ? Address::from_bytes(greeting.from.data()).id
                                      : 0;
    key_ = ProofKey::for_accepting(self_, auth_key_, greeting.credential, initiator_id);
    if (!key_) return Refusal::no_secret;
  }
  if (!key_->proves(greeting, last_proof_)) return Refusal::wrong_key;
  const Address sender = Address::from_bytes(greeting.from.data());
  if (sender.id == 0 || (peer_.id != 0 && sender.id != peer_.id))
    throw Error(FI_EINVAL, "the peer's handshake names the wrong sender");
  if (step_ == Step::proof && Address::id_for(greeting.claim) != sender.id)
    return Refusal::not_its_address;
  peer_ = sender;
  intent_ = {greeting.generation, greeting.rail};
  advance(greeting);
  return Refusal::none;
}

}  // namespace keel::tcp
