#include "proto/linger.h"

#include "memory/mappings.h"
#include "proto/fast_path.h"

namespace keel::proto {
namespace {

using Form = UnexpectedMessage::Form;

// What a server keeps for clients that have closed is bounded, since it may never be received.
constexpr size_t kMostFetchedBytes = size_t{256} << 20;

bool has_sends(const Peer& peer) {
  return peer.rendezvous.has_sends() ||
         (!peer.tx.has_redone() &&
          !peer.tx.all_unsent([](const Request& each) { return each.is_abandoned(); }));
}

bool is_mapped(const Request& request) {
  bool is_whole = true;
  request.data.visit(0, request.data.size(), [&](std::byte* piece, size_t /*done*/, size_t size) {
    is_whole = is_whole && memory::is_mapped(Range::of(piece, size));
  });
  return is_whole;
}

}  // namespace

// An application that has freed a buffer of a send has given that send up.
void Linger::begin(Peer& peer) noexcept {
  const bool keeps_started = peer.rendezvous.all_sends(is_mapped);
  // Unfinished RMA is dropped, and a message that was to follow it must not arrive without it.
  const bool keeps_unsent =
      keeps_started && !peer.rendezvous.has_own_rma() && !peer.one_sided.is_active() &&
      peer.tx.all_unsent([](const Request& each) {
        return each.kind() == Kind::message && (each.flags & FI_FENCE) == 0 && is_mapped(each);
      });
  if (!keeps_unsent) protocols_.tx.drop_unsent(peer);
  protocols_.rendezvous.begin_close(peer, keeps_started);
  peer.linger.is_lingering_ = keeps_started && has_sends(peer);
}

void Linger::end(Peer& peer) noexcept {
  peer.linger.is_lingering_ = false;
  protocols_.tx.drop_unsent(peer);
  protocols_.rendezvous.begin_close(peer, false);
}

bool Linger::step(Peer& peer, bool gives_up) noexcept {
  PeerState& state = peer.linger;
  if (!state.is_lingering_) return false;
  // `closing` is sent even if we are about to give up, so that a peer which closes too stops
  // waiting for us.
  if (!state.has_sent_closing_ && peer.is_ready() && has_sends(peer)) {
    state.has_sent_closing_ = peer.try_send(make_header(Kind::closing));
    if (state.has_sent_closing_) protocols_.await(peer);
  }
  if (!gives_up && has_sends(peer) && !state.is_peer_closing_) return true;
  end(peer);
  return false;
}

void Linger::on_packet_while_closing(Peer& peer, const Packet& packet) noexcept {
  const Kind kind = kind_of(packet.header);
  // What we have yet to send may be waiting for an ack or a reply.
  if (kind == Kind::ack || kind == Kind::reply) return protocols_.replies.on_answer(peer, packet);
  if (!peer.linger.is_lingering_) return;
  if (kind == Kind::closing) peer.linger.is_peer_closing_ = true;
  if (kind == Kind::credit) protocols_.flow.on_credit(peer, packet);
  if ((kind != Kind::cts && kind != Kind::fin) ||
      !protocols_.rendezvous.is_send(peer, RequestId{packet.header.tag}))
    return;
  kind == Kind::cts ? protocols_.rendezvous.on_cts(peer, packet)
                    : protocols_.rendezvous.on_fin(peer, packet);
}

void Linger::on_closing(Peer& peer) noexcept {
  if (std::exchange(peer.linger.is_peer_closing_, true)) return;
  protocols_.rx.each_rts(peer, [&](UnexpectedMessage& message) { fetch(message); });
}

void Linger::fetch(UnexpectedMessage& message) noexcept {
  Rx& rx = protocols_.rx;
  if (protocols_.is_server &&
      message.size > kMostFetchedBytes - std::min(kMostFetchedBytes, rx.payload_bytes()))
    return;
  const CheckedRts rts = message.rts();
  const Rendezvous::Age age = Rendezvous::age_of(message);
  Request* request = nullptr;
  try {
    protocols_.rendezvous.reserve();
    request = &protocols_.completions.make_request(&message, 0);
    fetches_.emplace(&message, nullptr);
    rx.make_room_to_fetch(message);
  } catch (const std::bad_alloc&) {
    fetches_.erase(&message);
    if (request != nullptr) protocols_.completions.discard(*request);
    return;
  }
  request->entry.flags = 0;
  request->peer = &message.peer();
  request->desc = memory::Desc::none;
  request->data = {message.payload(), message.size};
  protocols_.rendezvous.fetch(*request, rts, age);
}

void Linger::hand_over(UnexpectedMessage& message, Request& receive) noexcept {
  receive.enter(RequestState::assembling);
  protocols_.cancellations.track_begun(receive);
  fetches_.find(&message)->second = &receive;
}

// A fetch fails only when its peer is lost. The message then stays incomplete.
void Linger::fetched(Request& request) noexcept {
  auto& message = *static_cast<UnexpectedMessage*>(request.entry.op_context);
  if (!request.has_extras() || !request.extras().failure) message.form = Form::fetched;
  protocols_.completions.discard(request);
  if (Request* receive = fetches_.extract(&message).mapped())
    protocols_.rx.deliver(message, *receive);
}

}  // namespace keel::proto
