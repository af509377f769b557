#include "proto/protocols.h"

namespace keel::proto {

Protocols::Protocols(Resources& resources, size_t queue_limit, bool orders_rma)
    : transfers(courier, reporter, resources.settings, resources.stats),
      outbox(courier, transfers, reporter, resources.stats, queue_limit, orders_rma),
      inbox(courier, transfers, reporter, resources.stats),
      rma_target(courier, transfers, reporter, resources.regions, resources.stats) {}

void Protocols::dispatch_other(Peer& peer, const Packet& packet) {
  switch (static_cast<Kind>(packet.header.kind)) {
    case Kind::more:
      return inbox.on_more(peer, packet);
    case Kind::credit:
      if (packet.header.tag > kEagerWindow - peer.credit)
        return peer.reject("more credit than it owed");
      peer.credit += static_cast<uint32_t>(packet.header.tag);
      return;
    case Kind::offer:
      peer.lead_sink = 0;
      return inbox.on_offer(peer, packet);
    case Kind::pull:
      return transfers.on_pull(peer, packet);
    case Kind::lead:
    case Kind::data:
      return transfers.on_data(peer, packet);
    case Kind::pushed:
      return transfers.on_pushed(peer, packet);
    case Kind::done:
      return transfers.on_done(peer, packet);
    case Kind::bequest:
      return inbox.on_bequest(peer, packet);
    case Kind::write:
      return rma_target.on_write(peer, packet);
    case Kind::read:
      return rma_target.on_read(peer, packet);
    case Kind::atomic:
      return rma_target.on_atomic(peer, packet);
    case Kind::write_offer:
      peer.lead_sink = 0;
      return rma_target.on_write_offer(peer, packet);
    case Kind::read_offer:
      return rma_target.on_read_offer(peer, packet);
    case Kind::ack:
    case Kind::reply:
      return outbox.on_answer(peer, packet);
    default:
      return peer.reject("a packet of an unknown kind");
  }
}

unsigned Protocols::flush_busy() {
  unsigned moved = 0;
  for (auto each = courier.busy.begin(); each != courier.busy.end();) {
    Peer& peer = *each++;
    if (!peer.channel) continue;
    moved += courier.flush(peer);
    if (peer.queued_count != 0 || !peer.unconfirmed.empty()) moved += outbox.flush(peer);
    if (!peer.streams.empty() && peer.held.empty()) moved += transfers.stream(peer);
    if (peer.held.empty() && peer.queued_count == 0 && peer.streams.empty() &&
        peer.unconfirmed.empty() && peer.acks_owed == 0)
      peer.in_busy.unlink();
  }
  return moved;
}

void Protocols::give_up(Peer& peer, const Error& cause) {
  // What was confirmed just before the end did succeed.
  if (peer.channel) outbox.flush(peer);
  peers.give_up(peer, cause);
  transfers.end_all(peer, cause);
  peer.channel = {};
  outbox.end_all(peer, cause);
  inbox.fail_receives_from(peer);
  peer.held.clear();
  peer.in_busy.unlink();
}

void Protocols::clear() {
  for (Peer& peer : peers.all()) {
    transfers.end_all(peer, {});
    outbox.end_all(peer, {});
  }
  inbox.clear(peers);
}

}  // namespace keel::proto
