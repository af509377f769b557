#include "association/upgrades.h"

#include "association/associations.h"
#include "base/log.h"
#include "base/shortage.h"

namespace keel::association {
namespace {

// The pause between attempts doubles up to 32 s, since each holds a queue pair for seconds. It is
// short again once the faster link has lasted for a minute.
constexpr Nanos kFirstUpgradePause = 250 * kMillisecond;
constexpr uint8_t kMostUpgradeDoublings = 7;
constexpr Nanos kUpgradeMemory = 60 * kSecond;

}  // namespace

std::optional<uint8_t> Upgrades::introducer(const Association& association) const noexcept {
  for (uint8_t slot = 0; slot < association.transport; ++slot)
    if (const auto& transport = associations_.transports[slot].transport;
        transport && transport->takes_introductions())
      return slot;
  return {};
}

bool Upgrades::leads(const Association& association) const noexcept {
  return associations_.self.id < association.link->remote.id;
}

Upgrade& Upgrades::begin(Association& association, uint8_t slot, Phase phase) {
  all_.push_back({association, slot, phase, leads(association)});
  return *(association.connection->upgrade = &all_.back());
}

void Upgrades::own(Upgrade& upgrade, Link& successor) noexcept {
  upgrade.successor = &successor;
  successor.owner = &upgrade.association;
  associations_.user.start_polling(*associations_.transports[upgrade.slot].transport);
  associations_.explain_choice(upgrade.association, successor, upgrade.slot);
}

void Upgrades::joined(Association& association) noexcept {
  const std::optional<uint8_t> slot = introducer(association);
  if (!slot || association.connection->upgrade != nullptr) return;
  if ((association.on_link().peer_flags & kIntroduces) == 0)
    return stay(association, *slot, {FI_ENODEV, "the peer has no such port"});
  try {
    Upgrade& upgrade = begin(association, *slot,
                             leads(association) ? Phase::must_send_info : Phase::awaiting_info);
    upgrade.holds_back = true;
    associations_.user.await(association);
    advance(upgrade);
  } catch (const std::bad_alloc&) {
    association.link->cut(Error(FI_ENOMEM));
  }
}

void Upgrades::consider(Association& association, Nanos time) noexcept {
  if (association.transport == 0 || !association.is_ready() || !association.can_break ||
      association.connection->upgrade != nullptr || !leads(association) ||
      associations_.closing_since)
    return;
  if (time > association.connection->next_upgrade + kUpgradeMemory)
    association.connection->upgrades_tried = association.connection->upgraded_to = 0;
  if (time < association.connection->next_upgrade ||
      !association.connection->in_watched.is_linked())
    return;
  if (!budget_.has_room()) return budget_.free_room_for(association);
  const auto is_faster = [](const TransportSlot& slot) {
    return slot.transport && slot.transport->can_break();
  };
  if (std::ranges::none_of(std::span(associations_.transports).first(association.transport),
                           is_faster))
    return;
  // The faster transports take turns, the slowest first: the fastest is the one that has failed.
  for (uint8_t left = association.transport;
       left != 0 && association.connection->upgrade == nullptr; --left) {
    const uint8_t slot = (association.connection->upgraded_to + left - 1) % association.transport;
    if (!is_faster(associations_.transports[slot])) continue;
    Transport* transport = associations_.transports[slot].transport.get();
    const bool can_connect = transport->obstacle(association.address).empty();
    if (!can_connect && !(transport->takes_introductions() &&
                          (association.on_link().peer_flags & kIntroduces) != 0))
      continue;
    try {
      Upgrade& upgrade =
          begin(association, slot, can_connect ? Phase::awaiting_link : Phase::must_send_info);
      association.history.has_other_way = associations_.overflows(association, slot);
      if (can_connect) own(upgrade, transport->connect(association.address, association.history));
      association.connection->upgraded_to = slot;
    } catch (...) {
      end(association, false);
    }
  }
  association.connection->next_upgrade =
      time + (kFirstUpgradePause << association.connection->upgrades_tried);
  association.connection->upgrades_tried =
      std::min<uint8_t>(association.connection->upgrades_tried + 1, kMostUpgradeDoublings);
}

Admission Upgrades::admit(Association& association, uint8_t slot) {
  if (association.connection->upgrade == nullptr) {
    admitted_.clear();
    admitted_.push_back({association, slot, Phase::awaiting_link});
    return {Admission::accept};
  }
  Link* own = association.connection->upgrade->successor;
  const bool has_crossed = own != nullptr && association.connection->upgrade->slot == slot &&
                           own->introduction == nullptr && !own->is_receiving;
  return has_crossed ? Admission{Admission::crossed, own} : Admission{Admission::wait};
}

void Upgrades::adopt(Link& link) noexcept {
  all_.splice(all_.end(), admitted_);
  Upgrade& upgrade = all_.back();
  upgrade.association.connection->upgrade = &upgrade;
  own(upgrade, link);
}

// Returns false if the quota has no room. A follower takes any vacancy, as an acceptor does.
bool Upgrades::send_info(Upgrade& upgrade) {
  if (upgrade.successor == nullptr) {
    Transport& transport = *associations_.transports[upgrade.slot].transport;
    const LinkQuota& quota = *transport.quota();
    const auto has_room = [&] { return upgrade.leads ? quota.may_connect() : quota.has_vacancy(); };
    if (!has_room() && associations_.overflows(upgrade.association, upgrade.slot) &&
        !budget_.swaps_for(upgrade.association))
      throw associations_.lack_of_room();
    if (!has_room()) return budget_.want_room_for(upgrade.association), false;
    try {
      own(upgrade, transport.introduce(upgrade.association.link->remote));
    } catch (const Error& error) {
      if (is_shortage(error) && !has_room()) return false;
      throw;
    }
    if (!upgrade.leads) upgrade.successor->introduction->meet(upgrade.peer_info);
  }
  if (upgrade.association.send_uncounted(control_header(Control::qp_info),
                                         upgrade.successor->introduction->own_info()))
    upgrade.phase = upgrade.leads ? Phase::awaiting_info : Phase::awaiting_link;
  return true;
}

// Returns false if the quota has no room.
bool Upgrades::advance(Upgrade& upgrade) noexcept {
  const Association& association = upgrade.association;
  if (association.link->state != Link::State::ready || !association.on_link().has_sent_hello)
    return true;
  try {
    if (upgrade.phase == Phase::must_send_info) return send_info(upgrade);
  } catch (...) {
    fail(upgrade, current_error());
  }
  if (upgrade.phase == Phase::must_decline &&
      association.send_uncounted(control_header(Control::decline)))
    give_up(upgrade);
  return true;
}

// Followers go first, because their peer has already made its end of the link.
Upgrades::Waiting Upgrades::advance() noexcept {
  Waiting waiting;
  for (const bool leads : {false, true})
    for (auto each = all_.begin(); each != all_.end();)
      if (Upgrade& upgrade = *each++; upgrade.leads == leads && !advance(upgrade))
        ++(leads ? waiting.leaders : waiting.followers);
  return waiting;
}

bool Upgrades::needs_ticks() const noexcept {
  return std::ranges::any_of(all_, [](const Upgrade& each) {
    return each.holds_back || each.phase == Phase::must_send_info ||
           each.phase == Phase::must_decline;
  });
}

// A packet that is out of turn was sent before the peer knew that the attempt had ended.
void Upgrades::on_packet(Association& association, const Packet& packet) {
  Upgrade* upgrade = association.connection->upgrade;
  if (packet.header.kind == static_cast<uint8_t>(Control::decline)) {
    if (upgrade == nullptr ||
        (upgrade->successor != nullptr && upgrade->successor->introduction == nullptr))
      return;
    if (!upgrade->cause)
      upgrade->cause = Error(FI_EHOSTUNREACH, "the peer declined; its log says why");
    return give_up(*upgrade);
  }
  const std::optional<uint8_t> slot = introducer(association);
  if (!slot) return association.reject("a queue pair that nothing here can use");
  std::vector<std::byte> info(packet.payload, packet.payload + packet.size);
  if (upgrade == nullptr && !leads(association))
    upgrade = &begin(association, *slot, Phase::awaiting_info);
  if (upgrade == nullptr || upgrade->phase != Phase::awaiting_info) return;
  upgrade->phase = upgrade->leads ? Phase::awaiting_link : Phase::must_send_info;
  upgrade->peer_info = std::move(info);
  try {
    if (upgrade->leads) {
      upgrade->successor->introduction->meet(upgrade->peer_info);
      upgrade->successor->introduction->test_path();
    }
  } catch (...) {
    fail(*upgrade, current_error());
  }
  advance(*upgrade);
}

void Upgrades::fail(Upgrade& upgrade, const Error& cause) noexcept {
  if (Link* successor = std::exchange(upgrade.successor, nullptr)) successor->discard();
  upgrade.cause = cause;
  upgrade.phase = Phase::must_decline;
}

void Upgrades::failed(Association& association, const Error& cause) noexcept {
  Upgrade& upgrade = *association.connection->upgrade;
  const bool was_introduced = std::exchange(upgrade.successor, nullptr)->introduction != nullptr;
  fail(upgrade, cause);
  was_introduced ? void(advance(upgrade)) : give_up(upgrade);
}

void Upgrades::give_up(Upgrade& upgrade) noexcept {
  Association& association = upgrade.association;
  const Error cause = upgrade.cause;
  const uint8_t slot = upgrade.slot;
  const bool held_back = upgrade.holds_back;
  end(association, false);
  if (held_back) stay(association, slot, cause);
}

// The handover has failed, so the old link has to carry the association, if the settings allow it.
void Upgrades::stay(Association& association, uint8_t slot, const Error& cause) noexcept {
  const Error reason =
      Error::formatted(FI_EHOSTUNREACH, "the handover to %s failed: %s",
                       associations_.transports[slot].driver->title(), cause.what());
  log::info([&] { return associations_.user.describe(association) + ": " + reason.what(); });
  Link& link = *association.link;
  if (associations_.transports[association.transport].driver->only_introduces())
    return cause.code() == FI_ENODEV ? link.abort(reason) : link.cut(reason);
  try {
    add_reason(link.why_chosen, reason.what());
  } catch (const std::bad_alloc&) {
    // The link works without its explanation.
  }
  associations_.user.advance_soon(association);
}

Upgrades::Successor Upgrades::end(Association& association, bool may_succeed) noexcept {
  const Upgrade* upgrade = std::exchange(association.connection->upgrade, nullptr);
  if (upgrade == nullptr) return {};
  Successor successor{upgrade->successor, upgrade->slot};
  // The leader tests the path first, and its cut of the old link may reach the follower before that
  // test does.
  const bool is_taken =
      may_succeed && successor.link != nullptr &&
      (successor.link->is_receiving || (!upgrade->leads && upgrade->phase == Phase::awaiting_link));
  all_.remove_if([&](const Upgrade& each) { return &each == upgrade; });
  if (!is_taken) {
    if (successor.link != nullptr) successor.link->discard();
    return {};
  }
  if (Introduction* introduction = successor.link->introduction) {
    ++associations_.stats.links_handed_over;
    if (successor.link->state == Link::State::connecting) introduction->test_path();
  }
  return successor;
}

}  // namespace keel::association
