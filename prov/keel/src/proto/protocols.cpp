#include "proto/protocols.h"

namespace keel::proto {

Protocols::Protocols(const ProtocolOptions& options, memory::RegionTable& regions,
                     const AuthKey& auth_key, const PeerNames& peer_names, Clock own_clock,
                     Stats& own_stats)
    : stats(own_stats),
      windows(options.windows),
      clock(own_clock),
      names(peer_names),
      completions(peer_names),
      flow(*this, options.windows),
      rx(*this, own_stats),
      tx(*this, options.queue_limit, options.orders_rma),
      eager(*this),
      replies(*this),
      rendezvous(*this),
      rma(*this, regions, auth_key, options),
      one_sided(*this, options.orders_rma_after_messages),
      nudges(*this, options.nudges_peers) {}

void Protocols::dispatch_other(Peer& peer, const Packet& packet) {
  if (kind_of(packet.header) >= Kind::suspend) [[unlikely]] {
    // Even an endpoint that is closing takes part in these.
    if (kind_of(packet.header) == Kind::suspend) return suspension.on_packet(peer, packet);
    if (kind_of(packet.header) == Kind::handover) return links->on_handover(peer, packet);
  }
  if (is_closing_) return linger.on_packet_while_closing(peer, packet);
  switch (kind_of(packet.header)) {
    case Kind::message_fragment:
      return eager.on_fragment(peer, packet);
    case Kind::credit:
      return flow.on_credit(peer, packet);
    case Kind::credit_request:
      return flow.on_request(peer, packet);
    case Kind::rts:
      return rendezvous.on_rts(peer, packet);
    case Kind::cts:
      return rendezvous.on_cts(peer, packet);
    case Kind::early_fragment:
    case Kind::data_fragment:
      return rendezvous.on_fragment(peer, packet);
    case Kind::written:
      return rendezvous.on_written(peer, packet);
    case Kind::fin:
      return rendezvous.on_fin(peer, packet);
    case Kind::cancel:
      return rendezvous.on_cancel(peer, packet);
    case Kind::write:
      return rma.on_write(peer, packet);
    case Kind::read:
      return rma.on_read(peer, packet);
    case Kind::atomic:
      return rma.on_atomic(peer, packet);
    case Kind::write_rts:
      return rma.on_write_rts(peer, packet);
    case Kind::read_cts:
      return rma.on_read_cts(peer, packet);
    case Kind::ack:
    case Kind::reply:
      return replies.on_answer(peer, packet);
    case Kind::disconnect:
    case Kind::disconnect_ack:
    case Kind::resume:
      return Disconnect::on_packet(peer, packet);
    case Kind::closing:
      return linger.on_closing(peer);
    default:
      return peer.reject("a packet of an unknown kind");
  }
}

void Protocols::mark_idle(Peer& peer) noexcept {
  peer.detours &= ~Peer::kBusy;
  peer.in_busy.unlink();
}

// What the peer waits for goes before new work, and bulk data last.
inline void Protocols::flush(Peer& peer, unsigned& work, bool was_asleep) {
  if (peer.replies.is_busy()) work += Replies::flush(peer);
  if (peer.rendezvous.has_pending()) work += rendezvous.flush_pending(peer);
  if (peer.tx.is_busy()) tx.flush(peer, work);
  if (peer.flow.is_busy()) work += flow.flush(peer, was_asleep);
  if (peer.rendezvous.is_busy() && !peer.rendezvous.has_pending() && !peer.replies.holds_any())
    work += rendezvous.stream(peer);
  if (peer.suspension.is_under_way() && peer.is_ready()) [[unlikely]] {
    suspension.begin(peer);
    return await_link(peer, work);
  }
  if (!is_busy(peer)) mark_idle(peer);
}

// `link_ready` brings the peer back, so that no poll pays for those that are connecting.
void Protocols::await_link(Peer& peer, unsigned& work) noexcept {
  if (suspension.step(peer, work)) return;
  peer.detours |= Peer::kNotReady;
  mark_idle(peer);
  if (peer.link != nullptr || !peer.is_paused() || !is_busy(peer)) return;
  await(peer);
  links->link_needed(peer);
}

bool Protocols::flush(unsigned& work, bool was_asleep) noexcept {
  bool had_memory = true;
  for (auto each = busy_.begin(); each != busy_.end();) {
    Peer& peer = *each++;
    try {
      peer.is_ready() ? flush(peer, work, was_asleep) : await_link(peer, work);
    } catch (const std::bad_alloc&) {
      had_memory = false;
    }
  }
  return had_memory;
}

void Protocols::attach(Peer& peer, Link& link) noexcept {
  KEEL_ASSERT(peer.link == nullptr && !peer.failure && (peer.is_quiet() || peer.is_paused()));
  peer.link = &link;
  if (peer.is_paused()) return;
  peer.one_sided = {};
  flow.reset(peer);
}

void Protocols::link_ready(Peer& peer) noexcept {
  peer.detours &= ~(Peer::kNotReady | Peer::kPaused);
  KEEL_ASSERT(peer.is_ready());
  if (is_busy(peer) || peer.suspension.is_under_way()) mark_busy(peer);
}

void Protocols::detach(Peer& peer) noexcept {
  peer.link = nullptr;
  peer.detours = (peer.detours & ~Peer::kPaused) | Peer::kNotReady;
  flow.reset(peer);
  Disconnect::reset(peer);
  Suspension::reset(peer);
}

void Protocols::give_up(Peer& peer, const Error& cause, Fate fate) noexcept {
  // What was confirmed just before the end did succeed.
  if (peer.link != nullptr) tx.confirm(peer);
  peer.failure = cause;
  peer.fate = fate;
  rendezvous.fail_all(peer, cause);
  one_sided.fail_all(peer, cause);
  tx.fail_unconfirmed(peer, cause);
  replies.fail_awaited(peer, cause);
  Replies::drop_owed(peer);
  tx.fail_unsent(peer, cause);
  eager.fail_assembly(peer, cause);
  if (peer.fails_receives()) rx.fail_receives_from(peer, cause);
  detach(peer);
  mark_idle(peer);
}

void Protocols::revive(Peer& peer) noexcept {
  rx.orphan_messages_of(peer);
  peer.failure = {};
  peer.linger = {};
}

void Protocols::begin_close() noexcept {
  is_closing_ = true;
  cancellations.forget_all();
  completions.detach();
  rx.fail_receives_if([](const Peer*) { return true; }, Error(FI_ECANCELED));
}

void Protocols::begin_close(Peer& peer, bool lingers) noexcept {
  eager.fail_assembly(peer, Error(FI_ECANCELED));
  flow.stop_granting(peer);
  lingers ? linger.begin(peer) : linger.end(peer);
}

}  // namespace keel::proto
