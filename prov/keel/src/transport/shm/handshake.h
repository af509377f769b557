// The messages of a call: a hello that brings the caller's ring, and the answer to it. A challenge
// comes first if the callee is another user.
#pragma once

#include <optional>
#include <span>

#include "base/address.h"
#include "base/handles.h"
#include "base/hash.h"
#include "transport/shm/bootstrap.h"
#include "transport/shm/identity.h"

namespace keel::shm {

// All start with an address, so every version finds the protocol version in the same place.
struct Hello {
  Address from;
  // 0 if the caller knows only a service number.
  uint64_t to = 0;
  AuthKey auth_key;
  // For the single-copy trial: a random number and where the caller keeps it.
  uint64_t token = 0;
  uint64_t token_address = 0;
  ProcessFacts facts;
};
static_assert(sizeof(Hello) == 120);

// Anyone can take the name of a socket that has gone. A hello gives away the key's digest and our
// bounce buffer, so another user must first show that it has the key.
struct Challenge {
  Address from;
  // As in a hello.
  uint64_t to = 0;
  uint64_t nonce = 0;

  // It holds only for the name that was called, so that no other endpoint can be asked for it.
  Digest proof(const AuthKey& key, const Address& callee, Route route) const;
};
static_assert(sizeof(Challenge) == 80);

struct Answer {
  Address from;
  // 0, or the FI_E* code of the refusal. FI_EAGAIN asks for a challenge to be made again.
  int32_t refusal = 0;
  uint32_t reserved = 0;
  // For a challenge.
  Digest proof{};
};

struct Greeting {
  // If there is one, the rest is empty.
  std::optional<Challenge> challenge;
  Hello hello;
  UniqueFd ring;
  UniqueFd shared;
};

// A call's socket, and the two that its hello brings.
constexpr size_t kDescriptorsToAnswer = 3;

enum class Receipt { not_yet, hung_up, arrived };

// These throw an Error that says what is wrong with the bytes.
Hello parse_hello(std::span<const std::byte> bytes);
Challenge parse_challenge(std::span<const std::byte> bytes);
Answer parse_answer(std::span<const std::byte> bytes);

void send_challenge(int socket, const Challenge& challenge);
void send_hello(int socket, const Hello& hello, int ring, int shared);
// Throws unless a hello could now be sent, without troubling a peer. Any descriptor will do.
void require_room_in_flight(int descriptor);
// Whether up to kDescriptorsToAnswer more could be opened. If not, the cause is in errno.
bool has_spare_descriptors(int descriptor, size_t count);
// Leaves the hello, and its descriptors, in the socket until it is answered. Throws EMFILE if we
// have no room for those.
Receipt peek_hello(int socket, Greeting& greeting);
void send_answer(int socket, const Answer& answer);
Receipt receive_answer(int socket, Answer& answer);

}  // namespace keel::shm
