#include "proto/inbox.h"

namespace keel::proto {
namespace {

// Copies the part of a packet that the receive has room for.
void place(const IoList& into, size_t offset, const std::byte* data, size_t size) {
  if (offset < into.size()) into.copy_in(offset, data, std::min(size, into.size() - offset));
}

}  // namespace

Report Inbox::report_for(const Receive& receive, const PacketHeader& header, size_t size) {
  const size_t held = std::min(size, receive.into.size());
  const bool discards = (receive.flags & FI_DISCARD) != 0;
  return {{receive.context, completion_flags(receive.flags, header), discards ? size : held,
           receive.into.front(), header.data, header.tag},
          (receive.flags & FI_COMPLETION) != 0,
          receive.shared,
          discards ? 0 : size - held};
}

void Inbox::post_any(const ReceiveRequest& request) {
  Matcher& matcher = matcher_for(request.flags);
  Receive& receive = make_receive(request);
  const bool is_shared = (request.flags & FI_MULTI_RECV) != 0;
  if (Waiting* waiting = is_shared ? nullptr : matcher.find_waiting(receive.pattern)) {
    matcher.remove(*waiting);
    return deliver(static_cast<Arrival&>(*waiting), receive);
  }
  enlist(receive);
  if (is_shared) fill_shared(receive);
  if (request.source != nullptr && request.source->failure) fail_receives_from(*request.source);
}

// Starts from the receive that the matcher has found, if any.
Receive* Inbox::take_receive(Peer& peer, const PacketHeader& header, size_t size, Receive* found) {
  for (; found != nullptr; found = find_receive(peer, header)) {
    if (found->shared == nullptr) return unpost(*found), found;
    if (Receive* part = carve(*found, size)) return part;
  }
  return nullptr;
}

// Returns null, and releases the buffer, if it is in use and the message should go in the next.
Receive* Inbox::carve(Receive& buffer, size_t size) {
  const size_t room = buffer.into.size();
  if (size > room && buffer.shared->used) return release_buffer(buffer), nullptr;
  const size_t taken = std::min(size, room);
  Receive& part =
      make_receive({{buffer.into.front(), taken}, 0, 0, nullptr, buffer.context, buffer.flags});
  part.shared = buffer.shared;
  ++buffer.shared->users;
  buffer.shared->used = true;
  buffer.into = {buffer.into.front() + taken, room - taken};
  if (buffer.into.size() < std::max<size_t>(least_shared_room, 1)) release_buffer(buffer);
  return &part;
}

void Inbox::release_buffer(Receive& buffer) {
  unpost(buffer);
  if (buffer.shared->users == 1)
    reporter_.announce({buffer.context, FI_MULTI_RECV, 0, nullptr, 0, 0}, nullptr);
  Reporter::drop(buffer.shared);
  receives_.destroy(buffer);
}

void Inbox::fill_shared(Receive& buffer) {
  buffer.shared = new SharedBuffer;
  Matcher& matcher = matcher_for(buffer.flags);
  const Pattern pattern = buffer.pattern;
  // No earlier receive matches a waiting message, so this finds the buffer until it is released.
  while (auto* arrival = static_cast<Arrival*>(matcher.find_waiting(pattern))) {
    Peer& peer = *arrival->peer;
    Receive* part =
        take_receive(peer, arrival->header, arrival->size, find_receive(peer, arrival->header));
    if (part == nullptr) return;
    matcher.remove(*arrival);
    deliver(*arrival, *part);
  }
}

void Inbox::peek(const ReceiveRequest& request) {
  Matcher& matcher = matcher_for(request.flags);
  auto* arrival =
      static_cast<Arrival*>(matcher.find_waiting({request.tag, request.ignore, request.source}));
  if (arrival == nullptr) {
    const fi_cq_tagged_entry entry{
        request.context, FI_RECV | (request.flags & kMessageKinds), 0, nullptr, 0, request.tag};
    if (request.source != nullptr && request.source->failure)
      return reporter_.announce_failure(entry, request.source, {request.source->failure, 0});
    return reporter_.announce_failure(entry, nullptr, {{FI_ENOMSG, "no message"}, 0});
  }
  if ((request.flags & (FI_CLAIM | FI_DISCARD)) != 0) matcher.remove(*arrival);
  if ((request.flags & FI_DISCARD) != 0) return deliver(*arrival, make_receive(request));
  if ((request.flags & FI_CLAIM) != 0) claimed_.emplace(request.context, arrival);
  const PacketHeader& header = arrival->header;
  reporter_.announce({request.context, completion_flags(request.flags, header), arrival->size,
                      nullptr, header.data, header.tag},
                     arrival->peer);
}

void Inbox::receive_claimed(const ReceiveRequest& request) {
  const auto claim = claimed_.find(request.context);
  if (claim == claimed_.end())
    throw Error(FI_EINVAL, "FI_CLAIM: no peek has claimed a message for this context");
  Arrival& arrival = *claim->second;
  claimed_.erase(claim);
  deliver(arrival, make_receive(request));
}

void Inbox::fail(Receive& receive, Peer* peer, const Error& cause) {
  unpost(receive);
  reporter_.fail(report_for(receive, make_header(Kind::message, receive.pattern.tag), 0), peer,
                 cause);
  receives_.destroy(receive);
}

bool Inbox::cancel(void* context) {
  for (Matcher& matcher : matchers_) {
    for (Wanted& wanted : matcher.wanted()) {
      auto& receive = static_cast<Receive&>(wanted);
      if (receive.context != context) continue;
      fail(receive, nullptr, {FI_ECANCELED, "the receive was cancelled"});
      return true;
    }
  }
  return false;
}

void Inbox::fail_receives_from(Peer& peer) {
  if (Arrival* arrival = std::exchange(peer.assembling, nullptr);
      arrival != nullptr && arrival->receive != nullptr)
    complete(*arrival, peer.failure);
  for (Matcher& matcher : matchers_) {
    for (auto each = matcher.wanted().begin();
         each != matcher.wanted().end() && peer.directed_receives != 0;) {
      auto& receive = static_cast<Receive&>(*each++);
      if (source_of(receive) == &peer) fail(receive, &peer, peer.failure);
    }
  }
}

void Inbox::on_any_message(Peer& peer, const Packet& packet, Receive* found) {
  const size_t size = packet.header.length;
  if (packet.size > size) return peer.reject("a message that is longer than it announced");
  Receive* receive = take_receive(peer, packet.header, size, found);
  Arrival& arrival = make_arrival(peer, packet.header, size);
  arrival.charged = true;
  arrival.receive = receive;
  if (receive == nullptr) {
    make_storage(arrival);
    keep(arrival);
  }
  peer.assembling = &arrival;
  append(arrival, packet);
}

void Inbox::on_more(Peer& peer, const Packet& packet) {
  Arrival* arrival = peer.assembling;
  if (arrival == nullptr || packet.size > arrival->size - arrival->filled)
    return peer.reject("more of a message than it announced");
  append(*arrival, packet);
}

void Inbox::append(Arrival& arrival, const Packet& packet) {
  Peer& peer = *arrival.peer;
  place(
      arrival.receive != nullptr ? arrival.receive->into : IoList(arrival.storage(), arrival.size),
      arrival.filled, packet.payload, packet.size);
  peer.channel.count_eager(stats_, packet.size);
  arrival.filled += packet.size;
  if (arrival.filled < arrival.size) return;
  peer.assembling = nullptr;
  if ((arrival.header.flags & kWantsAck) != 0) courier_.acknowledge(peer);
  if (arrival.receive != nullptr) complete(arrival);
}

void Inbox::on_offer(Peer& peer, const Packet& packet) {
  Offer offer;
  const bool is_injected = (packet.header.flags & kInjected) != 0;
  if (!PayloadReader(packet).take(offer) || offer.source == 0 || peer.assembling != nullptr ||
      (is_injected && offer.size > kInjectLimit))
    return peer.reject("a malformed offer");
  ++stats_.messages_received;
  Arrival& arrival = make_arrival(peer, packet.header, offer.size);
  arrival.offered = true;
  arrival.offer = offer;
  if (Receive* receive =
          take_receive(peer, packet.header, offer.size, find_receive(peer, packet.header)))
    return deliver(arrival, *receive, true);
  keep(arrival);
  if (is_injected) peer.injected_offers.push_back(arrival);
}

// Bequests come in the order of their offers, so the search ends at the first.
void Inbox::on_bequest(Peer& peer, const Packet& packet) {
  for (Arrival& arrival : peer.injected_offers) {
    if (arrival.offer.source != packet.header.tag) continue;
    if (packet.size != arrival.size) return peer.reject("a bequest of the wrong size");
    make_storage(arrival);
    place({arrival.storage(), arrival.size}, 0, packet.payload, packet.size);
    arrival.filled = arrival.size;
    arrival.offered = false;
    return arrival.in_peer.unlink();
  }
  transfers_.on_bequest(peer, packet);
}

Arrival& Inbox::make_arrival(Peer& peer, const PacketHeader& header, size_t size) {
  Arrival& arrival = arrivals_.make();
  arrival.tag = header.tag;
  arrival.source = arrival.peer = &peer;
  arrival.header = header;
  arrival.size = size;
  ++peer.holds;
  return arrival;
}

void Inbox::make_storage(Arrival& arrival) {
  if (arrival.size <= kFreePayload) return;
  arrival.large = std::make_unique_for_overwrite<std::byte[]>(arrival.size);
  stats_.unexpected_bytes += arrival.size;
}

void Inbox::free_storage(Arrival& arrival) {
  if (arrival.large) stats_.unexpected_bytes -= arrival.size;
  arrival.large.reset();
}

void Inbox::keep(Arrival& arrival) {
  matcher_for(arrival.header).add(arrival);
  ++stats_.messages_unexpected;
}

void Inbox::deliver(Arrival& arrival, Receive& receive, bool just_arrived) {
  Peer& peer = *arrival.peer;
  arrival.receive = &receive;
  if ((arrival.offered || arrival.filled < arrival.size) && peer.failure)
    return complete(arrival, peer.failure);
  if (arrival.offered) {
    transfers_.accept(peer, arrival.offer, receive.into,
                      std::min(arrival.size, receive.into.size()),
                      report_for(receive, arrival.header, arrival.size), just_arrived);
    return destroy(arrival);
  }
  place(receive.into, 0, arrival.storage(), arrival.filled);
  free_storage(arrival);
  if (arrival.filled == arrival.size) complete(arrival);
}

void Inbox::complete(Arrival& arrival, const Error& cause) {
  const Report report = report_for(*arrival.receive, arrival.header, arrival.size);
  if (cause) {
    reporter_.fail(report, arrival.peer, cause);
  } else {
    reporter_.succeed(report, *arrival.peer);
  }
  if (arrival.charged) courier_.repay(*arrival.peer, arrival.size);
  destroy(arrival);
}

void Inbox::destroy(Arrival& arrival) {
  free_storage(arrival);
  --arrival.peer->holds;
  if (arrival.receive != nullptr) receives_.destroy(*arrival.receive);
  arrivals_.destroy(arrival);
}

void Inbox::clear(PeerTable& peers) {
  for (Peer& peer : peers.all()) {
    Arrival* arrival = std::exchange(peer.assembling, nullptr);
    if (arrival == nullptr || arrival->receive == nullptr) continue;
    Reporter::drop(arrival->receive->shared);
    destroy(*arrival);
  }
  for (const auto& [context, arrival] : claimed_) destroy(*arrival);
  for (Matcher& matcher : matchers_)
    while (!matcher.waiting().empty()) destroy(static_cast<Arrival&>(matcher.waiting().front()));
  drop_receives();
}

void Inbox::drop_receives() {
  for (Matcher& matcher : matchers_) {
    while (!matcher.wanted().empty()) {
      auto& receive = static_cast<Receive&>(matcher.wanted().front());
      unpost(receive);
      Reporter::drop(receive.shared);
      receives_.destroy(receive);
    }
  }
}

}  // namespace keel::proto
