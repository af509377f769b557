// The end of a rendezvous that has the bytes.
#include "proto/protocols.h"

namespace keel::proto {
namespace {

// After so many fragments the endpoint polls again, so that traffic in both directions overlaps.
constexpr unsigned kPacketsPerTurn = 8;
constexpr size_t kEarlyFragments = 2;

}  // namespace

Attempt Rendezvous::start_send(Request& request) {
  Peer& peer = *request.peer;
  const CreditCost cost = CreditCost::of_rts();
  if (!peer.flow.has_envelopes(cost)) {
    protocols_.flow.ask(peer, cost);
    return Attempt::no_credit;
  }
  // The RTS of a call that has no completion must leave within that call.
  if (request.has_no_completion() && peer.reserve(sizeof(Rts)) == nullptr) return Attempt::no_room;
  reserve();
  request.keep_operands();
  peer.flow.spend(cost);
  announce(begin(request, End::Role::source, End::Purpose::send));
  return Attempt::started;
}

void Rendezvous::announce(End& source) noexcept {
  Request& request = source.request;
  const size_t size = request.data.size();
  // An inject's copy is too small to be worth a key.
  if ((request.flags & FI_INJECT) == 0 && suits_direct(request.data, size))
    source.rkey = request.peer->link->direct->make_rkey(request.part({0, size}), Access::read);
  // Only a message may lend its pages. Lent bytes can turn out invalid, and an RMA write's target
  // is told of no failure.
  if (source.rkey && source.purpose == End::Purpose::send)
    request.peer->link->direct->allow_lending(source.rkey);
  if (source.rkey) take_samples(source, size);
  send_soon(source, State::must_send_rts);
}

bool Rendezvous::send_rts(End& source) noexcept {
  Request& request = source.request;
  const Rts rts{source.id, request.data.size(), source.rkey.buffer};
  const Kind kind = source.purpose == End::Purpose::own_rma ? Kind::write_rts : Kind::rts;
  Peer& peer = *request.peer;
  // The rails' keys go before the RTS, or the sink would read everything on the ordered link.
  if (association::Rails* rails = source.rkey ? peer.rails_for(rts.size) : nullptr;
      rails != nullptr &&
      !rails->share(static_cast<uint64_t>(source.id), request.part({0, rts.size}),
                    source.purpose == End::Purpose::send))
    return false;
  if (source.is_pulled ? !peer.try_send(make_header(Kind::read_rts, *source.partner, source.digest),
                                        {&rts, sizeof rts}, {0, sizeof rts})
                       : !send_opening(source, kind, &rts, sizeof rts))
    return false;
  request.unlink();
  request.enter(State::awaiting_cts);
  if (request.peer->link->caps.direct_needs_cpu && request.peer->rendezvous.takes_early_ &&
      !request.is_abandoned())
    send_early(source);
  return true;
}

// Keeps the pipeline busy until the CTS comes. A sink that is not ready drops these packets.
void Rendezvous::send_early(End& source) noexcept {
  Peer& peer = *source.request.peer;
  const IoList& data = source.request.data;
  const size_t size = peer.link->caps.packet_limit;
  size_t& sent = source.sent_early;
  while (sent < kEarlyFragments * size && sent + size < data.size() &&
         peer.try_send(make_header(Kind::early_fragment, 0, sent), data, {sent, sent + size}))
    sent += size;
}

void Rendezvous::serve_read(Request& request, const Cts& cts, const RegionSet& regions,
                            Status status, bool may_be_pulled) noexcept {
  End& source = begin(request, End::Role::source, End::Purpose::peer_rma);
  source.regions = regions;
  source.partner = cts.sink;
  source.partner_key = cts.buffer;
  if (status != Status::ok) return end_early(source, status);
  source.is_pulled = may_be_pulled && !cts.buffer && request.peer->rails_for(cts.end) != nullptr;
  source.is_pulled ? announce(source) : push(source, cts);
}

void Rendezvous::on_cts(Peer& peer, const Packet& packet) noexcept {
  End* source = find(peer, RequestId{packet.header.tag}, End::Role::source);
  if (source == nullptr) return;
  Cts cts;
  if (!PayloadReader(packet).take(cts) || source->is_pushed_read() ||
      (source->is_pulled && cts.buffer) ||
      // Our device may report a write only after its sink has asked for the bytes again.
      (source->is_in_flight && (cts.buffer || source->request.state != State::awaiting_fin)) ||
      source->request.state == State::must_send_rts || cts.start >= cts.end ||
      cts.end > source->request.data.size())
    return peer.reject("a CTS for bytes that were not announced");
  if (peer.is_replay()) cts.buffer = {};
  if ((packet.header.flags & kRedone) != 0) distrust(source->request, source->request.data.size());
  peer.rendezvous.takes_early_ = (packet.header.flags & kTakesEarly) != 0;
  if (peer.rendezvous.takes_early_) {
    cts.start = std::min<uint64_t>(source->sent_early, cts.end - 1);
    peer.link->pipelined_bytes += cts.start;
  }
  push(*source, cts);
}

void Rendezvous::push(End& source, const Cts& cts) noexcept {
  Request& request = source.request;
  Peer& peer = *request.peer;
  protocols_.await(peer);
  source.partner = cts.sink;
  source.partner_key = cts.buffer;
  source.pushed = {cts.start, cts.end};
  if (request.is_abandoned()) return send_soon(source, State::must_send_written);
  const bool may_write = cts.buffer && request.data.contiguous() && peer.can_copy();
  if (may_write) take_samples(source, cts.start == 0 ? cts.end : 0);
  const Direct outcome =
      may_write ? peer.link->direct->write(request.part(source.pushed), cts.buffer, &request)
                : Direct::refused;
  if (outcome == Direct::refused) {
    enqueue(peer.rendezvous.streams_, request, State::sending_data);
    return protocols_.mark_busy(peer);
  }
  source.is_in_flight = outcome == Direct::started;
  send_soon(source, State::must_send_written);
}

unsigned Rendezvous::stream(Peer& peer) noexcept {
  RequestQueue& streams = peer.rendezvous.streams_;
  unsigned packets = 0;
  for (; packets < kPacketsPerTurn && !streams.empty(); ++packets) {
    End& source = streams.front().rendezvous();
    const size_t start = source.pushed.start;
    const LinkCaps& caps = peer.link->caps;
    Range part{start, std::min<size_t>(source.pushed.end, start + caps.stream_packet())};
    std::byte* payload = peer.reserve(part.size());
    // A `reserve` that fails may have lowered LinkCaps::stream_limit.
    if (payload == nullptr && part.size() > caps.stream_packet()) {
      part.end = start + caps.stream_packet();
      payload = peer.reserve(part.size());
    }
    if (payload == nullptr) break;
    if (source.purpose != End::Purpose::peer_rma) {
      peer.link->fill(payload, source.request.data, start, part.size());
    } else if (!protocols_.rma.load_later(*peer.link, payload, source.request.data, part)) {
      end_early(source, Status::not_mapped);
      return packets + 1;
    }
    if (part.end == source.pushed.end)
      peer.link->direct->return_rkey(std::exchange(source.partner_key, {}));
    peer.commit(make_header(Kind::data_fragment, *source.partner, start), part.size());
    peer.link->pipelined_bytes += part.size();
    source.pushed.start = part.end;
    if (source.pushed.empty()) sent_everything(source);
  }
  return packets;
}

// The sink of a pushed read sends no FIN, since its source has nothing left to wait for.
void Rendezvous::sent_everything(End& source) noexcept {
  Request& request = source.request;
  request.unlink();
  if (!source.is_pushed_read() && !source.outcome) return request.enter(State::awaiting_fin);
  if (source.is_in_flight) return request.enter(State::awaiting_device);
  if (!source.outcome) conclude(source, Status::ok);
  finish(source);
}

void Rendezvous::on_fin(Peer& peer, const Packet& packet) noexcept {
  End* source = find(peer, RequestId{packet.header.tag}, End::Role::source);
  if (source == nullptr) return;
  if (source->is_pushed_read() ||
      (source->is_in_flight && source->request.state != State::awaiting_fin))
    return peer.reject("a FIN for a transfer that is not over");
  if (source->is_in_flight) {
    source->early_fin = status_of(packet.header);
    return;
  }
  if (!source->partner) peer.rendezvous.takes_early_ = false;
  conclude(*source, status_of(packet.header));
  finish(*source);
}

}  // namespace keel::proto
