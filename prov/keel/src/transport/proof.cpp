#include "transport/proof.h"

#include <cstring>

namespace keel {

ProofKey::ProofKey(Credential credential, const Address::Secret& secret, const AuthKey& auth_key)
    : credential_(credential) {
  std::memcpy(key_.data(), secret.data(), sizeof secret);
  std::memcpy(key_.data() + sizeof secret, &auth_key, sizeof auth_key);
}

ProofKey ProofKey::for_calling(const Address& callee, const AuthKey& auth_key) {
  return {!callee.has_secret()  ? Credential::none
          : callee.has_ticket() ? Credential::ticket
                                : Credential::secret,
          callee.secret, auth_key};
}

std::optional<ProofKey> ProofKey::for_answering(const Address& self, const AuthKey& auth_key,
                                                Credential credential, uint64_t caller_id) {
  if (credential == Credential::secret) return ProofKey(credential, self.secret, auth_key);
  if (credential == Credential::ticket)
    return ProofKey(credential, self.ticket_for(caller_id), auth_key);
  if (credential == Credential::none && self.has(Address::kNamed))
    return ProofKey(credential, {}, auth_key);
  return {};
}

ProofKey ProofKey::of_token(uint64_t token, const AuthKey& auth_key) {
  Address::Secret secret{};
  std::memcpy(secret.data(), &token, sizeof token);
  return {Credential::token, secret, auth_key};
}

Error lacks_secret() {
  return {FI_EACCES, "the caller lacks the secret that fi_getname puts in an address"};
}

Error wrong_auth_key() { return {FI_EKEYREJECTED, "the auth_key differs"}; }

Error takes_anothers_address() {
  return {FI_EADDRINUSE, "the caller states an address that is not its own"};
}

}  // namespace keel
