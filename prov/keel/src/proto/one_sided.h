// Puts and gets that the target's device serves, with no help from its process.
//
// A device cannot say why it refuses one, and drops those behind it too. So whatever fails here is
// made again through Rma, whose target gives each its own answer.
#pragma once

#include <optional>

#include "proto/tx.h"

namespace keel::proto {

class OneSidedRma {
 public:
  class PeerState {
   public:
    bool is_active() const { return !in_flight_.empty(); }

   private:
    friend class OneSidedRma;

    RequestQueue in_flight_;
    size_t reads_ = 0;
  };

  // Nothing tells an initiator when its target has taken a message, so an RMA that must stay behind
  // messages has to travel with them.
  OneSidedRma(Protocols& protocols, bool follows_messages)
      : protocols_(protocols), follows_messages_(follows_messages) {}

  // Returns nothing if the operation is to go through Rma now. Throws std::bad_alloc, having
  // started nothing.
  std::optional<Attempt> try_start(Request& request);
  void finished(Request& request, bool succeeded) noexcept;
  // Needs a halted link.
  void fail_all(Peer& peer, const Error& cause) noexcept;

 private:
  bool suits(Request& request) const;
  OneSided start(Request& request);
  static void retire(Request& request) noexcept;

  Protocols& protocols_;
  const bool follows_messages_;
};

}  // namespace keel::proto
