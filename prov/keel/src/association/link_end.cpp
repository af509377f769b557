// The end of a link: by a drain, by a break, or with its peer.
//
// In a drain each side stops, waits until all that it has started on the link is over, and sends
// `drain` as its last packet. A break ends a link without that exchange, so a drain that is cut
// short is only a break.
#include "association/associations.h"
#include "base/log.h"

namespace keel::association {

void Associations::drain(Association& association, bool releases) noexcept {
  association.enter(State::draining);
  association.on_link().releases = releases;
  user.await(association);
}

// The next poll begins our side of the drain, after the protocols have sent what they can.
void Associations::on_drain(Association& association, const Packet& packet) noexcept {
  OnLink& on_link = association.on_link();
  if (std::exchange(on_link.received_drain, packet.header.flags))
    return association.reject("a second drain");
  if (!take_count(association, packet.header.tag)) return;
  on_link.owes_count |= on_link.sent_drain && association.on_link().told != association.delivered;
  user.await(association);
}

// Returns whether it must be called again, though no packet comes.
bool Associations::continue_drain(Association& association, unsigned& work) noexcept {
  OnLink& on_link = association.on_link();
  Link& link = *association.link;
  if (!on_link.sent_drain) {
    const uint8_t flags = (on_link.releases ? kReleases : 0) | (is_clean(association) ? kClean : 0);
    if (!link.confirm_arrival() ||
        !association.send_uncounted(control_header(Control::drain, association.delivered, flags),
                                    {}, Urgency::confirm))
      return true;
    association.on_link().told = association.delivered;
    on_link.sent_drain = flags;
    on_link.drain_end = link.counts().sent;
    ++work;
  }
  if (!on_link.received_drain || !association.replay.empty()) return false;
  // Wait only for `drain_end`. What the transport itself has sent since may never arrive: the peer
  // may have closed its end.
  if (link.counts().arrived < on_link.drain_end) return true;
  link.abort({FI_ESHUTDOWN, "the link was drained"});
  ++work;
  return false;
}

void Associations::link_down(Link& link) noexcept {
  if (link.owner == nullptr) return;
  Association& association = owner_of(link);
  if (link.rail != 0) return association.rails()->link_down(link);
  if (&link != association.link) return upgrades_.failed(association, link.failure);
  association.connection->rails.reset();

  const bool is_drained = association.on_link().is_drained();
  const bool was_open = association.is_open();
  const bool had_sent_hello = association.on_link().has_sent_hello;
  // A drained link never loses the peer, even one that has closed since: it may have sent on a new
  // link before it closed.
  if (!is_drained && link.fate != Fate::cut_off &&
      (link.is_receiving || (was_open && !is_clean(association))))
    return lose(association, link.failure, association.search().fate_of(link));

  const Upgrades::Successor successor = upgrades_.end(association, !is_drained);
  if (is_drained) return link_drained(association);
  detach(association, true);
  if (successor.link != nullptr) {
    if (was_open) association.enter(State::suspended);
    attach(association, successor.slot, *successor.link);
  } else if (link.is_receiving) {
    link_broke(association, link, had_sent_hello);
  } else {
    if (was_open) {
      association.enter(State::idle);
      want_link(association);
    }
    attempt_ended(association, link);
  }
}

void Associations::detach(Association& association, bool has_broken) noexcept {
  if (association.is_open()) association.has_all_arrived = !association.has_unarrived();
  if (association.on_link().is_joined) {
    user.link_ending(association, has_broken);
    ++association.links_ended;
  }
  if (association.link->served.channel != 0) association.served = association.link->served;
  LinkBudget::forget(association);
  association.replay.trim(pool);
  association.link = nullptr;
  association.on_link() = {};
}

void Associations::link_drained(Association& association) noexcept {
  const bool is_released = association.on_link().is_released();
  detach(association, false);
  association.connection.reset();
  if (is_released && is_clean(association)) {
    log::info([&] { return user.describe(association) + ": the link was released"; });
    ++stats.links_released;
    forget(association);
  } else {
    ++stats.links_suspended;
    association.enter(State::suspended);
  }
  user.advance_soon(association);
}

// Only another link can tell whether the peer has died, so one is made even if nothing waits.
void Associations::link_broke(Association& association, const Link& link,
                              bool had_sent_hello) noexcept {
  log::info(
      [&] { return user.describe(association) + ": the link broke: " + link.failure.what(); });
  association.enter(association.has_begun() ? State::recovering : State::connecting);
  const bool is_first = association.outage() == nullptr;
  Outage& outage = begin_outage(association, link.failure, link.silent_for);
  outage.follows_break = true;
  outage.is_wrong_first_path =
      is_first && !had_sent_hello && link.failure.code() == FI_EHOSTUNREACH;
  association.last_obstacle = link.failure;
  // After silence, or a second break, the last transport is the likeliest to work, and an upgrade
  // will find the best. Otherwise the faster ones have failed before, and would only hold us up.
  Search& search = association.search();
  if ((!is_first || link.failure.code() == FI_EHOSTUNREACH) &&
      pass_over(association, link.failure, Fate::cut_off)) {
    search.first_transport = last_transport(association);
  } else if (!link.why_chosen.empty()) {
    search.first_transport = association.transport;
    search.passed_over = {FI_EHOSTUNREACH, link.why_chosen};
  }
  is_first ? user.advance_soon(association) : wait_out(association, link.failure);
}

void Associations::lose(Association& association, const Error& cause, Fate fate) noexcept {
  if (association.link != nullptr) {
    association.connection->rails.reset();
    upgrades_.end(association, false);
  }
  user.losing(association, cause, fate);
  association.enter(State::lost);
  association.link = nullptr;
  association.connection.reset();
  association.replay.reset(pool);
}

void Associations::forget(Association& association) noexcept {
  association.enter(State::idle);
  association.connection.reset();
  reset_counts(association);
  association.failure = {};
  association.history = {};
  association.proven = 0;
}

}  // namespace keel::association
