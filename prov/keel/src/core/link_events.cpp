#include "core/link_events.h"

namespace keel::core {

[[gnu::flatten]] size_t LinkEvents::deliver(Link& link, std::span<const Packet> packets) noexcept {
  // Any packet may be the cause of an abort, after which no other must be delivered.
  size_t taken = 0;
  while (taken != packets.size() && !link.is_aborted) {
    uint32_t run = 0;
    if (link.caps.can_break)
      run = associations_.deliver_small(link, packets.subspan(taken), [&](auto source) {
        return protocols_.receive_at_once(peer_of(link), link, source);
      });
    if (run == 0 && !deliver_any(link, packets[taken])) break;
    taken += std::max(run, 1U);
  }
  return taken;
}

[[gnu::flatten]] bool LinkEvents::deliver_any(Link& link, const Packet& packet) noexcept {
  if (!link.caps.can_break) return deliver(link, packet);
  try {
    return associations_.deliver(link, packet,
                                 [this](association::Association& peer, const Packet& own) {
                                   protocols_.dispatch(entry_of(peer), own);
                                 });
  } catch (const std::bad_alloc&) {
    note_shortage(Error(FI_ENOMEM));
    return false;
  }
}

}  // namespace keel::core
