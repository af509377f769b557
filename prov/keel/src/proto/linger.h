// Finishes the sends that are pending when their endpoint closes. An MPI leaves sends whose
// requests were freed, and they must arrive though their receives come later.
//
// The sender goes on with them, and says that it is closing. The receiver then fetches what it has
// no receive for into memory of its own, so that the sender need not wait for its application.
#pragma once

#include <map>

#include "proto/request.h"
#include "proto/unexpected_message.h"

namespace keel::proto {

class Protocols;

class Linger {
 public:
  class PeerState {
   public:
    bool is_peer_closing() const { return is_peer_closing_; }
    bool is_lingering() const { return is_lingering_; }

   private:
    friend class Linger;

    bool is_lingering_ = false;
    bool has_sent_closing_ = false;
    bool is_peer_closing_ = false;
  };

  explicit Linger(Protocols& protocols) : protocols_(protocols) {}

  // The sender's side.

  // Drops everything but the sends that can go on.
  void begin(Peer& peer) noexcept;
  // Drops the sends too.
  void end(Peer& peer) noexcept;
  // Returns whether any sends still go on.
  bool step(Peer& peer, bool gives_up) noexcept;
  // Takes any packet for an endpoint that is closing.
  void on_packet_while_closing(Peer& peer, const Packet& packet) noexcept;

  // The receiver's side. A message that cannot be fetched just goes on waiting for its receive.
  void on_closing(Peer& peer) noexcept;
  void fetch(UnexpectedMessage& message) noexcept;
  // The message has met its receive, and is delivered when it is whole.
  void hand_over(UnexpectedMessage& message, Request& receive) noexcept;
  // Takes the request of a fetch whose rendezvous has ended.
  void fetched(Request& request) noexcept;

 private:
  Protocols& protocols_;
  // The fetches under way, each with its receive if it has one.
  std::map<UnexpectedMessage*, Request*> fetches_;
};

}  // namespace keel::proto
