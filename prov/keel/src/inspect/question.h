// How keel-info asks an endpoint. docs/protocol.md describes the exchange.
//
// Within a node the kernel says who is asking. From another node, a question needs a look key. That
// is a digest of what lets a peer connect, so it cannot be used to do so.
#pragma once

#include <optional>
#include <string>

#include "base/address.h"
#include "base/clock.h"
#include "base/hash.h"
#include "transport/refusal.h"
#include "transport/transport.h"

namespace keel::inspect {

// All that another user hears.
constexpr std::string_view kUserRefusal = "{}";

// What it takes to ask an endpoint from another node.
struct Contact {
  // For one whose address `self` has. A server gets no key, since anyone may know its address.
  static Contact of(const Address& endpoint, const Address& self, const AuthKey& auth_key);

  // Without its secret.
  Address::Bytes address{};
  // The endpoint that has made the key, or 0 if there is none.
  uint64_t issuer = 0;
  Digest key{};
};

// 0 if its address is malformed.
uint64_t id_in(const Contact& contact) noexcept;

struct Question {
  enum class Topic : uint8_t { snapshot, status };

  // For the asker, once the other fields are set; and for the endpoint.
  void sign(const Contact& contact);
  Refusal check(const Address& self, const AuthKey& auth_key, Digest& key) const;

  uint16_t magic = Address::kMagic;
  uint8_t version = kProtocolVersion;
  uint8_t padding = 0;
  uint8_t type = kQuestionType;
  Topic topic = Topic::snapshot;
  // For a status: the most peers that it is to list, and directories that the asker has already.
  uint16_t most_peers = 0;
  std::array<uint64_t, 4> known_directories{};
  // The rest is for TCP alone.
  uint64_t to = 0;
  uint64_t issuer = 0;
  Digest nonce{};
  Digest proof{};
};
static_assert(sizeof(Question) == kQuestionSize && offsetof(Question, type) == kQuestionTypeOffset);

// An answer on TCP is encrypted, since it has look keys, and since a question can be played back.
// The first throws.
std::string seal_answer(const std::string& answer, const Question& question, const Digest& key);
// Throws an Error that says what is wrong.
std::string open_answer(const std::string& sealed, const Question& question, const Digest& key);

}  // namespace keel::inspect
