#include "transport/tcp/handshake.h"

#include <cstring>

namespace keel::tcp {

void Greeting::check_start(std::span<const std::byte> bytes) {
  Greeting start;
  std::memcpy(static_cast<void*>(&start), bytes.data(), std::min(bytes.size(), sizeof start));
  if (start.magic != Address::kMagic) throw Error(FI_ECONNREFUSED, "the other end is not keel");
  if (start.version != kProtocolVersion) throw version_mismatch("the peer", start.version);
}

Error explain(Refusal refusal) {
  switch (refusal) {
    case Refusal::wrong_endpoint:
      return {FI_ECONNREFUSED, "another endpoint has that port"};
    case Refusal::no_secret:
      return {FI_EACCES, "the caller lacks the secret that fi_getname puts in an address"};
    case Refusal::connected:
      return {FI_EISCONN, "the peer is connected already, by another of its addresses"};
    case Refusal::wrong_key:
      return {FI_EKEYREJECTED, "the auth_key differs"};
    default:
      return {FI_ECONNABORTED, "the peer refused us; its log says why"};
  }
}

Handshake::Handshake(const Address& self, const AuthKey& auth_key, const Address& callee)
    : self_(self), auth_key_(auth_key), peer_(callee), secret_(callee.secret) {}

Handshake::Handshake(const Address& self, const AuthKey& auth_key)
    : self_(self), auth_key_(auth_key) {}

Digest Handshake::proof_of(const Greeting& greeting) const {
  std::array<std::byte, sizeof secret_ + sizeof auth_key_> key;
  std::memcpy(key.data(), secret_.data(), sizeof secret_);
  std::memcpy(key.data() + sizeof secret_, &auth_key_, sizeof auth_key_);
  Greeting chained = greeting;
  chained.proof = last_proof_;
  return digest_of(std::as_bytes(std::span(&chained, 1)), key);
}

void Handshake::advance(const Greeting& greeting) {
  last_proof_ = greeting.proof;
  step_ = static_cast<Step>(static_cast<uint8_t>(step_) + 1);
}

Greeting Handshake::speak() {
  Greeting greeting;
  greeting.step = step_;
  greeting.credential = secret_ == Address::Secret() ? Credential::none
                        : peer_.has_ticket()         ? Credential::ticket
                                                     : Credential::secret;
  greeting.to = peer_.id;
  greeting.from = self_.without_secret().to_bytes();
  fill_randomly(greeting.nonce);
  greeting.proof = proof_of(greeting);
  advance(greeting);
  return greeting;
}

Refusal Handshake::hear(const Greeting& greeting) {
  Greeting::check_start(std::as_bytes(std::span(&greeting, 1)));
  if (greeting.refusal != Refusal::none) return greeting.refusal;
  if (greeting.step != step_) throw Error(FI_EINVAL, "the peer's handshake is out of order");
  if (step_ == Step::hello) {
    if (greeting.to != 0 && greeting.to != self_.id) return Refusal::wrong_endpoint;
    if (greeting.credential == Credential::ticket) {
      secret_ = self_.ticket_for(Address::from_bytes(greeting.from.data()).id);
    } else if (greeting.credential != Credential::none) {
      secret_ = self_.secret;
    } else if (!self_.has(Address::kNamed)) {
      return Refusal::no_secret;
    }
  }
  if (!is_same_digest(greeting.proof, proof_of(greeting))) return Refusal::wrong_key;
  const Address sender = Address::from_bytes(greeting.from.data());
  if (sender.id == 0 || (peer_.id != 0 && sender.id != peer_.id))
    throw Error(FI_EINVAL, "the peer's handshake names the wrong sender");
  peer_ = sender;
  advance(greeting);
  return Refusal::none;
}

}  // namespace keel::tcp
