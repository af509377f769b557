#include "proto/fast_path.h"

namespace keel::proto {
namespace {

// For a receiver that visibly waits for something, and for one that only polls.
constexpr Nanos kShortPatience = 200 * kMicrosecond;
constexpr Nanos kLongPatience = 10 * kMillisecond;
constexpr uint8_t kMostDoublings = 8;
// A longer gap between two polls was spent computing.
constexpr Nanos kLongestPollGap = 20 * kMicrosecond;

}  // namespace

void FlowControl::reset(Peer& peer) noexcept {
  set_starved(peer.flow, false);
  peer.flow = {};
  const Windows& windows = protocols_.windows;
  peer.flow.credit_ = peer.flow.granted_ = {windows.envelopes, windows.payload};
  peer.flow.envelopes_received_ = windows.envelopes;
}

void FlowControl::stop_granting(Peer& peer) noexcept {
  set_starved(peer.flow, false);
  peer.flow.owed_ = {};
}

void FlowControl::set_starved(PeerState& state, bool is_starved) noexcept {
  if (std::exchange(state.is_starved_, is_starved) != is_starved)
    is_starved ? ++starved_peers_ : --starved_peers_;
}

void FlowControl::ask(Peer& peer) noexcept {
  if (std::exchange(peer.flow.has_asked_, true)) return;
  peer.flow.must_ask_ = true;
  ++protocols_.stats.credit_waits;
  protocols_.mark_busy(peer);
}

void FlowControl::on_credit(Peer& peer, const Packet& packet) noexcept {
  PeerState& state = peer.flow;
  const Windows& windows = protocols_.windows;
  if (packet.header.tag > windows.payload - state.credit_.payload ||
      packet.header.data > windows.envelopes - state.credit_.envelopes)
    return peer.reject("more credit than it owed");
  state.credit_.payload += static_cast<uint32_t>(packet.header.tag);
  state.credit_.envelopes += static_cast<uint32_t>(packet.header.data);
  state.envelopes_received_ += packet.header.data;
  if (packet.header.data != 0) state.has_asked_ = state.must_ask_ = false;
}

void FlowControl::on_request(Peer& peer, const Packet& packet) noexcept {
  PeerState& state = peer.flow;
  // If the peer has less than we granted, the rest is on its way, and it will ask again.
  if (packet.header.data != state.granted_.envelopes || state.is_starved_) return;
  set_starved(state, true);
  state.freed_when_polled_ = state.freed_.envelopes;
  state.last_poll_ = protocols_.clock.now();
  state.stalled_for_ = 0;
  protocols_.mark_busy(peer);
}

// A sender never holds more than a window. So an overdraft ends as its messages are consumed.
void FlowControl::grant(Peer& peer, CreditCost amount) noexcept {
  PeerState& state = peer.flow;
  const Windows& windows = protocols_.windows;
  amount.envelopes = std::min(amount.envelopes, windows.envelopes - state.granted_.envelopes);
  amount.payload = std::min(amount.payload, windows.payload - state.granted_.payload);
  for (CreditCost* account : {&state.granted_, &state.owed_}) {
    account->envelopes += amount.envelopes;
    account->payload += amount.payload;
  }
  state.freed_ = {};
  set_starved(state, false);
  if (state.owes_credit()) protocols_.mark_busy(peer);
}

void FlowControl::repay_batch(Peer& peer) noexcept {
  PeerState& state = peer.flow;
  if (peer.link == nullptr && !peer.is_paused()) return reset(peer);
  // The backlog is draining faster than the peer sends.
  if (state.freed_.envelopes > protocols_.windows.envelopes - state.granted_.envelopes)
    state.doublings_ = 0;
  grant(peer, state.freed_);
  // A receive that takes an unexpected message may be the application's last call for a while.
  flush(peer, false);
}

void FlowControl::repay_unexpected(Peer& peer, CreditCost cost, uint8_t epoch) noexcept {
  PeerState& state = peer.flow;
  // If the application goes on with a message that it already had, it was only slow.
  if (std::exchange(state.is_overdraft_unjudged_, false) && epoch != state.epoch())
    state.doublings_ = std::min<uint8_t>(state.doublings_ + 2, kMostDoublings);
  repay(peer, cost);
}

bool FlowControl::has_stalled(Peer& peer, bool was_asleep) noexcept {
  PeerState& state = peer.flow;
  const Nanos time = protocols_.clock.now();
  const Nanos gap = time - std::exchange(state.last_poll_, time);
  state.stalled_for_ += was_asleep ? gap : std::min(gap, kLongestPollGap);
  if (std::exchange(state.freed_when_polled_, state.freed_.envelopes) != state.freed_.envelopes)
    state.stalled_for_ = 0;
  // Two peers that both send first wait for each other's credit.
  const bool is_waiting = protocols_.rx.is_waiting() || state.has_asked_;
  return state.stalled_for_ >=
         std::max(kShortPatience << state.doublings_, is_waiting ? 0 : kLongPatience);
}

unsigned FlowControl::flush(Peer& peer, bool was_asleep) noexcept {
  PeerState& state = peer.flow;
  // An application that is away may be merely slow, and must not be flooded meanwhile.
  if (state.is_starved_ && protocols_.poller != Protocols::Poller::async_progress &&
      has_stalled(peer, was_asleep)) {
    log::debug([&] { return protocols_.names.describe(peer) + ": granting an overdraft"; });
    grant(peer, {protocols_.windows.envelopes, state.freed_.payload});
    ++state.epoch_;
    state.is_overdraft_unjudged_ = true;
    ++protocols_.stats.credit_overdrafts;
  }
  unsigned packets = 0;
  if (state.owes_credit() &&
      peer.try_send(make_header(Kind::credit, state.owed_.payload, state.owed_.envelopes))) {
    state.owed_ = {};
    ++packets;
  }
  if (state.must_ask_ &&
      peer.try_send(make_header(Kind::credit_request, 0, state.credit_.envelopes))) {
    state.must_ask_ = false;
    ++packets;
  }
  return packets;
}

}  // namespace keel::proto
