// Puts and gets that the target's device serves, with no help from its process.
//
// A device cannot say why it refuses an operation, and drops the operations behind it too. So all
// of them are made again through Rma, whose target gives each its own answer. A put that may have
// landed must not be repeated: its target may have seen it, and written there since. So after a
// break such a put waits for the target to say how far its device got, and fails if that is not
// known.
#pragma once

#include <memory>
#include <optional>
#include <unordered_set>

#include "proto/tx.h"

namespace keel::proto {

class OneSidedRma {
 public:
  class PeerState {
   public:
    bool is_active() const { return !in_flight_.empty(); }
    // The link of the operations in flight has gone, so no device has their buffers.
    bool is_cut_off() const { return is_cut_off_; }
    // An inject is among the operations that were cut off, and its caller believes it sent.
    bool owes_inject() const {
      return is_cut_off_ && std::ranges::any_of(in_flight_, &Request::has_no_completion);
    }
    void each_request(auto visit) { std::ranges::for_each(in_flight_, visit); }

   private:
    friend class OneSidedRma;

    RequestQueue in_flight_;
    uint32_t reads_ = 0;
    bool is_cut_off_ = false;
    // `fenced_`, `followed_` and `taken_` count our messages, as `envelopes_spent` does.

    // The messages that an RMA by the device must not pass.
    uint64_t fenced_ = 0;
    // The messages that an RMA by packets has followed.
    uint64_t followed_ = 0;
    // The messages that the peer has taken, as the answer to an RMA by packets has shown.
    uint64_t taken_ = 0;
    // Keys that the peer's device has refused, though its process takes them.
    std::unique_ptr<std::unordered_set<uint64_t>> lapsed_keys_;
  };

  // `follows_messages` keeps each operation behind all earlier messages, as a fence does.
  OneSidedRma(Protocols& protocols, bool follows_messages)
      : protocols_(protocols), follows_messages_(follows_messages) {}

  // For any operation that has a fence, when it is about to start.
  static void note_fence(Peer& peer) noexcept;
  // Must follow each RMA that has gone by packets on a link that has Link::device_rma.
  static void note_packet_rma(Peer& peer) noexcept;
  // Returns nothing if the operation is to go through Rma now. Throws std::bad_alloc, having
  // started nothing.
  std::optional<Attempt> try_start(Request& request);
  void finished(Request& request, OneSidedEnd end) noexcept;
  // The peer's process has refused an operation, which may be why its device did.
  static void forget_lapsed_keys(Peer& peer) noexcept;
  // Ends the operations that were cut off, by the position in the peer's next hello.
  void resume(Peer& peer, RmaPosition served) noexcept;
  // `link_ending` and `fail_all` need a halted link.
  static void link_ending(Peer& peer) noexcept;
  void fail_all(Peer& peer, const Error& cause) noexcept;

 private:
  bool suits(Request& request) const;
  OneSided start(Request& request);
  static void retire(Request& request) noexcept;
  static void note_lapse(Peer& peer, uint64_t key) noexcept;

  Protocols& protocols_;
  const bool follows_messages_;
};

}  // namespace keel::proto
