// The end of a rendezvous that wants the bytes.
#include "memory/memcheck.h"
#include "proto/fast_path.h"

namespace keel::proto {
namespace {

// Many times the gap between the packets of a source that is attending to us.
constexpr Nanos kStallPatience = 50 * kMicrosecond;
// A link has few keys that admit a write, so only the latest sinks can have one.
constexpr size_t kSinksToCollect = 8;

}  // namespace

void Rendezvous::on_rts(Peer& peer, const Packet& packet) {
  Rts rts;
  if (!PayloadReader(packet).take(rts) || peer.eager.is_assembling())
    return peer.reject("a malformed RTS");
  const CreditCost cost = CreditCost::of_rts();
  if (!peer.flow.admits(cost)) return peer.reject("an RTS beyond its credit");
  if (peer.is_replay()) rts.buffer = {};

  reserve();
  Rx& rx = protocols_.rx;
  Request* request =
      rx.take_receive(peer, packet.header, rts.size, rx.find_receive(peer, packet.header));
  UnexpectedMessage* kept = request == nullptr ? &rx.keep_rts(peer, packet.header, rts) : nullptr;
  peer.rendezvous.early_sink_.reset();
  peer.flow.charge(cost);
  ++protocols_.stats.messages_received;
  peer.bytes.received += rts.size;
  if (kept != nullptr && peer.linger.is_peer_closing()) protocols_.linger.fetch(*kept);
  if (request == nullptr) return;
  receive(*request, {rts, packet.header.length}, Age::latest);
  protocols_.flow.repay(peer, cost);
}

Rendezvous::Age Rendezvous::age_of(const UnexpectedMessage& message) noexcept {
  return message.kept.links_ended == message.peer().links_ended ? Age::earlier : Age::lapsed;
}

void Rendezvous::receive(Request& request, const CheckedRts& rts, Age age) noexcept {
  begin_sink(begin(request, End::Role::sink, End::Purpose::receive), rts, age);
}

void Rendezvous::fetch(Request& request, const CheckedRts& rts, Age age) noexcept {
  begin_sink(begin(request, End::Role::sink, End::Purpose::fetch), rts, age);
}

void Rendezvous::serve_write(Request& request, const Rts& rts, const RegionSet& regions,
                             Status status) noexcept {
  request.peer->rendezvous.early_sink_.reset();
  End& sink = begin(request, End::Role::sink, End::Purpose::peer_rma);
  sink.regions = regions;
  status == Status::ok ? begin_sink(sink, {rts}, Age::latest) : refuse(sink, rts, status);
}

void Rendezvous::refuse(End& sink, const Rts& rts, Status status) noexcept {
  sink.partner = rts.source;
  sink.partner_key = rts.buffer;
  end_early(sink, status);
}

void Rendezvous::begin_sink(End& sink, const CheckedRts& rts, Age age) noexcept {
  Peer& peer = *sink.request.peer;
  const IoList& into = sink.request.data;
  const size_t size = std::min(rts.size, into.size());
  collect_written(peer);
  sink.partner = rts.source;
  if (age != Age::lapsed) sink.partner_key = rts.buffer;
  sink.size = size;
  sink.to_read = {0, size};
  const bool could_read = rts.buffer && suits_direct(into, size);
  if (age == Age::lapsed || !peer.can_copy()) {
    // The source can still write the bytes, on the next link. But a write may be made twice, and
    // the target of a put may have changed its bytes in between.
    sink.wants_key = could_read && sink.purpose != End::Purpose::peer_rma && !sink.is_pulled;
  } else if (could_read && peer.link->caps.direct_read && (rts.digest == 0 || size == rts.size)) {
    // The digest is of the whole message, so one that is cut short comes in packets.
    sink.remote = rts.buffer;
    plan(sink, sink.purpose != End::Purpose::peer_rma ? Transfer::message : Transfer::rma_write,
         rts.buffer);
  }
  if (sink.plan.method == CopyMethod::split) {
    KEEL_ASSERT(peer.link->caps.direct_needs_cpu);
    const size_t half = size / 2;
    sink.rkey = peer.link->direct->make_rkey(sink.request.part({half, size}), Access::write);
    if (sink.rkey) {
      sink.to_read.end = half;
      ask_for(sink, {half, size});
    } else {
      sink.plan.method = CopyMethod::direct;
    }
  } else if (sink.plan.method == CopyMethod::pipelined && size != 0) {
    sink.takes_early = age == Age::latest && size == rts.size && !sink.wants_key;
    if (sink.takes_early) peer.rendezvous.early_sink_ = sink.id;
    ask_for(sink, std::exchange(sink.to_read, {}));
  } else if (rts.digest != 0 && size != 0) {
    sink.digest = rts.digest;
    prepare_check(sink);
  }
  advance(sink);
}

void Rendezvous::plan(End& sink, Transfer transfer, RemoteBuffer source) const noexcept {
  memory::HugePages* pages = protocols_.huge_pages;
  const bool is_huge =
      pages != nullptr && pages->is_collapsed(Range::of(sink.request.data.front(), sink.size));
  sink.plan = sink.request.peer->link->direct->plan_copy(sink.size, {transfer, is_huge}, source);
}

void Rendezvous::begin_read(End& sink) noexcept {
  Link& link = *sink.request.peer->link;
  const IoList& into = sink.request.data;
  sink.size = into.size();
  if (suits_direct(into, sink.size)) {
    association::Rails* rails = sink.request.peer->rails_for(sink.size);
    sink.is_pulled = rails != nullptr && rails->should_read(sink.size);
    if (!sink.is_pulled) plan(sink, Transfer::rma_read, {});
  }
  if (sink.plan.method == CopyMethod::direct)
    sink.rkey = link.direct->make_rkey(sink.request.part({0, sink.size}), Access::write);
  if (!sink.rkey) sink.plan.method = CopyMethod::pipelined;
  ask_for(sink, {0, sink.size});
}

// The target of a pulled read may send fragments instead of this RTS, so the sink has been ready
// for fragments until now.
void Rendezvous::on_read_rts(Peer& peer, const Packet& packet) noexcept {
  End* sink = find(peer, RequestId{packet.header.tag}, End::Role::sink);
  Rts rts;
  if (sink == nullptr || !PayloadReader(packet).take(rts) || !sink->is_pulled || sink->partner ||
      sink->request.state != State::awaiting_data || sink->pushed.size() != sink->size ||
      rts.size != sink->size)
    return peer.reject("an RTS for no read of ours");
  if (peer.is_replay()) rts.buffer = {};
  sink->pushed = {};
  begin_sink(*sink, {rts, static_cast<memory::Samples::Digest>(packet.header.data)}, Age::earlier);
}

// Ends the sinks whose direct writes have landed. In a window of messages, their `written` packets
// lie behind all the RTS packets, and waiting for them would leave no key to split the later
// messages with.
void Rendezvous::collect_written(Peer& peer) noexcept {
  auto& sinks = peer.rendezvous.stealable_;
  auto each = sinks.end();
  for (size_t seen = 0; seen < kSinksToCollect && each != sinks.begin(); ++seen) {
    End& sink = *std::prev(each);
    if (sink.rkey && peer.link->direct->was_written(sink.rkey)) {
      has_been_pushed(sink);
    } else {
      --each;
    }
  }
}

void Rendezvous::ask_for(End& sink, Range range) noexcept {
  Peer& peer = *sink.request.peer;
  PeerState& state = peer.rendezvous;
  sink.pushed = range;
  send_soon(sink, State::must_send_cts);
  if (!sink.remote || !peer.link->caps.direct_needs_cpu) return;
  if (state.stealable_.empty()) state.has_data_come_ = true;
  state.stealable_.push_back(sink);
  if (!state.in_watched_.is_linked()) watched_.push_back(state);
}

bool Rendezvous::send_cts(End& sink) noexcept {
  Request& request = sink.request;
  if (std::exchange(sink.wants_key, false))
    sink.rkey = request.peer->link->direct->make_rkey(request.part(sink.pushed), Access::write);
  if (sink.rkey) prepare_check(sink);
  const Cts cts{sink.id, sink.pushed.start, sink.pushed.end, sink.rkey.buffer};
  if (sink.partner) {
    PacketHeader header = make_header(Kind::cts, *sink.partner);
    if (sink.takes_early) header.flags = kTakesEarly;
    if (sink.has_failed_check) header.flags = kRedone;
    if (!request.peer->try_send(header, {&cts, sizeof cts}, {0, sizeof cts})) return false;
  } else if (!send_opening(sink, Kind::read_cts, &cts, sizeof cts)) {
    return false;
  }
  request.unlink();
  request.enter(State::awaiting_data);
  return true;
}

Direct Rendezvous::read(End& sink, Range range) noexcept {
  if (!sink.remote) return Direct::refused;
  Request& request = sink.request;
  Peer& peer = *request.peer;
  LocalBuffer into = request.part(range);
  into.is_exposed = sink.purpose == End::Purpose::peer_rma;
  Direct outcome = Direct::refused;
  if (peer.can_copy()) {
    association::Rails* rails = range.start == 0 ? peer.rails_for(range.size()) : nullptr;
    outcome = rails != nullptr
                  ? rails->read(into, sink.remote, static_cast<uint64_t>(*sink.partner), &request)
                  : peer.link->direct->read(into, sink.remote + range.start, &request);
  }
  if (outcome == Direct::refused) sink.forget_remote();
  return outcome;
}

void Rendezvous::has_been_pushed(End& sink) noexcept {
  sink.pushed = {};
  sink.in_stealable.unlink();
  advance(sink);
}

void Rendezvous::advance(End& sink) noexcept {
  // With no link, there is no key and no plan either.
  Link* link = sink.request.peer->link;
  if (!sink.to_read.empty()) {
    const Direct outcome = read(sink, sink.to_read);
    if (outcome == Direct::started) {
      sink.is_in_flight = true;
      sink.request.enter(State::awaiting_device);
    } else if (outcome == Direct::finished) {
      sink.to_read = {};
      // A source that has not begun its half by now is busy elsewhere.
      if (!sink.pushed.empty() && steal(sink)) sink.pushed = {};
      if (!sink.pushed.empty() && sink.plan.started) sink.plan.half_read = protocols_.clock.now();
    } else if (sink.pushed.empty()) {
      sink.digest = 0;
      if (sink.rkey) link->direct->release_rkey(std::exchange(sink.rkey, {}));
      ask_for(sink, std::exchange(sink.to_read, {}));
    }
  }
  if (!sink.to_read.empty() || !sink.pushed.empty()) return;

  if (sink.plan.method != CopyMethod::pipelined || sink.rkey || sink.had_key)
    memory::note_written(sink.request.data.front(), sink.size);
  if (!passes_check(sink)) return ask_again(sink);
  if (sink.plan.started) link->direct->copy_finished(sink.plan, sink.size);
  conclude(sink, sink.request.is_abandoned() ? Status::abandoned : Status::ok);
  sink.partner ? send_soon(sink, State::must_send_fin) : finish(sink);
}

// Fragments that the source sends all the same find no sink, and are dropped.
bool Rendezvous::steal(End& sink) noexcept {
  Link& link = *sink.request.peer->link;
  if (sink.rkey && !link.direct->recall(sink.rkey)) return link.direct->was_written(sink.rkey);
  return read(sink, sink.pushed) == Direct::finished;
}

void Rendezvous::steal_stalled() noexcept {
  const Nanos time = protocols_.clock.now();
  for (auto each = watched_.begin(); each != watched_.end();) {
    PeerState& state = *each++;
    if (state.stealable_.empty()) {
      state.in_watched_.unlink();
    } else if (std::exchange(state.has_data_come_, false)) {
      state.last_data_ = time;
    } else if (time - state.last_data_ > kStallPatience) {
      End& sink = state.stealable_.front();
      // If the steal fails, the source is writing the range, or the range can only come in packets.
      sink.in_stealable.unlink();
      if (steal(sink)) has_been_pushed(sink);
    }
  }
}

void Rendezvous::on_fragment(Peer& peer, const Packet& packet) noexcept {
  PeerState& state = peer.rendezvous;
  state.has_data_come_ = true;
  const std::optional<RequestId> id = kind_of(packet.header) == Kind::early_fragment
                                          ? state.early_sink_
                                          : RequestId{packet.header.tag};
  End* sink = id ? find(peer, *id, End::Role::sink) : nullptr;
  if (sink == nullptr) return;
  if (sink->pushed.empty() || packet.header.data != sink->pushed.start ||
      packet.size > sink->pushed.size())
    return peer.reject("data that was not asked for");
  if (sink->purpose != End::Purpose::peer_rma) {
    if (!sink->request.is_abandoned())
      sink->request.data.copy_in(sink->pushed.start, packet.payload, packet.size);
  } else if (!protocols_.rma.store_later(sink->request.data, sink->pushed.start, packet)) {
    return end_early(*sink, Status::not_mapped);
  }
  sink->is_spoiled = false;
  peer.link->pipelined_bytes += packet.size;
  sink->pushed.start += packet.size;
  if (sink->pushed.empty()) has_been_pushed(*sink);
}

void Rendezvous::on_written(Peer& peer, const Packet& packet) noexcept {
  peer.rendezvous.has_data_come_ = true;
  End* sink = find(peer, RequestId{packet.header.tag}, End::Role::sink);
  const Status status = status_of(packet.header);
  // The write may have ended with its link, so the source sends those bytes again.
  if (sink == nullptr || (status == Status::ok && peer.is_replay())) return;
  if (status != Status::ok && (!sink->partner || (sink->is_pulled && !sink->is_in_flight))) {
    undo_spoiling(*sink);
    conclude(*sink, status);
    return finish(*sink);
  }
  if (status == Status::abandoned && !sink->is_in_flight && sink->purpose != End::Purpose::fetch) {
    return end_early(*sink, status);
  }
  if (status != Status::ok || !(sink->rkey || sink->had_key))
    return peer.reject("word of a write that was not allowed");
  sink->digest = static_cast<memory::Samples::Digest>(packet.header.data);
  has_been_pushed(*sink);
}

}  // namespace keel::proto
