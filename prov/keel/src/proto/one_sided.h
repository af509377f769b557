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
    void each_request(auto visit) { std::ranges::for_each(in_flight_, visit); }

   private:
    friend class OneSidedRma;

    RequestQueue in_flight_;
    size_t reads_ = 0;
    // Counts of our messages: those that the device must not pass, those that an RMA by packets has
    // followed, and those that the peer has taken, as the answer to such an RMA has shown.
    uint64_t fenced_ = 0;
    uint64_t followed_ = 0;
    uint64_t taken_ = 0;
  };

  // `follows_messages` keeps each operation behind all earlier messages, as a fence does.
  OneSidedRma(Protocols& protocols, bool follows_messages)
      : protocols_(protocols), follows_messages_(follows_messages) {}

  // For any operation that has a fence, when it is about to start.
  static void note_fence(Peer& peer) noexcept;
  // Must follow each RMA that has gone by packets, on a link that has a device for them.
  static void note_packet_rma(Peer& peer) noexcept;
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
