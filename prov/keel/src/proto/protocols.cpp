#include "proto/protocols.h"

#include "association/associations.h"

namespace keel::proto {

Protocols::Protocols(const ProtocolOptions& options, memory::RegionTable& regions,
                     const AuthKey& auth_key, const PeerNames& peer_names, Clock own_clock)
    : windows(options.windows),
      clock(own_clock),
      names(peer_names),
      completions(peer_names),
      flow(*this, options.windows),
      rx(*this, stats),
      tx(*this, options.queue_limit, options.orders_rma),
      eager(*this),
      replies(*this),
      rendezvous(*this),
      rma(*this, regions, auth_key, options),
      one_sided(*this, options.orders_rma_after_messages),
      nudges(*this, options.nudges_peers),
      lost_inject_context_(options.lost_inject_context) {}

void Protocols::dispatch_other(Peer& peer, const Packet& packet) {
  // Even an endpoint that is closing handles the association's control packets.
  if (association::is_control(packet.header)) [[unlikely]]
    return peer.owner->on_control(peer, packet);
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
    case Kind::read_rts:
      return rendezvous.on_read_rts(peer, packet);
    case Kind::ack:
    case Kind::reply:
      return replies.on_answer(peer, packet);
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
  if (peer.on_link().has_work() && peer.owner->advance(peer, work)) [[unlikely]]
    return;
  if (!is_busy(peer)) mark_idle(peer);
}

// `opened` marks the peer busy again, so that no poll pays for peers that are connecting.
void Protocols::await_link(Peer& peer, unsigned& work) noexcept {
  const bool goes_on = peer.owner->advance(peer, work);
  work += tx.confirm(peer);
  if (goes_on) return;
  peer.detours |= Peer::kNotReady;
  mark_idle(peer);
  if (peer.link != nullptr || !needs_link(peer)) return;
  await(peer);
  peer.owner->connect(peer);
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

void Protocols::begin_afresh(Peer& peer) noexcept {
  peer.one_sided = {};
  flow.reset(peer);
}

void Protocols::resuming(Peer& peer, RmaPosition served) noexcept {
  one_sided.resume(peer, served);
  rendezvous.redo_writes(peer);
}

void Protocols::opened(Peer& peer) noexcept {
  Tx::renew_places(peer);
  if (is_busy(peer)) mark_busy(peer);
}

void Protocols::link_ending(Peer& peer, bool has_broken) noexcept {
  tx.confirm(peer);
  OneSidedRma::link_ending(peer);
  rendezvous.link_ending(peer, has_broken);
}

// The injects were counted when they were accepted, so they get an error entry and no count.
void Protocols::fail_injects(Peer& peer, const Error& cause) noexcept {
  uint64_t number = peer.replay.acknowledged();
  try {
    peer.replay.resend(number, [&](const Packet& packet, bool /*is_last*/) {
      const PacketHeader& header = packet.header;
      if (kind_of(header) == Kind::message && (header.flags & kSilent) != 0)
        completions.report_uncounted(
            {*lost_inject_context_, FI_SEND | ((header.flags & kTagged) != 0 ? FI_TAGGED : FI_MSG),
             0, nullptr, 0, header.tag},
            &peer, cause);
      return true;
    });
  } catch (const std::bad_alloc&) {
    // The next call that names the peer still fails.
  }
}

void Protocols::give_up(Peer& peer, const Error& cause, Fate fate) noexcept {
  // What was confirmed just before the end did succeed.
  tx.confirm(peer);
  if (lost_inject_context_ && fate != Fate::closed && peer.has_unarrived())
    fail_injects(peer, cause);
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
  flow.reset(peer);
  mark_idle(peer);
}

void Protocols::revive(Peer& peer) noexcept {
  rx.orphan_messages_of(peer);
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
