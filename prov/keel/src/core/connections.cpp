#include "core/connections.h"

#include <atomic>

namespace keel::core {
namespace {

// A client may start before its server.
constexpr Nanos kServicePatience = 10 * kSecond;
constexpr Nanos kRetryInterval = 20 * kMillisecond;
// While links are scarce. It doubles up to 11 minutes.
constexpr Nanos kWatchInterval = 10 * kSecond;
constexpr uint8_t kMostWatchDoublings = 6;
// A check may cost a few system calls.
constexpr size_t kLeastChecksPerTurn = 16;
// With a turn at each clock tick of 4 ms, this many make a round in kCheckInterval.
constexpr size_t kMostTurnsPerRound = 50;

void add_reason(std::string& reasons, std::string_view reason) {
  reasons.append(reasons.empty() ? "" : ", and ").append(reason);
}

void start_afresh(PeerEntry& peer) {
  peer.first_transport = 0;
  peer.passed_over = {};
}

// Whether a failed call may be the network's fault. Once one transport has found no way, a refusal
// by the next may be a firewall's, and so does not show that the peer has gone.
bool may_mend(const PeerEntry& peer, const Error& cause, Fate fate) {
  const bool has_found_no_way = peer.passed_over.code() == FI_EHOSTUNREACH;
  if (cause.code() == FI_ECONNREFUSED)
    return has_found_no_way && peer.address.id != 0 && fate == Fate::unknown;
  return cause.code() == FI_EHOSTUNREACH && (peer.link != nullptr || has_found_no_way);
}

}  // namespace

void Connections::survey_transports() noexcept {
  budget_.quota = nullptr;
  handovers_.transport = nullptr;
  for (size_t index = 0; index < transports_.size(); ++index) {
    Transport* transport = transports_[index].transport.get();
    if (transport == nullptr) continue;
    if (transport->quota() != nullptr) budget_.quota = transport->quota();
    if (!transport->takes_introductions()) continue;
    handovers_.transport = transport;
    introduced_slot_ = index;
  }
}

void Connections::open_link(PeerEntry& peer, bool has_waited) {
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
    const LinkQuota* quota = slot.transport->quota();
    if (quota != nullptr && !has_waited && !budget_.has_room()) return budget_.wait(peer);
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
    } catch (const Error& error) {
      // The transport has found that its limit is lower than it thought.
      if (quota == nullptr || !is_shortage(error) || quota->may_call()) throw;
      return budget_.wait(peer);
    }
  }
  throw Error(code, reasons);
}

void Connections::connect(PeerEntry& peer) noexcept {
  if (peer.link != nullptr || peer.failure || LinkBudget::is_waiting(peer) ||
      protocols_.clock.coarse_now() < peer.next_try)
    return;
  const bool was_pressed = budget_.is_pressed();
  call(peer, false);
  // Those behind the first can wait for the next tick, which spares each a look at every link.
  if (!was_pressed && budget_.is_pressed()) share_out_room();
}

bool Connections::revive_if_due(PeerEntry& peer) noexcept {
  if (!peer.failure || !(peer.is_service || peer.was_removed) || protocols_.is_closing())
    return false;
  protocols_.revive(peer);
  if (peer.is_service) PeerTable::forget_id(peer);
  peer.last_fate = peer.fate;
  // An address that has been inserted anew is as good as new.
  if (std::exchange(peer.was_removed, false)) {
    peer.last_fate.reset();
    peer.service_deadline.reset();
    peer.has_awaited_service = false;
  }
  start_afresh(peer);
  return true;
}

// A successor's call waits until the old link has ended, and delivered all that it holds.
Link* Connections::link_to(const Address& remote) {
  if (PeerEntry* old = protocols_.is_closing() ? nullptr : peers_.predecessor_of(remote)) {
    if (old->link == nullptr) {
      if (old->is_paused())
        give_up(*old, {FI_ECONNRESET, "another endpoint has the peer's address now"}, Fate::failed);
      PeerTable::forget_id(*old);
    } else if (old->link->give_way()) {
      old->link->is_retiring = true;
      return old->link;
    }
  }
  PeerEntry& peer = peers_.of(remote);
  if (revive_if_due(peer)) peers_.identify(peer, remote);
  return peer.link;
}

void Connections::share_out_room() noexcept {
  if (std::exchange(is_sharing_out_, true)) return;
  const Handovers::Waiting handovers = handovers_.advance();
  while (PeerEntry* peer = budget_.next_to_call()) call(*peer, true);
  budget_.make_room(handovers.leaders, handovers.followers);
  is_sharing_out_ = false;
}

