// Ending a rendezvous early. Whichever end does so, the sink's FIN says how.
#include "proto/protocols.h"

namespace keel::proto {

// Only a message whose sink has not answered can still be waiting at its peer.
bool Rendezvous::ask_to_drop(End& end) noexcept {
  Peer& peer = *end.request.peer;
  if (end.purpose != End::Purpose::send || end.partner) return true;
  if (end.request.state == State::must_send_rts || !peer.is_ready() ||
      !peer.try_send(make_header(Kind::cancel, end.id)))
    return false;
  protocols_.await(peer);
  return true;
}

// A message that has met its receive, or has been claimed, goes on.
void Rendezvous::on_cancel(Peer& peer, const Packet& packet) {
  UnexpectedMessage* message = protocols_.rx.find_rts(peer, RequestId{packet.header.tag});
  if (message == nullptr) return;
  reserve();
  Request& request = protocols_.completions.make_request(nullptr, 0);
  request.entry.flags = 0;
  request.peer = &peer;
  Rts rts = message->rts();
  if (age_of(*message) == Age::lapsed) rts.buffer = {};
  refuse(begin(request, End::Role::sink, End::Purpose::receive), rts, Status::cancelled);
  protocols_.rx.drop_cancelled(*message);
}

LetGo Rendezvous::let_go(End& end) noexcept {
  if (!end.rkey && !end.is_in_flight) return LetGo::done;
  Link& link = *end.request.peer->link;
  // The link's end will fail the transfer.
  if (link.state != Link::State::ready) return LetGo::later;
  return link.direct->let_go(end.rkey, end.is_in_flight ? &end.request : nullptr);
}

// A source sends no more, and a sink drops what still comes.
void Rendezvous::abandon(End& end) noexcept {
  end.forget_remote();
  end.wants_key = false;
  if (end.request.state == State::sending_data) send_soon(end, State::must_send_written);
}

}  // namespace keel::proto
