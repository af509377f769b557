#include "transport/proof.h"

#include <cstring>

namespace keel {

ProofKey::ProofKey(Credential credential, const Address::Secret& secret, const AuthKey& auth_key)
    : credential_(credential) {
  std::memcpy(key_.data(), secret.data(), sizeof secret);
  std::memcpy(key_.data() + sizeof secret, &auth_key, sizeof auth_key);
}

ProofKey ProofKey::for_connecting(const Address& acceptor, const AuthKey& auth_key) {
  return {!acceptor.has_secret()  ? Credential::none
          : acceptor.has_ticket() ? Credential::ticket
                                  : Credential::secret,
          acceptor.secret, auth_key};
}

std::optional<ProofKey> ProofKey::for_accepting(const Address& self, const AuthKey& auth_key,
                                                Credential credential, uint64_t initiator_id) {
  if (credential == Credential::secret) return ProofKey(credential, self.secret, auth_key);
  if (credential == Credential::ticket)
    return ProofKey(credential, self.ticket_for(initiator_id), auth_key);
  if (credential == Credential::none && self.has(Address::kNamed))
    return ProofKey(credential, {}, auth_key);
  return {};
}

ProofKey ProofKey::of_token(uint64_t token, const AuthKey& auth_key) {
  Address::Secret secret{};
  std::memcpy(secret.data(), &token, sizeof token);
  return {Credential::token, secret, auth_key};
}

}  // namespace keel
