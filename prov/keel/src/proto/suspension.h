// Closes a link to make room for another, in the middle of whatever the two peers are doing.
//
// Each side stops, waits until all that it has started on the link is over, and sends `suspend` as
// its last packet. Both keep their state, so the stream simply goes on when either side opens the
// next link. Only the keys lapse.
#pragma once

#include "proto/wire.h"
#include "transport/transport.h"

namespace keel::proto {

struct Peer;
class Protocols;

class Suspension {
 public:
  class PeerState {
   public:
    bool is_under_way() const { return has_begun_ || has_heard_; }
    // Each side's last packet has gone, so the end of the link is no failure.
    bool is_agreed() const { return has_said_ && has_heard_; }
    // The links that have ended in this way.
    uint32_t count() const { return count_; }

   private:
    friend class Suspension;

    bool has_begun_ = false;
    bool has_said_ = false;
    bool has_heard_ = false;
    uint32_t count_ = 0;
    // The link's count after our last packet.
    uint64_t ticket_ = 0;
  };

  explicit Suspension(Protocols& protocols) : protocols_(protocols) {}

  // For a peer that is ready.
  void begin(Peer& peer) noexcept;
  void on_packet(Peer& peer, const Packet& packet) noexcept;
  // Returns whether it must be called again, though no packet comes.
  bool step(Peer& peer, unsigned& work) noexcept;
  // The link has ended as agreed. The peer stays paused until the next is ready.
  void finish(Peer& peer) noexcept;
  // It has ended otherwise.
  static void reset(Peer& peer) noexcept;

 private:
  Protocols& protocols_;
};

}  // namespace keel::proto
