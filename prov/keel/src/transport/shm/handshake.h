// The messages of a handshake: a hello that brings the initiator's ring, and the answer to it. A
// challenge comes first if the acceptor is another user.
#pragma once

#include <optional>
#include <span>

#include "base/address.h"
#include "base/handles.h"
#include "base/hash.h"
#include "transport/proof.h"
#include "transport/shm/bootstrap.h"
#include "transport/shm/identity.h"

namespace keel::shm {

// Every message starts with an address, so every version finds the protocol version in the same
// place.
struct Hello {
  Address from;
  // 0 if the initiator knows only a service number.
  uint64_t to = 0;
  uint64_t claim = 0;
  // For the single-copy trial: a random number, which the initiator keeps at `token_address`. The
  // token is also the credential with which the acceptor connects back.
  uint64_t token = 0;
  uint64_t token_address = 0;
  ProcessFacts facts;
  Credential credential = Credential::none;
  std::array<uint8_t, 7> reserved{};
  // After a challenge, the proof also covers Answer::nonce.
  Digest proof{};
};
static_assert(sizeof(Hello) == 136);

// Anyone can take the name of a socket that has gone. So another user must first show that it is
// the acceptor, and its answer keeps the hello from being played back.
struct Challenge {
  Address from;
  // See Hello::to.
  uint64_t to = 0;
  uint64_t nonce = 0;
  Credential credential = Credential::none;
  std::array<uint8_t, 7> reserved{};

  // The proof holds only for the socket name that was connected to, so that an impostor cannot get
  // it from another endpoint.
  Digest proof(const ProofKey& key, const Address& acceptor, Route route) const;
};
static_assert(sizeof(Challenge) == 88);

struct Answer {
  Address from;
  // Refusal::busy asks for a challenge to be made again.
  Refusal refusal = Refusal::none;
  uint8_t reserved[7]{};
  // `proof` and `nonce` are set only in the answer to a challenge.
  Digest proof{};
  Digest nonce{};
};

struct Greeting {
  // If this is set, the other fields are empty.
  std::optional<Challenge> challenge;
  Hello hello;
  UniqueFd ring;
  UniqueFd shared;
  // Set only if the sender keeps its bounce buffer apart from `shared`, and has the same user as we
  // do.
  UniqueFd bounce;
};

// A connection's socket, and the descriptors that its hello brings.
constexpr size_t kDescriptorsToAnswer = 4;

enum class Receipt { not_yet, closed, arrived };

// These throw an Error that says what is wrong with the bytes.
Hello parse_hello(std::span<const std::byte> bytes);
Challenge parse_challenge(std::span<const std::byte> bytes);
Answer parse_answer(std::span<const std::byte> bytes);

void send_challenge(int socket, const Challenge& challenge);
void send_hello(int socket, const Hello& hello, int ring, int shared, int bounce = -1);
// Throws unless a hello could now be sent, without troubling a peer. Any descriptor will do.
void require_room_in_flight(int descriptor);
// Whether `count` more descriptors, at most kDescriptorsToAnswer, could be opened. If not, the
// cause is in errno.
bool has_spare_descriptors(int descriptor, size_t count);
// Leaves the hello, and its descriptors, in the socket until it is answered. Throws EMFILE if we
// have no room for the descriptors.
Receipt peek_hello(int socket, Greeting& greeting);
void send_answer(int socket, const Answer& answer);
Receipt receive_answer(int socket, Answer& answer);

}  // namespace keel::shm
