// The timers of an endpoint's associations, and what is done when they are due.
#include "association/associations.h"

#include "base/hash.h"
#include "base/log.h"

namespace keel::association {
namespace {

// A check may cost a few system calls.
constexpr size_t kLeastChecksPerTick = 16;
// With clock ticks of 4 ms, this many pass in kCheckInterval.
constexpr size_t kTicksPerRound = 50;
constexpr Nanos kShortestSleep = 4 * kMillisecond;
// Checks fall on multiples of this, so that many peers do not wake a sleeper at every tick.
constexpr Nanos kCheckGrid = Associations::kCheckInterval / 8;
// A longer gap between two ticks means that this endpoint was not being driven.
constexpr Nanos kLongestTickGap = kSecond;

}  // namespace

Associations::Associations(User& own_user, const std::vector<TransportSlot>& own_transports,
                           const Address& own_address, const Settings& settings, Clock own_clock,
                           Stats& own_stats)
    : user(own_user),
      transports(own_transports),
      self(own_address),
      clock(own_clock),
      stats(own_stats),
      max_rails(settings.max_rails),
      stripe_unit(settings.stripe_unit),
      pool(own_stats),
      peer_timeout_(settings.peer_timeout),
      longest_attempt_(settings.connect_timeout + 8 * kSecond),
      shared_settings_(SharedSettings::of(settings)),
      last_id_(random_id() >> 1) {}

void Associations::survey_transports() noexcept {
  budget_.quota = nullptr;
  for (const TransportSlot& slot : transports)
    if (slot.transport && slot.transport->quota() != nullptr)
      budget_.quota = slot.transport->quota();
}

uint8_t Associations::slot_of(const Transport& transport) const noexcept {
  uint8_t slot = 0;
  while (transports[slot].transport.get() != &transport) ++slot;
  return slot;
}

void Associations::add(Association& association) noexcept {
  association.owner = this;
  timers_.insert(association);
}

void Associations::schedule(Association& association, Nanos time) noexcept {
  association.in_timers.unlink();
  association.due = time;
  timers_.insert(association);
}

void Associations::tick(Nanos time, size_t count) noexcept {
  run_time_ += std::min(time - std::exchange(last_tick_, time), kLongestTickGap);
  for (size_t left = std::max(kLeastChecksPerTick, count / kTicksPerRound);
       left != 0 && !timers_.empty() && timers_.begin()->due <= time; --left) {
    Association& association = *timers_.begin();
    const Nanos next = (time + kCheckInterval) / kCheckGrid * kCheckGrid;
    const Nanos next_try = association.connection ? association.search().next_try : 0;
    schedule(association, next_try > time ? std::min(next, next_try) : next);
    check(association, time);
  }
  share_out_room();
}

Nanos Associations::time_to_next_check() const noexcept {
  return timers_.empty() ? kCheckInterval
                         : std::clamp(timers_.begin()->due - clock.coarse_now(), kShortestSleep,
                                      kCheckInterval);
}

void Associations::check(Association& association, Nanos time) noexcept {
  if (association.outage() != nullptr && !association.is_open()) {
    tell_of_silence(association);
  } else if (association.link != nullptr) {
    check_counts(association);
    budget_.check(association, time);
    upgrades_.consider(association, time);
    if (Rails* rails = association.rails()) rails->check(time);
  }
  user.review(association, time);
}

void Associations::share_out_room() noexcept {
  if (std::exchange(is_sharing_out_, true)) return;
  const Upgrades::Waiting upgrades = upgrades_.advance();
  while (Association* association = budget_.next_to_connect()) attempt(*association, true);
  budget_.make_room(upgrades.leaders, upgrades.followers);
  note_backlog();
  is_sharing_out_ = false;
}

void Associations::note_backlog() noexcept {
  user.note_backlog(needs_ticks() || !in_outage_.empty(), !watched_.empty());
}

void Associations::on_control(Association& association, const Packet& packet) {
  const auto kind = static_cast<Control>(packet.header.kind);
  if (kind == Control::hello) return on_hello(association, packet);
  if (!association.on_link().is_joined) return association.reject("a packet before its hello");
  switch (kind) {
    case Control::acknowledge:
      association.on_link().has_asked = false;
      if (!take_count(association, packet.header.tag) || (packet.header.flags & kWantsCount) == 0)
        return;
      association.on_link().owes_count = true;
      return user.advance_soon(association);
    case Control::drain:
      return on_drain(association, packet);
    case Control::qp_info:
    case Control::decline:
      return upgrades_.on_packet(association, packet);
    case Control::rail_offer:
    case Control::rail_keys:
      if (Rails* rails = association.make_rails()) rails->on_packet(packet);
      return;
    default:
      return association.reject("a packet of an unknown kind");
  }
}

bool Associations::advance(Association& association, unsigned& work) noexcept {
  if (association.link == nullptr || association.link->state != Link::State::ready) return false;
  const OnLink& on_link = association.on_link();
  if (!on_link.has_sent_hello && !send_hello(association)) return true;
  if (association.state == State::connecting || association.state == State::recovering) {
    // A link that cannot break loses nothing, so packets need not wait for the peer's hello.
    const bool may_lead = !association.link->caps.can_break && !association.has_begun();
    if (!(on_link.is_joined || may_lead) || !upgrades_.lets_open(association)) return false;
    if (!resend(association, work)) return true;
    open(association);
    // The protocols get a turn before any drain, so that every link carries something.
    return true;
  }
  if (on_link.received_drain && association.state == State::ready) drain(association, false);
  if (!send_count(association)) return true;
  if (on_link.has_rail_work && !association.rails()->flush()) return true;
  association.on_link().has_rail_work = false;
  return association.state == State::draining && continue_drain(association, work);
}

}  // namespace keel::association
