#include "transport/refusal.h"

#include "base/address.h"
#include "base/shortage.h"

namespace keel {

Error explain(Refusal refusal) noexcept {
  switch (refusal) {
    case Refusal::connected:
      return {FI_EISCONN, "the peer is connected already, by another of its addresses"};
    case Refusal::no_memory:
      return {FI_ENOMEM,
              "the peer cannot set up a connection; check its memlock limit (ulimit -l), and "
              "whether its device has a queue pair left"};
    case Refusal::no_descriptors:
      return {FI_EMFILE, "the peer has no file descriptor for a connection"};
    case Refusal::no_rail:
      return {FI_ECONNABORTED, "the peer takes no more rails"};
    case Refusal::full:
      return {FI_EHOSTUNREACH, "the peer has no queue pair to spare (FI_KEEL_MAX_QPS)"};
    case Refusal::wrong_endpoint:
      return {FI_ECONNREFUSED, "another endpoint has that port"};
    case Refusal::no_secret:
      return {FI_EACCES, "the caller lacks the secret that fi_getname puts in an address"};
    case Refusal::wrong_key:
      return {FI_EKEYREJECTED, "the auth_key differs"};
    case Refusal::not_its_address:
      return {FI_EADDRINUSE, "the caller states an address that is not its own"};
    case Refusal::other_user:
      return {FI_EACCES, "the peer belongs to another user; give both the same auth_key"};
    case Refusal::closing:
      return {FI_ECONNABORTED, "the peer is closing its endpoint"};
    default:
      return {FI_ECONNABORTED, "the peer refused us; its log says why"};
  }
}

Refusal current_refusal() noexcept {
  try {
    throw;
  } catch (const Refused& refused) {
    return refused.refusal;
  } catch (...) {
    const Error error = current_error();
    if (error.code() == EMFILE || error.code() == ENFILE) return Refusal::no_descriptors;
    return is_shortage(error) ? Refusal::no_memory : Refusal::unwelcome;
  }
}

void check_protocol(uint16_t magic, uint8_t version) {
  if (magic != Address::kMagic) throw Error(FI_ECONNREFUSED, "the other end is not keel");
  if (version != kProtocolVersion) throw version_mismatch("the peer", version);
}

}  // namespace keel
