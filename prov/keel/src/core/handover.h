// Moves a peer from the link that reached it, the carrier, to one of a faster transport that cannot
// find peers by itself. The carrier takes only that link's handshake.
//
// Each side that has such a transport speaks first, and holds its operations back. The one with the
// lower id leads: it sends its card, gets the other's, tests the path and says `proceed`. The other
// then closes the carrier. Until that, either may decline, and the carrier stays.
#pragma once

#include <list>

#include "core/peer_table.h"

namespace keel::core {

struct Handover {
  // In the `tag` of a packet.
  enum class Step : uint8_t { willing, card, proceed, decline };
  enum class Phase : uint8_t {
    must_say_willing,
    awaiting_card,
    must_send_card,
    testing_path,
    awaiting_end,
    must_decline,
  };

  PeerEntry& peer;
  Phase phase;
  bool leads = false;
  Link* successor = nullptr;
  std::vector<std::byte> peer_card{};
  Error cause{};
};

class Handovers {
 public:
  class Owner {
   public:
    // The carrier stays. `cause` is empty if there was nothing to try.
    virtual void handover_failed(PeerEntry& peer, const Error& cause) noexcept = 0;

   protected:
    ~Owner() = default;
  };

  // Those that lack room. A follower's leader holds room meanwhile, as a caller does.
  struct Waiting {
    size_t leaders = 0;
    size_t followers = 0;
  };

  Handovers(Owner& owner, const Address& self) : owner_(owner), self_(self) {}

  // The transport that takes introductions, if there is one.
  Transport* transport = nullptr;

  // For a peer whose link is ready. Throws std::bad_alloc, having done nothing.
  void begin(PeerEntry& peer);
  // Throws std::bad_alloc, having taken nothing.
  void on_packet(PeerEntry& peer, const Packet& packet);
  // Takes the steps that time or room allows.
  Waiting advance() noexcept;
  bool is_active() const { return !all_.empty(); }

  // One of the peer's two links is going down. Returns whether the peer outlives that.
  bool link_down(PeerEntry& peer, Link& link) noexcept;
  // Closes whichever of the two is not `kept`.
  void end(PeerEntry& peer, const Link* kept) noexcept;

 private:
  using Phase = Handover::Phase;
  using Step = Handover::Step;

  // Returns false if it lacks room.
  bool advance(Handover& handover) noexcept;
  bool send_card(Handover& handover);
  void on_card(Handover& handover, const Packet& packet);
  void fail(Handover& handover, const Error& cause) noexcept;
  void conclude_failed(Handover& handover) noexcept;

  Owner& owner_;
  const Address& self_;
  std::list<Handover> all_;
};

}  // namespace keel::core
