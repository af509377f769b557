#include "inspect/trouble.h"

#include "core/peer_table.h"

namespace keel::inspect {

Trouble trouble_of(core::PeerEntry& peer, uint32_t second) {
  // Ages are in whole seconds, so this is more than one.
  constexpr uint32_t kSuspectSilence = 2;
  if (peer.failure && peer.fate == Fate::closed) return Trouble::closed;
  if (peer.failure || peer.is_unreachable) return Trouble::failed;
  if (peer.outage() != nullptr && !peer.is_open() && peer.last_obstacle)
    return Trouble::out_of_reach;
  if (peer.flow.is_waiting()) return Trouble::no_credit;
  if (peer.flow.is_starved()) return Trouble::out_of_credit;
  if (peer.link == nullptr || !peer.holds_us_up() || second - peer.heard_at < kSuspectSilence ||
      peer.link->activity().progress != peer.progress)
    return Trouble::none;
  return peer.is_ready() ? Trouble::not_reading : Trouble::not_answering;
}

}  // namespace keel::inspect
