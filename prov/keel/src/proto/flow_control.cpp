#include "proto/fast_path.h"

namespace keel::proto {
namespace {

// The wait before an overdraft, for a receiver that visibly waits for something.
constexpr Nanos kShortPatience = 200 * kMicrosecond;
// The wait before an overdraft, for a receiver that only polls.
constexpr Nanos kLongPatience = 10 * kMillisecond;
constexpr uint8_t kMostDoublings = 8;
// A receiver that makes progress with other peers' messages may still need a late one of this
// peer's. The time doubles with each such overdraft, so that a day of polling brings 16.
constexpr Nanos kPassedOverPatience = kSecond;
constexpr uint8_t kMostPasses = 20;
// So many waiting messages of one peer show that the receiver is the slower of the two.
constexpr uint32_t kShortestBacklog = 16;
// A longer gap between two polls was spent computing.
constexpr Nanos kLongestPollGap = 20 * kMicrosecond;

}  // namespace

void FlowControl::reset(Peer& peer) noexcept {
  set_starved(peer.flow, false);
  const uint32_t backlog = std::exchange(peer.flow, {}).backlog_;
  peer.flow.backlog_ = backlog;
  const Windows& windows = protocols_.windows;
  peer.flow.credit_ = peer.flow.granted_ = {windows.envelopes, windows.payload};
  peer.flow.envelopes_received_ = peer.flow.envelopes_given_ = windows.envelopes;
}

void FlowControl::stop_granting(Peer& peer) noexcept {
  set_starved(peer.flow, false);
  peer.flow.owed_ = {};
}

void FlowControl::set_starved(PeerState& state, bool is_starved) noexcept {
  if (std::exchange(state.is_starved_, is_starved) != is_starved)
    is_starved ? ++starved_peers_ : --starved_peers_;
}

void FlowControl::ask(Peer& peer, CreditCost cost) noexcept {
  if (std::exchange(peer.flow.has_asked_, true)) return;
  peer.flow.must_ask_ = true;
  peer.flow.asks_for_payload_ = peer.flow.has_envelopes(cost);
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
  state.has_asked_ = state.must_ask_ = false;
}

void FlowControl::on_request(Peer& peer, const Packet& packet) noexcept {
  PeerState& state = peer.flow;
  // If the peer has less than we granted, the rest is on its way, and it will ask again.
  if (packet.header.data != state.granted_.envelopes ||
      packet.header.tag != state.granted_.payload || state.is_starved_)
    return;
  set_starved(state, true);
  state.is_starved_of_payload_ = (packet.header.flags & kLacksPayload) != 0;
  state.taken_ = count_taken(peer);
  state.last_poll_ = protocols_.clock.now();
  state.stalled_for_ = state.passed_over_for_ = 0;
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
  state.envelopes_given_ += amount.envelopes;
  state.freed_ = {};
  // Only a packet makes the peer ask again.
  if (!state.owes_credit()) return;
  set_starved(state, false);
  protocols_.mark_busy(peer);
}

void FlowControl::repay_batch(Peer& peer) noexcept {
  grant(peer, peer.flow.freed_);
  // A receive that takes an unexpected message may be the application's last call for a while.
  flush(peer, false);
}

uint8_t FlowControl::note_unexpected(Peer& peer) noexcept {
  ++peer.flow.backlog_;
  ++backlog_;
  return epoch_;
}

void FlowControl::release(Peer& peer, uint8_t epoch) noexcept {
  // If the application goes on with a message that it already had, it was only slow.
  if (std::exchange(is_overdraft_unjudged_, false) && epoch != epoch_)
    doublings_ = std::min<uint8_t>(doublings_ + 2, kMostDoublings);
  if (--peer.flow.backlog_ >= kShortestBacklog) {
    ++taken_from_backlogs_;
  } else {
    peer.flow.passes_ = 0;
  }
  // The application has caught up.
  if (--backlog_ < batch_.envelopes && protocols_.rx.payload_bytes() < batch_.payload)
    doublings_ = 0;
}

FlowControl::Taken FlowControl::count_taken(const Peer& peer) const noexcept {
  return {peer.flow.freed_.envelopes, taken_from_backlogs_,
          static_cast<uint32_t>(protocols_.stats.messages_received - backlog_)};
}

// A receiver makes progress while it works through a backlog. It also does while it takes messages
// as they come, unless it waits for a message that may be this peer's.
bool FlowControl::needs_overdraft(Peer& peer, bool was_asleep) noexcept {
  PeerState& state = peer.flow;
  const Nanos time = protocols_.clock.now();
  const Nanos gap = time - std::exchange(state.last_poll_, time);
  const Nanos polled = was_asleep ? gap : std::min(gap, kLongestPollGap);
  const Taken before = std::exchange(state.taken_, count_taken(peer));
  const bool took_own = state.taken_.own != before.own;
  const bool got_on = took_own || state.taken_.from_backlogs != before.from_backlogs ||
                      (state.taken_.all != before.all && !protocols_.rx.may_await(peer));
  state.stalled_for_ = got_on ? 0 : state.stalled_for_ + polled;
  state.passed_over_for_ = took_own ? 0 : state.passed_over_for_ + polled;

  // Two peers that both send first wait for each other's credit.
  const bool is_waiting = protocols_.rx.is_waiting() || state.has_asked_;
  if (state.stalled_for_ >= std::max(kShortPatience << doublings_, is_waiting ? 0 : kLongPatience))
    return true;
  if (state.passed_over_for_ < kPassedOverPatience << state.passes_) return false;
  state.passes_ = std::min<uint8_t>(state.passes_ + 1, kMostPasses);
  return true;
}

void FlowControl::grant_overdraft(Peer& peer) noexcept {
  log::debug([&] { return protocols_.names.describe(peer) + ": granting an overdraft"; });
  const PeerState& state = peer.flow;
  const Windows& windows = protocols_.windows;
  grant(peer, state.is_starved_of_payload_ ? CreditCost{state.freed_.envelopes, windows.payload}
                                           : CreditCost{windows.envelopes, state.freed_.payload});
  // A faulty peer may have asked though its window was full.
  set_starved(peer.flow, false);
  if (!std::exchange(is_overdraft_unjudged_, true)) epoch_ = (epoch_ + 1) % 8;
  ++protocols_.stats.credit_overdrafts;
}

unsigned FlowControl::flush(Peer& peer, bool was_asleep) noexcept {
  PeerState& state = peer.flow;
  // An application that is away may be merely slow, and must not be flooded meanwhile.
  if (state.is_starved_ && protocols_.poller != Protocols::Poller::async_progress &&
      needs_overdraft(peer, was_asleep))
    grant_overdraft(peer);
  unsigned packets = 0;
  if (state.owes_credit() &&
      peer.try_send(make_header(Kind::credit, state.owed_.payload, state.owed_.envelopes))) {
    state.owed_ = {};
    ++packets;
  }
  PacketHeader request =
      make_header(Kind::credit_request, state.credit_.payload, state.credit_.envelopes);
  request.flags = state.asks_for_payload_ ? kLacksPayload : 0;
  if (state.must_ask_ && peer.try_send(request)) {
    state.must_ask_ = false;
    ++packets;
  }
  return packets;
}

}  // namespace keel::proto
