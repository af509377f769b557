#include "inspect/question.h"

#include <sodium.h>

#include <cstring>

namespace keel::inspect {
namespace {

// It begins as a handshake's refusal does.
struct Preamble {
  uint16_t magic = Address::kMagic;
  uint8_t version = kProtocolVersion;
  Refusal refusal = Refusal::none;
  std::array<uint8_t, crypto_secretbox_NONCEBYTES> nonce{};
};
constexpr size_t kSealOverhead = sizeof(Preamble) + crypto_secretbox_MACBYTES;

Digest look_key(const Address::Secret& ticket, const AuthKey& auth_key) {
  return digest_of(object_bytes(ticket), object_bytes(auth_key));
}

Digest proof_for(Question question, const Digest& key) {
  question.proof = {};
  return digest_of(object_bytes(question), object_bytes(key));
}

// It covers the asker's nonce, so an old answer cannot pass for a new one.
auto box_key(const Question& question, const Digest& key) {
  std::array<uint8_t, crypto_secretbox_KEYBYTES> box;
  crypto_generichash(box.data(), box.size(), question.proof.data(), question.proof.size(),
                     key.data(), key.size());
  return box;
}

}  // namespace

Contact Contact::of(const Address& endpoint, const Address& self, const AuthKey& auth_key) {
  const Address::Bytes address = endpoint.without_secret().to_bytes();
  if (!endpoint.has_secret() || endpoint.has(Address::kNamed)) return {address};
  return {
      address, self.id,
      look_key(endpoint.has_ticket() ? endpoint.secret : endpoint.ticket_for(self.id), auth_key)};
}

uint64_t id_in(const Contact& contact) noexcept try {
  return Address::from_bytes(contact.address.data()).id;
} catch (const std::exception&) {
  return 0;
}

void Question::sign(const Contact& contact) {
  to = id_in(contact);
  issuer = contact.issuer;
  fill_randomly(nonce);
  proof = proof_for(*this, contact.key);
}

Refusal Question::check(const Address& self, const AuthKey& auth_key, Digest& key) const {
  if (to != self.id) return Refusal::wrong_endpoint;
  key = look_key(self.ticket_for(issuer), auth_key);
  return !self.has(Address::kNamed) && is_same_digest(proof, proof_for(*this, key))
             ? Refusal::none
             : Refusal::wrong_key;
}

std::string seal_answer(const std::string& answer, const Question& question, const Digest& key) {
  Preamble preamble;
  fill_randomly(preamble.nonce);
  std::string sealed(kSealOverhead + answer.size(), '\0');
  std::memcpy(sealed.data(), &preamble, sizeof preamble);
  crypto_secretbox_easy(reinterpret_cast<uint8_t*>(&sealed[sizeof preamble]),
                        reinterpret_cast<const uint8_t*>(answer.data()), answer.size(),
                        preamble.nonce.data(), box_key(question, key).data());
  return sealed;
}

std::string open_answer(const std::string& sealed, const Question& question, const Digest& key) {
  Preamble preamble;
  std::memcpy(static_cast<void*>(&preamble), sealed.data(),
              std::min(sealed.size(), sizeof preamble));
  check_protocol(preamble.magic, preamble.version);
  if (preamble.refusal != Refusal::none) throw Refused(preamble.refusal);
  std::string answer(std::max(sealed.size(), kSealOverhead) - kSealOverhead, '\0');
  if (sealed.size() < kSealOverhead ||
      crypto_secretbox_open_easy(reinterpret_cast<uint8_t*>(answer.data()),
                                 reinterpret_cast<const uint8_t*>(&sealed[sizeof preamble]),
                                 sealed.size() - sizeof preamble, preamble.nonce.data(),
                                 box_key(question, key).data()) != 0)
    throw Error(FI_EINVAL, "its answer is damaged or cut short");
  return answer;
}

}  // namespace keel::inspect
