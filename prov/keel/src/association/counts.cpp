// A host acknowledges bytes before its process has them, so only the peer's own count of deliveries
// frees a copy. Most packets carry that count. It gets a packet of its own only if the peer asks,
// or once the traffic has stopped.
#include "association/associations.h"

namespace keel::association {
namespace {

// A peer that polls has sent its count within so many checks. One that does not may take hours.
constexpr uint8_t kChecksForCount = 5;

}  // namespace

// Returns false, having given the peer up, if the peer cannot have delivered `count` packets.
bool Associations::take_count(Association& association, uint64_t count) noexcept {
  Replay& replay = association.replay;
  const bool is_resending = !association.is_open();
  if (count < replay.acknowledged() ||
      count > (is_resending ? association.on_link().resent : replay.sent())) {
    association.reject("a count of packets that it cannot have had");
    return false;
  }
  if (count == replay.acknowledged()) return true;
  replay.acknowledge(pool, count);
  association.on_link().has_asked = false;
  user.acknowledged(association);
  if (association.state == State::draining) user.advance_soon(association);
  if (association.outage() != nullptr && !is_resending) [[unlikely]]
    end_outage(association);
  return true;
}

void Associations::ask_for_count(Association& association, bool insists) noexcept {
  OnLink& on_link = association.on_link();
  if (association.replay.empty() || (on_link.has_asked && !insists)) return;
  on_link.wants_count = true;
  user.await(association);
}

// Returns false if the link has no room.
bool Associations::send_count(Association& association) noexcept {
  OnLink& on_link = association.on_link();
  if (!on_link.owes_count && !on_link.wants_count) return true;
  const bool is_last_word = on_link.is_drained();
  if (!association.send_uncounted(control_header(Control::acknowledge, association.delivered,
                                                 on_link.wants_count ? kWantsCount : 0),
                                  {}, is_last_word ? Urgency::confirm : Urgency::normal))
    return false;
  association.on_link().told = association.delivered;
  on_link.has_asked |= std::exchange(on_link.wants_count, false);
  on_link.owes_count = false;
  if (is_last_word) on_link.drain_end = association.link->counts().sent;
  return true;
}

// The application may make no further call, and a link that breaks must still be noticed.
void Associations::begin_watch(Association& association) noexcept {
  const bool was_watching = !watched_.empty();
  watched_.push_back(*association.connection);
  if (!was_watching) note_backlog();
}

void Associations::check_counts(Association& association) noexcept {
  if (association.state != State::ready) return;
  association.replay.trim(pool);
  if (!association.connection->in_watched.is_linked() ||
      association.connection->quiet_checks++ == 0)
    return;
  if (association.on_link().told != association.delivered) {
    association.on_link().owes_count = true;
    if (!send_count(association)) user.advance_soon(association);
  }
  if (association.has_unarrived() && !association.link->confirm_arrival()) {
    association.connection->quiet_checks = 1;
  } else if (association.replay.empty() || association.connection->quiet_checks > kChecksForCount) {
    association.connection->in_watched.unlink();
  }
}

}  // namespace keel::association
