// Why a connection is not accepted, in the same terms on every transport.
#pragma once

#include "base/error.h"

namespace keel {

enum class Refusal : uint8_t {
  none,
  // No refusal, but the way in which an RDMA connection manager can carry a challenge.
  challenge,
  // The refusals from here to `full` are temporary. This one means that an earlier link has yet to
  // go, or that the acceptor is overloaded.
  busy,
  // Both sides connected at once, and the acceptor's own attempt wins.
  crossed,
  // The acceptor has a link to this initiator already, which may turn out to be dead.
  connected,
  no_memory,
  no_descriptors,
  no_rail,
  full,
  // The rest are final.
  wrong_endpoint,
  no_secret,
  wrong_key,
  not_its_address,
  other_user,
  closing,
  unwelcome,
};

inline bool is_final(Refusal refusal) { return refusal >= Refusal::wrong_endpoint; }

// What the acceptor logs, and what the initiator's operations fail with.
Error explain(Refusal refusal) noexcept;

// Why a link ends after its peer's goodbye.
inline Error peer_has_closed() noexcept { return {FI_ESHUTDOWN, "the peer closed its endpoint"}; }
// Why an acceptor does not adopt a link.
inline Error peer_is_given_up() noexcept { return {FI_ECONNABORTED, "it has been given up"}; }

struct Refused : Error {
  explicit Refused(Refusal why) : Error(explain(why)), refusal(why) {}
  Refusal refusal;
};
// What an acceptor answers for the exception that is being handled.
Refusal current_refusal() noexcept;

// Throws unless the start of a handshake is of this protocol.
void check_protocol(uint16_t magic, uint8_t version);

}  // namespace keel