void Connections::call(PeerEntry& peer, bool has_waited) noexcept {
  const Nanos time = protocols_.clock.coarse_now();
  if (std::exchange(peer.is_unreachable, false)) {
    peer.last_obstacle = {};
    peer.owes_error = false;
  }
  if (!peer.service_deadline) peer.service_deadline = time + kServicePatience;
  // The service may have restarted since we had a link.
  if (peer.is_service && !peer.is_paused()) PeerTable::forget_id(peer);
  if (self_.has(Address::kNamed) && peer.address.id == 0 &&
      peer.address.service_key() == self_.service_key())
    peers_.identify(peer, self_);
  try {
    open_link(peer, has_waited);
  } catch (...) {
    if (peer.link == nullptr)
      connect_failed(peer, current_error(), peer.evidence.value_or(Fate::failed));
  }
}

void Connections::start_polling(Transport& transport) noexcept {
  if (std::ranges::find(polled_, &transport) != polled_.end()) return;
  polled_.push_back(&transport);
  protocols_.glances = 0;
}

void Connections::attach(PeerEntry& peer, size_t slot, Link& link) noexcept {
  log::debug([&] { return peers_.describe(peer) + ": has a link"; });
  Transport* transport = transports_[slot].transport.get();
  LinkBudget::forget(peer);
  link.owner = &peer;
  peer.heard_at = proto::Rx::second_of(protocols_.clock.coarse_now());
  peer.is_unreachable = peer.owes_error = false;
  peer.transport = static_cast<uint8_t>(slot);
  peer.is_inlined = transport == inlined_transport;
  if (!peer.is_inlined) start_polling(*transport);
  protocols_.attach(peer, link);
  if (link.state == Link::State::ready) link_ready(link);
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

void Connections::link_ready(Link& link) noexcept {
  PeerEntry& peer = *static_cast<PeerEntry*>(link.owner);
  if (&link != peer.link) return finish_handover(peer, link);
  if (handovers_.transport != nullptr && peer.transport > introduced_slot_)
    return begin_handover(peer);
  use_link(peer);
}

void Connections::begin_handover(PeerEntry& peer) noexcept {
  start_polling(*handovers_.transport);
  try {
    handovers_.begin(peer);
    protocols_.await(peer);
  } catch (const std::bad_alloc&) {
    handover_failed(peer, Error(FI_ENOMEM));
  }
}

void Connections::on_handover(proto::Peer& peer, const Packet& packet) {
  handovers_.on_packet(entry_of(peer), packet);
}

void Connections::finish_handover(PeerEntry& peer, Link& successor) noexcept {
  ++protocols_.stats.links_handed_over;
  successor.why_chosen = std::move(peer.link->why_chosen);
  handovers_.end(peer, &successor);
  peer.link = nullptr;
  attach(peer, introduced_slot_, successor);
}

void Connections::handover_failed(PeerEntry& peer, const Error& cause) noexcept {
  if (!cause) return;
  const char* title = transports_[introduced_slot_].driver->title();
  const Error reason =
      Error::formatted(FI_EHOSTUNREACH, "the handover to %s failed: %s", title, cause.what());
  log::info([&] { return peers_.describe(peer) + ": " + reason.what(); });
  if (transports_[peer.transport].driver->only_introduces()) return peer.link->abort(reason);
  try {
    add_reason(peer.link->why_chosen, reason.what());
  } catch (const std::bad_alloc&) {
    // The link works without its explanation.
  }
  if (peer.link->state == Link::State::ready) use_link(peer);
}

// A device that goes unused makes a job many times slower, so the user hears of it, once.
void Connections::use_link(PeerEntry& peer) noexcept {
  protocols_.link_ready(peer);
  peer.has_refused = peer.was_reported = false;
  peer.last_fate.reset();
  // A service that has been there once is not waited for again.
  peer.service_deadline = 0;
  if (peer.link->caps.can_suspend) budget_.opened(peer);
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
  // A service may lack this transport, or not be there yet. One that is starting could be found at
  // a slower transport by chance, so those are tried only at first and at last.
  const bool may_lack_it =
      cause.code() == FI_ECONNREFUSED && peer.address.id == 0 &&
      (!peer.has_awaited_service || protocols_.clock.coarse_now() >= peer.service_deadline);
  if ((cause.code() != FI_EHOSTUNREACH && !may_lack_it) ||
      std::ranges::none_of(std::span(transports_).subspan(peer.transport + 1), is_left))
    return false;
  peer.first_transport = peer.transport + 1;
  peer.passed_over = cause;
  drop_attempt(peer);
  if (may_lack_it) connect(peer);
  return true;
}

void Connections::drop_attempt(PeerEntry& peer) noexcept {
  peer.link = nullptr;
  if (!peer.is_paused()) protocols_.detach(peer);
}

// Nothing is half done, and the network may mend. So the peer is not given up.
void Connections::fail_for_now(PeerEntry& peer, const Error& cause) noexcept {
  ++protocols_.stats.peers_lost;
  log::warn([&] { return peers_.describe(peer) + ": " + cause.what(); });
  report_what_is_lost(peer, cause);
  drop_attempt(peer);
  start_afresh(peer);
  peer.last_obstacle = cause;
  peer.is_unreachable = true;
  peer.owes_error = std::exchange(peer.has_refused, false);
  // A refusal may yet mean that the peer has closed, and then a receive that names it is no
  // mistake.
  const bool was_refused = cause.code() == FI_ECONNREFUSED;
  if (was_refused && (peer.owes_error || peer.tx.has_unsent())) peer.last_fate = Fate::failed;
  protocols_.tx.fail_unsent(peer, cause);
  if (!was_refused || peer.last_fate == Fate::failed) protocols_.rx.fail_receives_from(peer, cause);
}

// Nothing has been sent to the peer, so another attempt loses nothing.
void Connections::connect_failed(PeerEntry& peer, const Error& cause, Fate fate) noexcept {
  const Nanos time = protocols_.clock.coarse_now();
  const bool awaits_service = peer.address.id == 0 && cause.code() == FI_ECONNREFUSED &&
                              time < peer.service_deadline.value_or(0);
  if (may_mend(peer, cause, fate) && peer.is_quiet() &&
      peer.tx.all_unsent([](const proto::Request& request) { return request.sent == 0; }))
    return fail_for_now(peer, cause);
  if (!awaits_service && !is_shortage(cause)) return give_up(peer, cause, fate);
  log::debug([&] { return peers_.describe(peer) + ": will be tried again: " + cause.what(); });
  if (peer.link != nullptr) drop_attempt(peer);
  peer.next_try = time + kRetryInterval;
  if (!awaits_service) return note_shortage(peer, cause);
  peer.has_awaited_service = true;
  if (peer.passed_over.code() == FI_ECONNREFUSED) start_afresh(peer);
}

// The peer is not given up, so a later operation tries afresh.
void Connections::note_shortage(PeerEntry& peer, const Error& cause) noexcept {
  ++protocols_.stats.shortage_retries;
  peer.last_obstacle = cause;
  const bool is_receiving = peer.link != nullptr && peer.link->is_receiving;
  if (!peer.shortage.note_failure(protocols_.clock.coarse_now()) ||
      !(peer.tx.has_unsent() || peer.is_paused() || (peer.rx.is_named() && !is_receiving)))
    return;
  const Error error = take_lasting_shortage(peer);
  // Between two links, a message may be half sent, and so can only wait.
  if (peer.is_paused()) return;
  protocols_.tx.fail_unsent(peer, error);
  if (!is_receiving) protocols_.rx.fail_receives_from(peer, error);
}

Error Connections::take_lasting_shortage(PeerEntry& peer) noexcept {
  if (peer.is_ready() || !peer.shortage.has_lasted(protocols_.clock.coarse_now())) return {};
  peer.shortage.reset();
  Error error = lasting_shortage(peer.last_obstacle);
  log::warn([&] { return peers_.describe(peer) + ": " + error.what(); });
  log::tell_user(error.what());
  return error;
}

void Connections::link_down(Link& link) noexcept {
  if (link.owner == nullptr) return;
  PeerEntry& peer = *static_cast<PeerEntry*>(link.owner);
  if (peer.handover != nullptr && handovers_.link_down(peer, link)) return;
  KEEL_ASSERT(peer.link == &link);
  LinkBudget::forget(peer);
  peers_.note_maybe_unused(peer);
  if (peer.suspension.is_agreed()) {
    // A peer that has closed since is found out by the next call.
    peer.next_watch = 0;
    return protocols_.suspension.finish(peer);
  }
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
  if (link.is_receiving || !(peer.is_quiet() || peer.is_paused()))
    return give_up(peer, link.failure, fate);
  // The last transport's failure alone would hide why the faster ones were not used.
  const Error cause = link.why_chosen.empty() || is_shortage(link.failure)
                          ? link.failure
                          : Error::formatted(link.failure.code(), "%s, and %s",
                                             link.why_chosen.c_str(), link.failure.what());
  if (!pass_over(peer, cause)) connect_failed(peer, cause, fate);
}

// An endpoint that closes has no completion to say it with. A link may seem to hold packets for a
// moment after they have arrived, and a peer that just exits is no news.
void Connections::report_what_is_lost(PeerEntry& peer, const Error& cause) const noexcept {
  constexpr Nanos kUsualFlush = 250 * kMillisecond;
  if (!closing_since) return;
  const size_t sends =
      peer.linger.is_lingering() ? peer.tx.unsent_count() + peer.rendezvous.send_count() : 0;
  const bool has_packets = peer.link != nullptr && peer.link->arrived() < peer.link->sent() &&
                           protocols_.clock.coarse_now() - *closing_since > kUsualFlush;
  // The unfinished operations that the close has dropped are no news either.
  if (sends == 0 && !has_packets) return void(peer.was_reported = true);
  peer.was_reported = false;
  peers_.report_loss(peer, cause, sends, has_packets);
}

void Connections::give_up(PeerEntry& peer, const Error& cause, Fate fate) noexcept {
  ++protocols_.stats.peers_lost;
  // A peer that closes when nothing is sent to it is the normal end of a job.
  const bool matters = peer.tx.has_unsent() || !peer.is_quiet() ||
                       (fate == Fate::failed && (peer.is_awaited() || peer.link == nullptr));
  log::write(matters ? log::Level::warn : log::Level::info,
             [&] { return peers_.describe(peer) + ": " + cause.what(); });
  if (fate != Fate::closed) report_what_is_lost(peer, cause);
  LinkBudget::forget(peer);
  // An inject that is being retried must get this error, and not revive the peer.
  peer.last_obstacle = cause;
  peer.owes_error = std::exchange(peer.has_refused, false);
  if (fate == Fate::unknown && peer.tx.has_unsent()) fate = Fate::failed;
  // A call that fails says nothing new of a peer that had gone before.
  protocols_.give_up(peer, cause, peer.last_fate.value_or(fate));
}

// A correct program may name a peer that has closed in a receive, but does not send to it.
void Connections::sent_in_vain(PeerEntry& peer) noexcept {
  if (peer.fate != Fate::unknown) return;
  peer.fate = Fate::failed;
  protocols_.rx.fail_receives_from(peer, peer.failure);
}

bool Connections::may_watch(PeerEntry& peer, Nanos time) noexcept {
  const bool may_have_closed = peer.is_unreachable &&
                               peer.last_obstacle.code() == FI_ECONNREFUSED &&
                               peer.last_fate != Fate::failed;
  if (!peer.is_paused() && !may_have_closed && budget_.has_room()) return true;
  if (peer.next_watch == 0) peer.next_watch = time + (kWatchInterval << peer.watch_doublings);
  if (time < peer.next_watch) return false;
  peer.next_watch = 0;
  peer.watch_doublings = std::min<uint8_t>(peer.watch_doublings + 1, kMostWatchDoublings);
  return true;
}

void Connections::check(PeerEntry& peer, Nanos time) noexcept {
  const bool is_awaited = peer.is_awaited();
  const bool is_long_awaited = std::exchange(peer.was_awaited, is_awaited) && is_awaited;
  const auto is_unwanted = [&] {
    return peer.was_removed && peers_.index_of(peer) == FI_ADDR_NOTAVAIL;
  };
  if (!is_awaited && !peer.was_removed) peer.watch_doublings = 0;
  if (peer.link != nullptr) {
    peer.link->check_liveness(time, is_long_awaited || peer.disconnect.holds_back());
    if (const Error cause = peer.link->shortage()) note_shortage(peer, cause);
    if (peer.is_ready()) peer.shortage.reset();
    const uint64_t progress = peer.link->progress();
    if (std::exchange(peer.progress, progress) != progress || !peer.holds_us_up())
      peer.heard_at = proto::Rx::second_of(time);
    budget_.look_at(peer, time);
    proto::Disconnect::check(peer, is_unwanted());
  } else if (peer.tx.has_unsent() || (peer.is_paused() && proto::Protocols::is_busy(peer))) {
    connect(peer);
  } else if ((is_long_awaited && peer.address.id != 0) ||
             (peer.is_paused() && peers_.index_of(peer) == FI_ADDR_NOTAVAIL)) {
    // Only a link can tell a receive that the peer it names has died, or release a peer's state.
    if (may_watch(peer, time)) connect(peer);
  } else {
    peers_.destroy_if_unused(peer);
  }
}

size_t Connections::checks_per_turn() const noexcept {
  return std::max(kLeastChecksPerTurn, peers_.size() / kMostTurnsPerRound);
}

void Connections::check_some(Nanos time) noexcept {
  peers_.destroy_newly_unused();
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
