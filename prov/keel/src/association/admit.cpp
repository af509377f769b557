// What becomes of an incoming connection, on whichever transport it comes.
#include "association/associations.h"

namespace keel::association {

Admission Associations::admit(Transport& transport, const Address& initiator, Intent intent) {
  admitted_ = user.association_for(initiator);
  if (admitted_ == nullptr) return {Admission::wait};
  Association& association = *admitted_;
  if (intent.rail != 0) {
    Rails* rails = association.make_rails();
    return {rails != nullptr && rails->admit() ? Admission::accept : Admission::no_rail};
  }
  Link* link = association.link;
  if (association.state != State::lost) make_connection(association);
  const uint8_t slot = slot_of(transport);
  const bool lacks_room = transport.quota() != nullptr && !transport.quota()->has_vacancy();
  const bool may_turn_away =
      lacks_room && intent.has_other_way && association.connection && overflows(association, slot);
  if (link == nullptr) {
    if (may_turn_away) return {Admission::full};
    if (lacks_room) budget_.want_room_for(association);
    return {Admission::accept};
  }

  if (slot == association.transport && !link->is_receiving) return {Admission::crossed, link};
  if (link->state == Link::State::closing) return {Admission::wait};
  if (slot < association.transport && transport.can_break()) {
    const Admission admission = upgrades_.admit(association, slot);
    return admission.verdict == Admission::accept && may_turn_away &&
                   !budget_.swaps_for(association)
               ? Admission{Admission::full}
               : admission;
  }
  if (slot > association.transport && link->state == Link::State::connecting) {
    // The peer has found no way by the transport that we are trying.
    if (!link->is_receiving)
      link->cut(Error::formatted(FI_EHOSTUNREACH, "the peer could only connect by %s",
                                 transports[slot].driver->title()));
    return {Admission::wait};
  }
  // The peer has connected again since this link came up at its end, so that end is gone.
  const OnLink& on_link = association.on_link();
  if (link->caps.can_break && on_link.is_joined && intent.generation == on_link.peer_generation) {
    link->cut({slot > association.transport ? FI_EHOSTUNREACH : FI_ECONNRESET,
               "the peer has found the link broken"});
    return {Admission::wait};
  }
  link->probe();
  const bool will_end = link->state == Link::State::closing ||
                        association.state == State::draining || on_link.received_drain ||
                        (link->caps.can_break && !on_link.is_joined);
  return {will_end ? Admission::wait : Admission::connected};
}

bool Associations::adopt(Transport& transport, Link& link) noexcept {
  Association& association = *admitted_;
  if (association.state == State::lost) return false;
  if (link.rail != 0) {
    association.rails()->adopt(link);
    user.start_polling(transport);
    return true;
  }
  const uint8_t slot = slot_of(transport);
  if (association.link != nullptr) {
    upgrades_.adopt(link);
    return true;
  }
  explain_choice(association, link, slot);
  attach(association, slot, link);
  return true;
}

void Associations::explain_choice(const Association& association, Link& link,
                                  uint8_t slot) const noexcept {
  try {
    for (size_t earlier = 0; earlier < slot; ++earlier) {
      std::string reason = transports[earlier].obstacle(link.remote);
      if (reason.empty()) reason = why_skipped(association, earlier);
      add_reason(link.why_chosen, !reason.empty() ? reason
                                                  : format("the peer could not use %s",
                                                           transports[earlier].driver->title()));
    }
  } catch (const std::bad_alloc&) {
    // The link works without its explanation.
  }
}

}  // namespace keel::association
