#include "proto/one_sided.h"

#include "proto/fast_path.h"

namespace keel::proto {
namespace {

const IoList& buffer_of(Request& request) {
  return request.kind() == Kind::write ? request.data : request.rma().result;
}

}  // namespace

// A device checks no key for an empty range, and cannot report CQ data.
bool OneSidedRma::suits(Request& request) const {
  const auto& lapsed = request.peer->one_sided.lapsed_keys_;
  return (!lapsed || !lapsed->contains(request.rma().ranges[0].key)) &&
         request.kind() != Kind::atomic && request.header.length == 1 &&
         (request.header.flags & kHasData) == 0 && buffer_of(request).contiguous() &&
         buffer_of(request).size() != 0 && !request.is_redone() &&
         request.peer->link->device_rma->can_access(request.rma().ranges[0].key);
}

void OneSidedRma::note_fence(Peer& peer) noexcept {
  peer.one_sided.fenced_ = peer.flow.envelopes_spent();
}

void OneSidedRma::note_packet_rma(Peer& peer) noexcept {
  peer.one_sided.followed_ = peer.flow.envelopes_spent();
}

// RMA by the device and RMA by packets keep no order between them. So if order is requested, each
// way waits for the other to be empty.
std::optional<Attempt> OneSidedRma::try_start(Request& request) {
  const OneSided outcome = suits(request) ? start(request) : OneSided::refused;
  if (outcome == OneSided::started) return Attempt::started;
  if (outcome == OneSided::later ||
      (protocols_.tx.orders_rma() && request.peer->one_sided.is_active()))
    return Attempt::no_room;
  return {};
}

OneSided OneSidedRma::start(Request& request) {
  Peer& peer = *request.peer;
  PeerState& state = peer.one_sided;
  const bool writes = request.kind() == Kind::write;
  const bool is_ordered = protocols_.tx.orders_rma();
  // A message that is complete may still wait for its receiver's process. So the first RMA behind
  // it goes by packets too, and the answer to that RMA lets later ones use the device.
  if (follows_messages_) note_fence(peer);
  if (!peer.replies.awaits_any() && !peer.rendezvous.has_own_rma()) state.taken_ = state.followed_;
  if (state.taken_ < state.fenced_)
    return state.followed_ < state.fenced_ ? OneSided::refused : OneSided::later;
  if (is_ordered && (peer.replies.awaits_any() || (writes && state.reads_ != 0)))
    return OneSided::later;
  // An inject may have to be made again.
  request.keep_operands();
  const IoList& buffer = buffer_of(request);
  const TargetRange& range = request.rma().ranges[0];
  const OneSided outcome = peer.link->device_rma->access(
      writes ? Access::write : Access::read, {buffer.front(), buffer.size(), request.desc},
      {range.address, range.key}, &request);
  if (outcome != OneSided::started) return outcome;
  enqueue(state.in_flight_, request, RequestState::awaiting_device);
  protocols_.cancellations.track_begun(request);
  state.reads_ += writes ? 0 : 1;
  if (is_ordered) peer.detours |= Peer::kOrderedRma;
  protocols_.await(peer);
  return outcome;
}

void OneSidedRma::retire(Request& request) noexcept {
  Peer& peer = *request.peer;
  request.unlink();
  peer.one_sided.reads_ -= request.kind() == Kind::write ? 0 : 1;
  peer.note_end_of_rma();
}

// Each refusal costs a new queue pair, so a key is not tried twice.
void OneSidedRma::note_lapse(Peer& peer, uint64_t key) noexcept {
  constexpr size_t kMostLapsedKeys = 1024;
  auto& lapsed = peer.one_sided.lapsed_keys_;
  try {
    if (!lapsed || lapsed->size() == kMostLapsedKeys)
      lapsed = std::make_unique<std::unordered_set<uint64_t>>();
    lapsed->insert(key);
  } catch (const std::bad_alloc&) {
    // The device will refuse the key again, which only costs time.
  }
}

void OneSidedRma::forget_lapsed_keys(Peer& peer) noexcept { peer.one_sided.lapsed_keys_.reset(); }

void OneSidedRma::finished(Request& request, OneSidedEnd end) noexcept {
  retire(request);
  // An endpoint that closes owes only its injects, whose bytes are in copies of its own.
  if (end == OneSidedEnd::done || request.is_abandoned() ||
      (protocols_.is_closing() && !request.has_no_completion()))
    return protocols_.completions.complete(request);
  if (end == OneSidedEnd::doubtful && request.kind() == Kind::write)
    return protocols_.completions.fail(request,
                                       {FI_ETIMEDOUT,
                                        "the peer's device did not acknowledge the put and cannot "
                                        "say whether it landed, so it may have taken effect"});
  if (end == OneSidedEnd::refused) note_lapse(*request.peer, request.rma().ranges[0].key);
  protocols_.tx.redo(request);
}

void OneSidedRma::link_ending(Peer& peer) noexcept {
  peer.one_sided.is_cut_off_ = peer.one_sided.is_active();
}

void OneSidedRma::resume(Peer& peer, RmaPosition served) noexcept {
  if (!std::exchange(peer.one_sided.is_cut_off_, false)) return;
  while (peer.one_sided.is_active()) {
    Request& request = peer.one_sided.in_flight_.front();
    finished(request, request.extras().doubt.judge(served));
  }
}

void OneSidedRma::fail_all(Peer& peer, const Error& cause) noexcept {
  peer.one_sided.is_cut_off_ = false;
  while (peer.one_sided.is_active()) {
    Request& request = peer.one_sided.in_flight_.front();
    retire(request);
    protocols_.completions.fail(request, cause);
  }
}

}  // namespace keel::proto
