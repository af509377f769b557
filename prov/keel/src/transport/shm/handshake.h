// The two messages of a call: a hello that brings the caller's ring, and the answer to it.
#pragma once

#include <span>

#include "base/address.h"
#include "base/handles.h"
#include "transport/shm/identity.h"

namespace keel::shm {

// Both start with an address, so every version finds the protocol version in the same place.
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

struct Answer {
  Address from;
  // 0, or the FI_E* code of the refusal.
  int32_t refusal = 0;
  uint32_t reserved = 0;
};

struct Greeting {
  Hello hello;
  UniqueFd ring;
  UniqueFd shared;
};

enum class Receipt { not_yet, hung_up, arrived };

// Both throw an Error that says what is wrong with the bytes.
Hello parse_hello(std::span<const std::byte> bytes);
Answer parse_answer(std::span<const std::byte> bytes);

void send_hello(int socket, const Hello& hello, int ring, int shared);
// Throws unless a hello could now be sent, without troubling a peer. Any descriptor will do.
void require_room_in_flight(int descriptor);
// Leaves the hello, and its descriptors, in the socket until it is answered. Throws EMFILE if we
// have no room for those.
Receipt peek_hello(int socket, Greeting& greeting);
void send_answer(int socket, const Answer& answer);
Receipt receive_answer(int socket, Answer& answer);

}  // namespace keel::shm
