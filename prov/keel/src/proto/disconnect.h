// Gives up an idle link without losing the peer: either side may open a new one later.
//
// One side asks, and the other agrees once it is idle too. From then on neither starts an
// operation on the link, so the asker has had every packet when the agreement comes, and closes
// it. Until it agrees to a request of the peer's, the asker may take its own back with `resume`.
#pragma once

#include "proto/wire.h"

namespace keel::proto {

struct Peer;

class Disconnect {
 public:
  class PeerState {
   public:
    // Operations must not start on the link.
    bool holds_back() const { return own_ != Own::none || has_agreed_; }
    // Both sides have had every packet, so the end of the link is no failure.
    bool is_agreed() const { return own_ == Own::granted || has_agreed_; }

   private:
    friend class Disconnect;
    enum class Own : uint8_t { none, asked, granted };

    Own own_ = Own::none;
    bool has_agreed_ = false;
    // Requests are numbered, so that an agreement to one that was taken back does not count.
    uint64_t own_number_ = 0;
    std::optional<uint64_t> peer_number_;
  };

  // Takes the next step, if the peer is idle. Called now and then, not with each packet, so a
  // link that is wanted again at once is never closed.
  static void check(Peer& peer, bool is_unwanted) noexcept;
  // Returns whether operations may start again.
  static bool try_resume(Peer& peer) noexcept;
  static void on_packet(Peer& peer, const Packet& packet) noexcept;
  static void reset(Peer& peer) noexcept;

 private:
  static void changed(Peer& peer, const char* event) noexcept;
};

}  // namespace keel::proto
