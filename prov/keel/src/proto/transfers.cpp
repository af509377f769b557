#include "proto/transfers.h"

namespace keel::proto {
namespace {

// Below this, a system call or a registration costs more than any copy.
constexpr size_t kSmallestDirect = 4096;
// Then the endpoint polls again, so that traffic in both directions overlaps.
constexpr unsigned kPacketsPerTurn = 8;
constexpr size_t kLeadPackets = 2;
// Many times the gap between the packets of a source that is attending to us.
constexpr Nanos kStallPatience = 50 * kMicrosecond;

bool suits_direct(const IoList& data, size_t size) {
  return data.contiguous() && size >= kSmallestDirect;
}

RemoteBuffer advanced(RemoteBuffer buffer, size_t offset) {
  return {buffer.address + offset, buffer.key};
}

}  // namespace

template <class T>
T& Transfers::begin(Pool<T>& pool, Peer& peer, const IoList& data, const Report& report) {
  T& transfer = pool.make();
  transfer.id = ids_.add(transfer);
  transfer.peer = &peer;
  transfer.is_source = std::is_same_v<T, Source>;
  transfer.data = data;
  transfer.report = report;
  peer.transfers.push_back(transfer);
  return transfer;
}

template <class T>
T* Transfers::find(Peer& peer, uint64_t id) {
  Transfer* found = ids_.find(id);
  const bool fits =
      found != nullptr && found->peer == &peer && found->is_source == std::is_same_v<T, Source>;
  return fits ? static_cast<T*>(found) : nullptr;
}

void Transfers::mark_own(Transfer& transfer, bool is_rma) {
  transfer.is_own = true;
  transfer.is_rma = is_rma;
  ++transfer.peer->own_transfers;
  if (is_rma) ++transfer.peer->own_rma_transfers;
}

void Transfers::finish(Transfer& transfer, const Error& cause) {
  transfer.peer->channel.release_rkey(transfer.rkey);
  if (!cause) {
    if (!transfer.is_source) Reporter::count_writes(transfer.regions);
    reporter_.succeed(transfer.report, *transfer.peer);
  } else if (transfer.regions[0] == nullptr) {
    // A failed RMA is its initiator's news, not the target's.
    reporter_.fail(transfer.report, transfer.peer, cause);
  }
  destroy(transfer);
}

void Transfers::destroy(Transfer& transfer) {
  if (transfer.is_own) --transfer.peer->own_transfers;
  if (transfer.is_rma) --transfer.peer->own_rma_transfers;
  ids_.remove(transfer.id);
  if (transfer.is_source) {
    sources_.destroy(static_cast<Source&>(transfer));
  } else {
    sinks_.destroy(static_cast<Sink&>(transfer));
  }
}

template <class Head>
void Transfers::announce(Peer& peer, const PacketHeader& header, const Head& head,
                         const Operation& operation) {
  const size_t ranges = header.length * sizeof(TargetRange);
  courier_.send(peer, header, sizeof head + ranges, [&](std::byte* payload) {
    std::memcpy(payload, &head, sizeof head);
    std::memcpy(payload + sizeof head, operation.ranges, ranges);
  });
}

void Transfers::offer(Peer& peer, Operation& operation) {
  const bool is_rma = operation.kind() == Kind::write;
  Source& source = begin(sources_, peer, operation.data, operation.report);
  mark_own(source, is_rma);
  source.copy = std::move(operation.copy);
  const size_t size = source.data.size();
  if (!source.copy && suits_direct(source.data, size))
    source.rkey = peer.channel.make_rkey(source.data.front(), size, Access::read);

  PacketHeader header = operation.header;
  header.kind = static_cast<uint8_t>(is_rma ? Kind::write_offer : Kind::offer);
  if (!is_rma) header.length = 0;
  if (source.report.entry.flags == 0) header.flags |= kInjected;
  announce(peer, header, Offer{source.id, size, source.rkey.buffer}, operation);
  if (peer.channel.is_local() && peer.takes_leads && peer.held.empty()) lead(source);
}

// Keeps the pipeline busy until the pull comes. A sink that is not ready drops these packets.
void Transfers::lead(Source& source) {
  const size_t chunk = source.peer->channel.link().chunk_size;
  while (source.led < kLeadPackets * chunk && source.led + chunk < source.data.size() &&
         send_chunk(source, Kind::lead, {source.led, source.led + chunk}))
    source.led += chunk;
}

bool Transfers::send_chunk(Source& source, Kind kind, Range range) {
  const Channel channel = source.peer->channel;
  std::byte* payload = channel.reserve(range.size());
  if (payload == nullptr) return false;
  channel.fill(payload, source.data, range.start, range.size());
  channel.commit(make_header(kind, source.sink, range.start), range.size());
  return true;
}

void Transfers::request_read(Peer& peer, Operation& operation) {
  Sink& sink = begin(sinks_, peer, operation.result, operation.report);
  mark_own(sink, true);
  sink.size = sink.data.size();
  sink.theirs = {0, sink.size};
  if (suits_direct(sink.data, sink.size)) {
    const bool possible = !peer.channel.is_local() || peer.channel.local().can_be_written();
    if (possible) plan(sink, read_planner_, 2);
    if (sink.method == CopyMethod::single)
      sink.rkey = peer.channel.make_rkey(sink.data.front(), sink.size, Access::write);
    if (!sink.rkey) sink.method = CopyMethod::pipelined;
  }
  PacketHeader header = operation.header;
  header.kind = static_cast<uint8_t>(Kind::read_offer);
  announce(peer, header, Pull{sink.id, 0, sink.size, sink.rkey.buffer}, operation);
}

void Transfers::plan(Sink& sink, CopyPlanner& planner, size_t methods) {
  sink.method = CopyMethod::single;
  if (!sink.peer->channel.is_local() || settings_.single_copy == SingleCopy::on) return;
  sink.planner = &planner;
  sink.method = planner.choose(sink.size, methods);
  sink.started = now();
}

void Transfers::accept(Peer& peer, const Offer& offer, const IoList& into, size_t size,
                       const Report& report, bool just_arrived, const RegionSet& regions) {
  if (peer.channel.is_local()) collect_written(peer);
  Sink& sink = begin(sinks_, peer, into, report);
  sink.regions = regions;
  sink.source = offer.source;
  sink.size = size;
  sink.ours = {0, size};
  const Channel channel = peer.channel;
  if (offer.buffer.address != 0 && suits_direct(into, size) &&
      (!channel.is_local() || channel.local().can_read())) {
    sink.remote = offer.buffer;
    plan(sink, offer_planner_, channel.is_local() && channel.local().can_be_written() ? 3 : 2);
  }
  if (sink.method == CopyMethod::split) {
    const size_t half = size / 2;
    sink.rkey = channel.make_rkey(into.front() + half, size - half, Access::write);
    if (sink.rkey) {
      sink.ours.end = half;
      pull(sink, {half, size});
    } else {
      sink.method = CopyMethod::single;
    }
  } else if (sink.method == CopyMethod::pipelined && size != 0) {
    if (just_arrived && size == offer.size) peer.lead_sink = sink.id;
    pull(sink, std::exchange(sink.ours, {}));
  }
  advance(sink);
}

// In a window of messages, word of these writes lies behind all the offers, and waiting for it
// would leave no guard for splitting those.
void Transfers::collect_written(Peer& peer) {
  auto each = peer.pulls.end();
  for (size_t seen = 0; seen < 2 * shm::kGuardCount && each != peer.pulls.begin(); ++seen) {
    Sink& sink = *std::prev(each);
    if (sink.rkey && peer.channel.local().was_written(sink.rkey)) {
      pulled(sink);
    } else {
      --each;
    }
  }
}

void Transfers::pulled(Sink& sink) {
  sink.theirs = {};
  sink.in_pulls.unlink();
  advance(sink);
}

void Transfers::pull(Sink& sink, Range range) {
  Peer& peer = *sink.peer;
  sink.theirs = range;
  const Pull request{sink.id, range.start, range.end, sink.rkey.buffer};
  PacketHeader header = make_header(Kind::pull, sink.source);
  if (peer.lead_sink == sink.id) header.flags = kTakesLead;
  courier_.send(peer, header, sizeof request,
                [&](std::byte* payload) { std::memcpy(payload, &request, sizeof request); });
  if (sink.remote.address == 0) return;
  if (peer.pulls.empty()) peer.data_came = true;
  peer.pulls.push_back(sink);
  if (!peer.in_pulling.is_linked()) pulling_.push_back(peer);
}

Direct Transfers::read(Sink& sink, Range range) {
  if (sink.remote.address == 0) return Direct::refused;
  const Direct outcome =
      sink.peer->channel.read(sink.data.front() + range.start, range.size(),
                              advanced(sink.remote, range.start), static_cast<Transfer*>(&sink));
  if (outcome == Direct::refused) {
    sink.remote = {};
    sink.planner = nullptr;
    sink.in_pulls.unlink();
  }
  return outcome;
}

void Transfers::advance(Sink& sink) {
  if (!sink.ours.empty()) {
    const Direct outcome = read(sink, sink.ours);
    sink.in_flight = outcome == Direct::started;
    if (outcome == Direct::finished) {
      sink.ours = {};
      // A source that has not begun its half by now is busy elsewhere.
      if (!sink.theirs.empty() && take_over(sink)) sink.theirs = {};
      if (!sink.theirs.empty() && sink.planner != nullptr) sink.own_time = now() - sink.started;
    } else if (outcome == Direct::refused && sink.theirs.empty()) {
      sink.peer->channel.release_rkey(sink.rkey);
      pull(sink, std::exchange(sink.ours, {}));
    }
  }
  if (!sink.ours.empty() || !sink.theirs.empty()) return;

  Peer& peer = *sink.peer;
  if (sink.source != 0) courier_.send(peer, make_status(Kind::done, sink.source, Status::ok));
  if (sink.planner != nullptr) {
    // Transfers from one peer take turns, and waiting for one's turn is no method's fault. But
    // a split one does its own half out of turn.
    const Nanos end = now();
    const Nanos start = std::max(sink.started, std::exchange(peer.last_transfer_end, end));
    sink.planner->record(sink.size, sink.method, std::max(end - start, sink.own_time));
  }
  finish(sink);
}

// Packets that the source sends all the same find no sink, and are dropped.
bool Transfers::take_over(Sink& sink) {
  shm::Link& link = sink.peer->channel.local();
  if (sink.rkey && !link.recall(sink.rkey)) return link.was_written(sink.rkey);
  return read(sink, sink.theirs) == Direct::finished;
}

void Transfers::take_over_stalled() {
  const Nanos time = now();
  for (auto each = pulling_.begin(); each != pulling_.end();) {
    Peer& peer = *each++;
    if (peer.pulls.empty()) {
      peer.in_pulling.unlink();
    } else if (std::exchange(peer.data_came, false)) {
      peer.last_data = time;
    } else if (time - peer.last_data > kStallPatience) {
      Sink& sink = peer.pulls.front();
      // If this fails the source is at work on it, or it can only come in packets.
      sink.in_pulls.unlink();
      if (take_over(sink)) pulled(sink);
    }
  }
}

void Transfers::on_data(Peer& peer, const Packet& packet) {
  peer.data_came = true;
  const bool is_lead = static_cast<Kind>(packet.header.kind) == Kind::lead;
  Sink* sink = find<Sink>(peer, is_lead ? peer.lead_sink : packet.header.tag);
  if (sink == nullptr) return;
  if (sink->theirs.empty() || packet.header.data != sink->theirs.start ||
      packet.size > sink->theirs.size())
    return peer.reject("data that was not asked for");
  sink->data.copy_in(sink->theirs.start, packet.payload, packet.size);
  peer.channel.count_pipelined(stats_, packet.size);
  sink->theirs.start += packet.size;
  if (sink->theirs.empty()) pulled(*sink);
}

void Transfers::on_pushed(Peer& peer, const Packet& packet) {
  peer.data_came = true;
  Sink* sink = find<Sink>(peer, packet.header.tag);
  if (sink == nullptr) return;
  const uint8_t status = packet.header.detail[0];
  if (status != 0 && sink->source == 0) return finish(*sink, status_error(status));
  if (status != 0 || !sink->rkey) return peer.reject("word of a write that was not allowed");
  pulled(*sink);
}

void Transfers::on_bequest(Peer& peer, const Packet& packet) {
  for (Transfer& transfer : peer.transfers) {
    if (transfer.is_source) continue;
    auto& sink = static_cast<Sink&>(transfer);
    if (sink.source == 0 || sink.source != packet.header.tag) continue;
    if (sink.in_flight || packet.size < sink.size)
      return peer.reject("a bequest that does not fit");
    sink.data.copy_in(0, packet.payload, sink.size);
    return finish(sink);
  }
}

void Transfers::serve_read(Peer& peer, const Pull& pull, const IoList& from, const Report& report,
                           const RegionSet& regions) {
  Source& source = begin(sources_, peer, from, report);
  source.regions = regions;
  push(source, pull);
}

void Transfers::on_pull(Peer& peer, const Packet& packet) {
  Source* source = find<Source>(peer, packet.header.tag);
  // It may have been bequeathed.
  if (source == nullptr) return;
  Pull pull;
  if (!PayloadReader(packet).take(pull) || !source->is_own || source->in_flight ||
      pull.start >= pull.end || pull.end > source->data.size())
    return peer.reject("a request for bytes that were not offered");
  peer.takes_leads = (packet.header.flags & kTakesLead) != 0;
  if (peer.takes_leads) {
    pull.start = std::min<uint64_t>(source->led, pull.end - 1);
    peer.channel.count_pipelined(stats_, pull.start);
  }
  push(*source, pull);
}

void Transfers::push(Source& source, const Pull& pull) {
  Peer& peer = *source.peer;
  source.sink = pull.sink;
  source.unsent = {pull.start, pull.end};
  source.in_streams.unlink();
  const Direct outcome =
      pull.buffer.address != 0 && source.data.contiguous()
          ? peer.channel.write(source.data.front() + pull.start, source.unsent.size(), pull.buffer,
                               static_cast<Transfer*>(&source))
          : Direct::refused;
  if (outcome == Direct::refused) {
    peer.streams.push_back(source);
    return courier_.mark_busy(peer);
  }
  // A link delivers a packet only after the writes before it.
  courier_.send(peer, make_status(Kind::pushed, pull.sink, Status::ok));
  source.in_flight = outcome == Direct::started;
  if (!source.in_flight && !source.is_own) finish(source);
}

unsigned Transfers::stream(Peer& peer) {
  unsigned packets = 0;
  for (; packets < kPacketsPerTurn && !peer.streams.empty(); ++packets) {
    Source& source = peer.streams.front();
    const size_t size = std::min<size_t>(source.unsent.size(), peer.channel.link().chunk_size);
    if (!send_chunk(source, Kind::data, {source.unsent.start, source.unsent.start + size})) break;
    peer.channel.count_pipelined(stats_, size);
    source.unsent.start += size;
    if (!source.unsent.empty()) continue;
    peer.streams.pop_front();
    if (!source.is_own) finish(source);
  }
  return packets;
}

void Transfers::on_done(Peer& peer, const Packet& packet) {
  Source* source = find<Source>(peer, packet.header.tag);
  if (source == nullptr) return;
  if (!source->is_own || source->in_flight)
    return peer.reject("word that an unfinished transfer is done");
  if (source->sink == 0) peer.takes_leads = false;
  const uint8_t status = packet.header.detail[0];
  finish(*source, status != 0 ? status_error(status) : Error());
}

void Transfers::direct_finished(Transfer& transfer) {
  transfer.in_flight = false;
  if (!transfer.is_source) {
    static_cast<Sink&>(transfer).ours = {};
    advance(static_cast<Sink&>(transfer));
  } else if (!transfer.is_own) {
    finish(transfer);
  }
}

void Transfers::bequeath(Peer& peer) {
  for (auto each = peer.transfers.begin(); each != peer.transfers.end();) {
    Transfer& transfer = *each++;
    if (!transfer.is_source || transfer.report.entry.flags != 0 || transfer.in_flight) continue;
    const size_t size = transfer.data.size();
    courier_.send(peer, make_header(Kind::bequest, transfer.id), size,
                  [&](std::byte* payload) { transfer.data.copy_out(0, payload, size); });
    finish(transfer);
  }
}

bool Transfers::revoke(Peer& peer, const memory::Region& region) {
  bool clear = true;
  for (auto each = peer.transfers.begin(); each != peer.transfers.end();) {
    Transfer& transfer = *each++;
    if (std::find(transfer.regions.begin(), transfer.regions.end(), &region) ==
        transfer.regions.end())
      continue;
    if (transfer.in_flight) {
      clear = false;
      continue;
    }
    courier_.send(
        peer,
        transfer.is_source
            ? make_status(Kind::pushed, static_cast<Source&>(transfer).sink, Status::region_closed)
            : make_status(Kind::done, static_cast<Sink&>(transfer).source, Status::region_closed));
    finish(transfer, status_error(static_cast<uint8_t>(Status::region_closed)));
  }
  return clear;
}

void Transfers::end_all(Peer& peer, const Error& cause) {
  while (!peer.transfers.empty()) {
    Transfer& transfer = peer.transfers.front();
    if (cause) {
      finish(transfer, cause);
    } else {
      peer.channel.release_rkey(transfer.rkey);
      Reporter::drop(transfer.report.shared);
      destroy(transfer);
    }
  }
}

}  // namespace keel::proto
