// The four messages that open a connection. Each proves that its sender knows the acceptor's secret
// and the auth_key, and reveals neither.
//
// The hello lets the acceptor tell a peer from a stranger at once. A hello may go to the wrong host
// and be played back, so the acceptor acts only on the proof, which covers the acceptor's fresh
// nonce.
#pragma once

#include <optional>

#include "base/address.h"
#include "base/hash.h"
#include "transport/proof.h"
#include "transport/transport.h"

namespace keel::tcp {

enum class Step : uint8_t { hello, challenge, proof, verdict, question = kQuestionType };

// A refusal sets only `magic`, `version` and `refusal`, and so tells a stranger nothing.
struct Greeting {
  uint16_t magic = Address::kMagic;
  uint8_t version = kProtocolVersion;
  Refusal refusal = Refusal::none;
  Step step = Step::hello;
  Credential credential = Credential::none;
  // As in the initiator's Intent.
  uint8_t generation = 0;
  uint8_t rail = 0;
  // 0 if the initiator knows only a service.
  uint64_t to = 0;
  Address::Bytes from{};
  // Address::claim. It is set only in the proof, which only the right acceptor gets.
  uint64_t claim = 0;
  Digest nonce{};
  // Covers the fields above, and the proof of the message before.
  Digest proof{};

  // Throws unless these first bytes of a message are of this protocol.
  static void check_start(std::span<const std::byte> bytes);
};
static_assert(sizeof(Greeting) == kQuestionSize && offsetof(Greeting, step) == kQuestionTypeOffset);

// One side's part in one handshake.
class Handshake {
 public:
  // For an initiator.
  Handshake(const Address& self, const AuthKey& auth_key, const Address& acceptor,
            Intent intent = {});
  // For an acceptor.
  Handshake(const Address& self, const AuthKey& auth_key);

  // The step of the next message, whichever side sends it.
  Step step() const { return step_; }
  Greeting next_greeting();
  // Returns the other side's refusal, or why we refuse it. Throws if the message is malformed.
  Refusal on_greeting(const Greeting& greeting);
  // `peer` and `intent` are valid once `on_greeting` has succeeded.
  const Address& peer() const { return peer_; }
  Intent intent() const { return intent_; }

 private:
  void advance(const Greeting& greeting);

  const Address& self_;
  const AuthKey& auth_key_;
  Address peer_;
  // An acceptor has the key only once it has heard the hello.
  std::optional<ProofKey> key_;
  Step step_ = Step::hello;
  Intent intent_;
  Digest last_proof_{};
};

}  // namespace keel::tcp
