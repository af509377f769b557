// What every transport's handshake is keyed with: the acceptor's secret and the auth_key. A
// message's proof shows that its sender knows both, and reveals neither.
#pragma once

#include <optional>

#include "base/address.h"
#include "base/hash.h"
#include "transport/refusal.h"

namespace keel {

// What stands for the acceptor's secret. A server asks for none. A `ticket`, which comes with a
// suspension, and a `token`, which comes with a shared-memory hello, are for connecting back.
enum class Credential : uint8_t { none, secret, ticket, token };

class ProofKey {
 public:
  static ProofKey for_connecting(const Address& acceptor, const AuthKey& auth_key);
  // Empty if `credential` does not let an initiator in.
  static std::optional<ProofKey> for_accepting(const Address& self, const AuthKey& auth_key,
                                               Credential credential, uint64_t initiator_id);
  static ProofKey of_token(uint64_t token, const AuthKey& auth_key);

  Credential credential() const { return credential_; }

  // The proof covers every field, and the previous message's proof. So a message that answers a
  // fresh one cannot be played back.
  template <class Message>
  Digest proof_of(Message message, const Digest& previous = {}) const {
    static_assert(std::has_unique_object_representations_v<Message>);
    message.proof = previous;
    return digest_of(object_bytes(message), key_);
  }
  template <class Message>
  bool proves(const Message& message, const Digest& previous = {}) const {
    return is_same_digest(message.proof, proof_of(message, previous));
  }

 private:
  ProofKey(Credential credential, const Address::Secret& secret, const AuthKey& auth_key);

  Credential credential_;
  std::array<std::byte, sizeof(Address::Secret) + sizeof(AuthKey)> key_;
};

}  // namespace keel
