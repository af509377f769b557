#include "core/handover.h"

#include "base/shortage.h"

namespace keel::core {
namespace {

// Past the pause, which is for the protocols' packets.
bool say(Handover& handover, Handover::Step step, std::span<const std::byte> bytes = {}) {
  Link& carrier = *handover.peer.link;
  std::byte* payload = carrier.reserve(bytes.size());
  if (payload == nullptr) return false;
  std::ranges::copy(bytes, payload);
  carrier.commit(proto::make_header(proto::Kind::handover, static_cast<uint64_t>(step)),
                 bytes.size(), Urgency::normal);
  return true;
}

void discard(Link* link) {
  if (link == nullptr) return;
  link->owner = nullptr;
  link->abort({FI_ESHUTDOWN, "another link has taken over"});
}

}  // namespace

void Handovers::begin(PeerEntry& peer) {
  const bool leads = self_.id < peer.link->remote.id;
  all_.push_back({peer, leads ? Phase::must_send_card : Phase::must_say_willing, leads});
  peer.handover = &all_.back();
  peer.pause();
  advance(all_.back());
}

void Handovers::end(PeerEntry& peer, const Link* kept) noexcept {
  Handover* handover = std::exchange(peer.handover, nullptr);
  discard(kept == peer.link ? handover->successor : peer.link);
  all_.remove_if([&](const Handover& each) { return &each == handover; });
}

void Handovers::fail(Handover& handover, const Error& cause) noexcept {
  discard(std::exchange(handover.successor, nullptr));
  handover.cause = cause;
  handover.phase = Phase::must_decline;
}

void Handovers::conclude_failed(Handover& handover) noexcept {
  PeerEntry& peer = handover.peer;
  const Error cause = handover.cause;
  end(peer, peer.link);
  owner_.handover_failed(peer, cause);
}

// Returns false if it lacks room. The side that does not lead takes any, as for a peer's call.
bool Handovers::send_card(Handover& handover) {
  if (handover.successor == nullptr) {
    const LinkQuota& quota = *transport->quota();
    const auto has_room = [&] { return handover.leads ? quota.may_call() : quota.has_vacancy(); };
    if (!has_room()) return false;
    try {
      handover.successor = &transport->introduce(handover.peer.link->remote);
    } catch (const Error& error) {
      if (is_shortage(error) && !has_room()) return false;
      throw;
    }
    handover.successor->owner = &handover.peer;
    if (!handover.leads) handover.successor->meet(handover.peer_card);
  }
  if (say(handover, Step::card, handover.successor->card()))
    handover.phase = handover.leads ? Phase::awaiting_card : Phase::awaiting_end;
  return true;
}

bool Handovers::advance(Handover& handover) noexcept {
  if (handover.peer.link->state != Link::State::ready) return true;
  try {
    if (handover.phase == Phase::must_say_willing && say(handover, Step::willing))
      handover.phase = Phase::awaiting_card;
    if (handover.phase == Phase::must_send_card) return send_card(handover);
    if (handover.phase == Phase::testing_path && handover.successor->arrived() != 0 &&
        say(handover, Step::proceed))
      handover.phase = Phase::awaiting_end;
  } catch (...) {
    fail(handover, current_error());
  }
  if (handover.phase == Phase::must_decline && say(handover, Step::decline))
    conclude_failed(handover);
  return true;
}

Handovers::Waiting Handovers::advance() noexcept {
  Waiting waiting;
  for (const bool leads : {false, true})
    for (auto each = all_.begin(); each != all_.end();)
      if (Handover& handover = *each++; handover.leads == leads && !advance(handover))
        ++(leads ? waiting.leaders : waiting.followers);
  return waiting;
}

void Handovers::on_card(Handover& handover, const Packet& packet) {
  handover.peer_card.assign(packet.payload, packet.payload + packet.size);
  handover.phase = handover.leads ? Phase::testing_path : Phase::must_send_card;
  if (!handover.leads) return;
  try {
    handover.successor->meet(handover.peer_card);
    handover.successor->test_path();
  } catch (...) {
    fail(handover, current_error());
  }
}

void Handovers::on_packet(PeerEntry& peer, const Packet& packet) {
  if (packet.header.tag > static_cast<uint64_t>(Step::decline))
    return peer.reject("an unknown step of a handover");
  const auto step = static_cast<Step>(packet.header.tag);
  if (peer.handover == nullptr) {
    if (step == Step::decline) return;
    all_.push_back({peer, Phase::must_decline});
    peer.handover = &all_.back();
  }
  Handover& handover = *peer.handover;
  if (step == Step::decline) {
    if (handover.phase != Phase::must_decline)
      handover.cause = Error(FI_EHOSTUNREACH, "the peer declined; its log says why");
    return conclude_failed(handover);
  }
  if (step == Step::card && !handover.leads && handover.phase == Phase::must_say_willing)
    handover.phase = Phase::awaiting_card;
  if (step == Step::card && handover.phase == Phase::awaiting_card) {
    on_card(handover, packet);
  } else if (step == Step::proceed && !handover.leads && handover.phase == Phase::awaiting_end) {
    return handover.successor->take_over();
  } else if (step != Step::willing && handover.phase != Phase::must_decline) {
    return peer.reject("a step of a handover that is out of turn");
  }
  advance(handover);
}

bool Handovers::link_down(PeerEntry& peer, Link& link) noexcept {
  Handover& handover = *peer.handover;
  if (&link == handover.successor) {
    handover.successor = nullptr;
    fail(handover, link.failure);
    advance(handover);
    return true;
  }
  if (handover.leads && handover.phase == Phase::awaiting_end) handover.successor->take_over();
  if (peer.handover == nullptr) return true;
  end(peer, &link);
  return false;
}

}  // namespace keel::core
