#include "proto/fast_path.h"

namespace keel::proto {

Request& Replies::pop(Peer& peer) noexcept {
  Request& request = peer.replies.awaited_.front();
  request.unlink();
  --peer.replies.awaited_count_;
  peer.replies.awaited_bytes_ -= request.reply_size();
  return request;
}

// `tag` counts plain successes. A reply then answers one more request.
[[gnu::flatten]] void Replies::on_answer(Peer& peer, const Packet& packet) noexcept {
  RequestQueue& awaited = peer.replies.awaited_;
  for (uint64_t left = packet.header.tag; left != 0; --left) {
    if (awaited.empty() || awaited.front().reply_size() != 0)
      return peer.reject("an acknowledgement that fits no request");
    protocols_.completions.complete(pop(peer));
  }
  if (kind_of(packet.header) == Kind::ack) return;

  const Status status = status_of(packet.header);
  if (awaited.empty() || (status == Status::ok && packet.size != awaited.front().reply_size()))
    return peer.reject("a reply that fits no request");
  Request& request = pop(peer);
  if (status != Status::ok) {
    OneSidedRma::forget_lapsed_keys(peer);
    return protocols_.completions.fail(request, status_error(status));
  }
  // Once the endpoint is closing, the application may have freed the buffer.
  if (packet.size != 0 && !request.is_abandoned() && !protocols_.is_closing())
    request.rma().result.copy_in(0, packet.payload, packet.size);
  peer.link->eager_bytes += packet.size;
  protocols_.completions.complete(request);
}

Replies::HeldReply* Replies::hold(Peer& peer, const PacketHeader& header, size_t size) {
  PeerState& state = peer.replies;
  if (state.held_.size() == protocols_.windows.requests ||
      state.held_bytes_ + size > protocols_.windows.reply_bytes) {
    peer.reject("more requests than it may have unanswered");
    return nullptr;
  }
  state.held_.push_back({header, std::vector<std::byte>(size)});
  state.held_bytes_ += size;
  protocols_.mark_busy(peer);
  return &state.held_.back();
}

unsigned Replies::flush(Peer& peer) noexcept {
  PeerState& state = peer.replies;
  unsigned packets = 0;
  for (; state.holds_any(); state.held_.pop_front(), ++packets) {
    const HeldReply& reply = state.held_.front();
    const size_t size = reply.payload.size();
    if (!peer.try_send(reply.header, {reply.payload.data(), size}, {0, size})) return packets;
    state.held_bytes_ -= size;
  }
  if (state.acks_owed_ != 0 &&
      peer.try_send(make_header(Kind::ack, state.acks_owed_), {}, {}, Urgency::unhurried))
    state.acks_owed_ = 0;
  return packets;
}

void Replies::fail_awaited(Peer& peer, const Error& cause) noexcept {
  while (peer.replies.awaits_any()) protocols_.completions.fail(pop(peer), cause);
}

void Replies::drop_owed(Peer& peer) noexcept {
  peer.replies.held_.clear();
  peer.replies.held_bytes_ = 0;
  peer.replies.acks_owed_ = 0;
}

}  // namespace keel::proto
