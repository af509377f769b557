// What both ends share: beginning, control packets and ending.
#include "proto/fast_path.h"

namespace keel::proto {

bool Rendezvous::suits_direct(const IoList& data, size_t size) {
  return data.contiguous() && size >= kSmallestDirect;
}

RendezvousEnd& Rendezvous::begin(Request& request, End::Role role, End::Purpose purpose) noexcept {
  Peer& peer = *request.peer;
  request.unlink();
  End& end = request.begin_rendezvous(role, purpose);
  end.id = ids_.add(end);
  peer.rendezvous.ends_.push_back(end);
  ++peer.rendezvous.counts_[static_cast<size_t>(purpose)];
  if (purpose == End::Purpose::peer_rma) served_.push_back(end);
  if (purpose == End::Purpose::send) protocols_.cancellations.track(request);
  if (purpose == End::Purpose::own_rma || purpose == End::Purpose::receive)
    protocols_.cancellations.track_begun(request);
  if (purpose == End::Purpose::own_rma && protocols_.tx.orders_rma())
    peer.detours |= Peer::kOrderedRma;
  protocols_.await(peer);
  return end;
}

bool Rendezvous::PeerState::awaits_only_matches() const {
  return std::ranges::all_of(ends_, [](const End& end) {
    return end.request.state == State::awaiting_cts && end.purpose != End::Purpose::own_rma &&
           !end.request.is_cancelled();
  });
}

bool Rendezvous::PeerState::all_sends(bool (*predicate)(const Request&)) const {
  return std::ranges::all_of(
      ends_, [&](const End& end) { return !is_live_send(end) || predicate(end.request); });
}

bool Rendezvous::is_send(const Peer& peer, RequestId id) const noexcept {
  const End* end = find(peer, id, End::Role::source);
  return end != nullptr && is_live_send(*end);
}

RendezvousEnd* Rendezvous::find(const Peer& peer, RequestId id, End::Role role) const noexcept {
  End* end = ids_.find(id);
  const bool fits =
      end != nullptr && end->request.peer == &peer && end->role == role && !end->outcome;
  return fits ? end : nullptr;
}

// Only the kernel's copies gain from huge pages, and a device keeps the old ones pinned.
void Rendezvous::note_use(const End& end) const noexcept {
  const IoList& data = end.request.data;
  const Link* link = end.request.peer->link;
  const size_t size = end.role == End::Role::sink ? end.size : data.size();
  if (size >= memory::HugePages::kSmallestUse && data.contiguous() && link != nullptr &&
      link->caps.direct_read && !link->caps.keeps_pages && protocols_.huge_pages != nullptr)
    protocols_.huge_pages->note_use(Range::of(data.front(), size));
}

// Sets the outcome, after which the buffer is the application's again. The partner may have yet to
// hear the outcome.
void Rendezvous::conclude(End& end, Status status) noexcept {
  KEEL_ASSERT(!end.outcome && !end.is_in_flight);
  Request& request = end.request;
  end.outcome = status;
  end.in_served.unlink();
  end.in_checked.unlink();
  end.in_stealable.unlink();
  if (end.rkey) request.peer->link->direct->release_rkey(std::exchange(end.rkey, {}));
  if (association::Rails* rails = request.peer->rails()) {
    if (end.role == End::Role::source) rails->withdraw(static_cast<uint64_t>(end.id));
    if (end.role == End::Role::sink && end.partner)
      rails->forget(static_cast<uint64_t>(*end.partner));
  }
  if (status == Status::ok) note_use(end);
  if (end.purpose != End::Purpose::peer_rma) {
    if (status != Status::ok) request.extras().failure = status_error(status);
    if (status != Status::ok) OneSidedRma::forget_lapsed_keys(*request.peer);
  } else if (status != Status::ok) {
    // A failed RMA is reported at its initiator, and not at its target.
    request.entry.flags = 0;
  } else if (end.role == End::Role::sink) {
    protocols_.completions.report_early(request);
    Rma::count_writes(end.regions);
  }
  end.regions = {};
}

void Rendezvous::finish(End& end) noexcept {
  KEEL_ASSERT(!end.rkey);
  Request& request = end.request;
  Peer& peer = *request.peer;
  --peer.rendezvous.counts_[static_cast<size_t>(end.purpose)];
  peer.note_end_of_rma();
  ids_.remove(end.id);
  const bool was_fetch = end.purpose == End::Purpose::fetch;
  request.end_rendezvous();
  was_fetch ? protocols_.linger.fetched(request) : protocols_.completions.complete(request);
}

// Sends the packet that the state calls for, now or when the link has room.
void Rendezvous::send_soon(End& end, State state) noexcept {
  Request& request = end.request;
  Peer& peer = *request.peer;
  request.unlink();
  request.enter(state);
  if (!peer.rendezvous.has_pending() && peer.is_ready() && send_control(end)) return;
  peer.rendezvous.pending_.push_back(request);
  protocols_.mark_busy(peer);
  // The application need not wait for a peer that is not reading.
  if (end.outcome) protocols_.completions.report_early(request);
}

// Fails the transfer at this end, and tells the partner.
void Rendezvous::end_early(End& end, Status status) noexcept {
  conclude(end, status);
  send_soon(end, end.role == End::Role::sink ? State::must_send_fin : State::must_send_written);
}

bool Rendezvous::send_last(End& end, Kind kind) noexcept {
  Peer& peer = *end.request.peer;
  if (peer.reserve(0) == nullptr) return false;
  peer.link->direct->return_rkey(std::exchange(end.partner_key, {}));
  const Status status =
      end.outcome.value_or(end.request.is_abandoned() ? Status::abandoned : Status::ok);
  peer.commit(with_status(make_header(kind, *end.partner, end.digest), status), 0);
  return true;
}

// If the packet goes, the request leaves the pending queue, and may be gone.
bool Rendezvous::send_control(End& end) noexcept {
  switch (end.request.state) {
    case State::must_send_rts:
      return send_rts(end);
    case State::must_send_cts:
      return send_cts(end);
    case State::must_send_written:
      if (!send_last(end, Kind::written)) return false;
      sent_written(end);
      return true;
    default:
      KEEL_ASSERT(end.request.state == State::must_send_fin);
      if (!send_last(end, Kind::fin)) return false;
      finish(end);
      return true;
  }
}

unsigned Rendezvous::flush_pending(Peer& peer) noexcept {
  RequestQueue& pending = peer.rendezvous.pending_;
  unsigned packets = 0;
  while (!pending.empty() && send_control(pending.front().rendezvous())) ++packets;
  return packets;
}

// Sends the first packet of an operation of ours. An RMA's ranges follow `head`.
bool Rendezvous::send_opening(End& end, Kind kind, const void* head, size_t size) noexcept {
  Peer& peer = *end.request.peer;
  PacketHeader header = end.request.header;
  header.kind = static_cast<uint8_t>(kind);
  if (kind == Kind::rts) header.length = end.digest;
  if (end.is_pulled) header.flags |= kPulls;
  if (end.has_failed_check) header.flags |= kRedone;
  const size_t ranges = kind == Kind::rts ? 0 : header.length * sizeof(TargetRange);
  std::byte* payload = peer.reserve(size + ranges);
  if (payload == nullptr) return false;
  std::memcpy(payload, head, size);
  std::memcpy(payload + size, end.ranges, ranges);
  peer.commit(header, size + ranges);
  return true;
}

Attempt Rendezvous::start_rma(Request& request) {
  if (request.peer->rendezvous.how_many(End::Purpose::own_rma) == protocols_.windows.requests)
    return Attempt::no_room;
  reserve();
  const bool writes = request.kind() == Kind::write;
  if (!writes) request.data = request.rma().result;
  // `begin` overwrites the arguments, which share a union with the end.
  TargetRange ranges[kMostRanges];
  std::copy_n(request.rma().ranges, request.header.length, ranges);
  End& end = begin(request, writes ? End::Role::source : End::Role::sink, End::Purpose::own_rma);
  std::copy_n(ranges, request.header.length, end.ranges);
  writes ? announce(end) : begin_read(end);
  return Attempt::started;
}

bool Rendezvous::admits_rma(const Peer& peer) const noexcept {
  // Twice the window, since our device may still hold some RMAs that are over for the peer.
  return peer.rendezvous.how_many(End::Purpose::peer_rma) < 2 * protocols_.windows.requests;
}

void Rendezvous::direct_finished(Request& request, bool is_whole) noexcept {
  End& end = request.rendezvous();
  KEEL_ASSERT(end.is_in_flight);
  end.is_in_flight = false;
  if (!is_whole) {
    end.forget_remote();
    redo(end);
  } else if (end.role == End::Role::sink) {
    end.to_read = {};
    advance(end);
  } else if (request.state == State::awaiting_device) {
    sent_everything(end);
  } else if (end.early_fin) {
    conclude(end, *end.early_fin);
    finish(end);
  }
}

bool Rendezvous::revoke(const memory::Region& region, bool insists) noexcept {
  bool is_clear = true;
  for (auto each = served_.begin(); each != served_.end();) {
    End& end = *each++;
    Peer& peer = *end.request.peer;
    if (std::ranges::find(end.regions, &region) == end.regions.end()) continue;
    if (end.is_in_flight || (end.rkey && !peer.link->direct->recall(end.rkey) &&
                             !peer.link->direct->was_written(end.rkey))) {
      is_clear = false;
      if (insists) peer.link->cut({FI_ETIMEDOUT, "a region was closed under a stalled transfer"});
      continue;
    }
    end_early(end, Status::region_closed);
  }
  return is_clear;
}

void Rendezvous::begin_close(Peer& peer, bool spares_sends) noexcept {
  for (End& end : peer.rendezvous.ends_) {
    end.in_stealable.unlink();
    // Ends that owe the peer nothing wait for `fail_all`, since the peer may hold their keys.
    if (end.outcome ||
        (end.request.state == State::must_send_written && !end.request.is_abandoned()) ||
        (spares_sends && is_live_send(end)))
      continue;
    end.request.unlink();
  }
}

void Rendezvous::fail_all(Peer& peer, const Error& cause) noexcept {
  PeerState& state = peer.rendezvous;
  while (state.is_active()) {
    End& end = state.ends_.front();
    end.is_in_flight = false;
    if (!end.outcome) {
      // An initiator that closes need not say first that it has had its bytes.
      const bool has_succeeded = is_served_read(end) && peer.fate == Fate::closed;
      conclude(end, has_succeeded ? Status::ok : Status::region_closed);
      if (!has_succeeded) end.request.extras().failure = cause;
    }
    finish(end);
  }
  state.early_sink_.reset();
  state.takes_early_ = false;
  state.in_watched_.unlink();
}

}  // namespace keel::proto
