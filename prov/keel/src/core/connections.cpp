#include "core/connections.h"

#include <atomic>

namespace keel::core {
namespace {

// A client may start before its server.
constexpr Nanos kServicePatience = 10 * kSecond;
constexpr Nanos kRetryInterval = 20 * kMillisecond;
// A check may cost a few system calls.
constexpr size_t kLeastChecksPerTurn = 16;
// With a turn at each clock tick of 4 ms, this many make a round in kCheckInterval.
constexpr size_t kMostTurnsPerRound = 50;

void add_reason(std::string& reasons, std::string_view reason) {
  reasons.append(reasons.empty() ? "" : ", and ").append(reason);
}

}  // namespace

void Connections::open_link(PeerEntry& peer) {
  const Address address = peer.address;
  if (address.id != 0 && address.has(Address::kKeyed) != self_.has(Address::kKeyed))
    throw Error(FI_EKEYREJECTED, "only one of the two endpoints has an auth_key");
  std::string reasons = peer.passed_over ? peer.passed_over.text() : "";
  int code = FI_EHOSTUNREACH;
  if (peer.first_transport == 0) peer.evidence.reset();
  for (size_t index = peer.first_transport; index < transports_.size(); ++index) {
    const TransportSlot& slot = transports_[index];
    if (const std::string obstacle = slot.obstacle(address); !obstacle.empty()) {
      add_reason(reasons, obstacle);
      continue;
    }
    try {
      Link& link = slot.transport->connect(address);
      link.why_chosen = std::move(reasons);
      return attach(peer, index, link);
    } catch (const Unreachable& error) {
      // A peer that has gone may have left us a link, with messages in it.
      if (peer.link != nullptr) return;
      add_reason(reasons, error.what());
      code = error.code();
      peer.evidence = error.fate;
    }
  }
  throw Error(code, reasons);
}

void Connections::connect(PeerEntry& peer) noexcept {
  const Nanos time = protocols_.clock.coarse_now();
  if (peer.link != nullptr || peer.failure || time < peer.next_try) return;
  if (!peer.service_deadline) peer.service_deadline = time + kServicePatience;
  if (self_.has(Address::kNamed) && peer.address.id == 0 &&
      peer.address.service_key() == self_.service_key())
    peers_.identify(peer, self_);
  try {
    open_link(peer);
  } catch (...) {
    if (peer.link == nullptr)
      connect_failed(peer, current_error(), peer.evidence.value_or(Fate::failed));
  }
}

void Connections::attach(PeerEntry& peer, size_t slot, Link& link) noexcept {
  log::debug([&] { return peers_.describe(peer) + ": has a link"; });
  Transport* transport = transports_[slot].transport.get();
  link.owner = &peer;
  peer.transport = static_cast<uint8_t>(slot);
  peer.is_inlined = transport == inlined_transport;
  if (!peer.is_inlined && std::ranges::find(polled_, transport) == polled_.end()) {
    polled_.push_back(transport);
    protocols_.glances = 0;
  }
  protocols_.attach(peer, link);
}

bool Connections::adopt(Transport& transport, Link& link) noexcept {
  PeerEntry& peer = *peers_.find(link.remote);
  if (peer.failure) return false;
  size_t index = 0;
  while (transports_[index].transport.get() != &transport) ++index;
  attach(peer, index, link);
  try {
    for (const TransportSlot& slot : std::span(transports_).first(index)) {
      const std::string obstacle = slot.obstacle(link.remote);
      add_reason(link.why_chosen, !obstacle.empty()
                                      ? obstacle
                                      : format("the peer could not use %s", slot.driver->title()));
    }
  } catch (const std::bad_alloc&) {
    // The link works without its explanation.
  }
  return true;
}

// A device that goes unused makes a job many times slower, so the user hears of it, once.
void Connections::link_ready(PeerEntry& peer) noexcept {
  protocols_.link_ready(peer);
  static std::atomic<bool> has_told{false};
  for (const TransportSlot& slot : std::span(transports_).first(peer.transport))
    if (slot.driver->has_device() && !has_told.exchange(true))
      log::tell_user(Error::formatted(FI_EOTHER, "falling back from %s to %s, which is slower: %s",
                                      slot.driver->title(),
                                      transports_[peer.transport].driver->title(),
                                      peer.link->why_chosen.c_str())
                         .what());
}

// For a link that never came up. Returns whether a later transport will be tried.
bool Connections::pass_over(PeerEntry& peer, const Error& cause) noexcept {
  const auto is_left = [&](const TransportSlot& slot) {
    return slot.transport && slot.transport->obstacle(peer.address).empty();
  };
  if (cause.code() != FI_EHOSTUNREACH ||
      std::ranges::none_of(std::span(transports_).subspan(peer.transport + 1), is_left))
    return false;
  peer.first_transport = peer.transport + 1;
  peer.passed_over = cause;
  protocols_.detach(peer);
  return true;
}

// Nothing has been sent to the peer, so another attempt loses nothing.
void Connections::connect_failed(PeerEntry& peer, const Error& cause, Fate fate) noexcept {
  const Nanos time = protocols_.clock.coarse_now();
  const bool awaits_service = peer.address.id == 0 && cause.code() == FI_ECONNREFUSED &&
                              time < peer.service_deadline.value_or(0);
  if (!awaits_service && !is_shortage(cause)) return give_up(peer, cause, fate);
  log::debug([&] { return peers_.describe(peer) + ": will be tried again: " + cause.what(); });
  if (peer.link != nullptr) protocols_.detach(peer);
  peer.next_try = time + kRetryInterval;
  if (!awaits_service) note_shortage(peer, cause);
}

// The peer is not given up, so a later operation tries afresh.
void Connections::note_shortage(PeerEntry& peer, const Error& cause) noexcept {
  ++protocols_.stats.shortage_retries;
  peer.shortage_cause = cause;
  const bool is_receiving = peer.link != nullptr && peer.link->is_receiving;
  if (!peer.shortage.note_failure(protocols_.clock.coarse_now()) ||
      !(peer.tx.has_unsent() || (peer.rx.is_named() && !is_receiving)))
    return;
  const Error error = take_lasting_shortage(peer);
  protocols_.tx.fail_unsent(peer, error);
  if (!is_receiving) protocols_.rx.fail_receives_from(peer, error);
}

Error Connections::take_lasting_shortage(PeerEntry& peer) noexcept {
  if (peer.is_ready() || !peer.shortage.has_lasted(protocols_.clock.coarse_now())) return {};
  peer.shortage.reset();
  Error error = lasting_shortage(peer.shortage_cause);
  log::warn([&] { return peers_.describe(peer) + ": " + error.what(); });
  log::tell_user(error.what());
  return error;
}

void Connections::link_down(Link& link) noexcept {
  PeerEntry& peer = *static_cast<PeerEntry*>(link.owner);
  KEEL_ASSERT(peer.link == &link);
  // Even if the peer has closed since, because it may have sent on a new link before that.
  if (peer.disconnect.is_agreed() && peer.is_quiet()) {
    log::info([&] { return peers_.describe(peer) + ": the link was released"; });
    ++protocols_.stats.links_released;
    protocols_.detach(peer);
    peer.was_removed = false;
    // The next check connects again if an operation waits for that.
    return;
  }
  const Fate fate = link.fate == Fate::unknown ? peer.evidence.value_or(link.fate) : link.fate;
  if (link.is_receiving || !peer.is_quiet()) return give_up(peer, link.failure, fate);
  // The last transport's failure alone would hide why the faster ones were not used.
  const Error cause = link.why_chosen.empty() || is_shortage(link.failure)
                          ? link.failure
                          : Error::formatted(link.failure.code(), "%s, and %s",
                                             link.why_chosen.c_str(), link.failure.what());
  if (!pass_over(peer, cause)) connect_failed(peer, cause, fate);
}

void Connections::give_up(PeerEntry& peer, const Error& cause, Fate fate) noexcept {
  ++protocols_.stats.peers_lost;
  // A peer that closes when nothing is sent to it is the normal end of a job.
  const bool matters = peer.tx.has_unsent() || !peer.is_quiet() ||
                       (fate == Fate::failed && (peer.is_awaited() || peer.link == nullptr));
  log::write(matters ? log::Level::warn : log::Level::info,
             [&] { return peers_.describe(peer) + ": " + cause.what(); });
  peers_.retire(peer);
  protocols_.give_up(peer, cause,
                     fate == Fate::unknown && peer.tx.has_unsent() ? Fate::failed : fate);
}

// A correct program may name a peer that has closed in a receive, but does not send to it.
void Connections::sent_in_vain(PeerEntry& peer) noexcept {
  if (peer.fate != Fate::unknown) return;
  peer.fate = Fate::failed;
  protocols_.rx.fail_receives_from(peer, peer.failure);
}

void Connections::check(PeerEntry& peer, Nanos time) noexcept {
  const bool is_awaited = peer.is_awaited();
  const bool is_long_awaited = std::exchange(peer.was_awaited, is_awaited) && is_awaited;
  if (peer.link != nullptr) {
    peer.link->check_liveness(time, is_long_awaited);
    if (const Error cause = peer.link->shortage()) note_shortage(peer, cause);
    if (peer.is_ready()) peer.shortage.reset();
    proto::Disconnect::check(peer, peer.was_removed && peers_.index_of(peer) == FI_ADDR_NOTAVAIL);
  } else if (peer.tx.has_unsent() || (is_long_awaited && peer.address.id != 0)) {
    // Only a link can tell a receive that the peer it names has died.
    connect(peer);
  } else {
    peers_.destroy_if_unused(peer);
  }
}

size_t Connections::checks_per_turn() const noexcept {
  return std::max(kLeastChecksPerTurn, peers_.size() / kMostTurnsPerRound);
}

void Connections::check_some(Nanos time) noexcept {
  auto& peers = peers_.all();
  for (size_t left = checks_per_turn(); left != 0 && !peers.empty(); --left) {
    PeerEntry& peer = peers.front();
    if (time < peer.next_check) return;
    peer.next_check = time + kCheckInterval;
    move_to(peers, peer);
    check(peer, time);
  }
}

Nanos Connections::time_between_checks() const noexcept {
  const size_t turns = (peers_.size() + checks_per_turn() - 1) / checks_per_turn();
  return kCheckInterval / static_cast<Nanos>(std::max<size_t>(turns, 1));
}

}  // namespace keel::core
