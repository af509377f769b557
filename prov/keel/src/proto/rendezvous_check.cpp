// Checking that a device has moved the right bytes; memory/samples.h says how. If it has not, both
// ends drop their registrations, and the bytes come again in packets.
//
// A put is not checked. Its target may see the bytes and change them at once, so a difference would
// prove nothing, and the put must not land twice.
#include "association/associations.h"
#include "memory/cache.h"
#include "proto/protocols.h"

namespace keel::proto {
namespace {

using memory::Samples;

// Both ends must agree on the seed, and the source of a pushed read has no id that the sink knows.
Samples samples_of(const RendezvousEnd& end, size_t size) {
  const bool is_source = end.role == RendezvousEnd::Role::source;
  const bool takes_partners = is_source ? end.is_pushed_read() : end.partner.has_value();
  return {size, static_cast<uint64_t>(takes_partners ? *end.partner : end.id)};
}

}  // namespace

// Adds `end` to `checked_`. Returns a neighbour in that index whose buffer overlaps, or null.
const RendezvousEnd* Rendezvous::enter_checked(End& end) noexcept {
  end.in_checked.unlink();
  end.start = end.request.data.front();
  const auto place = checked_.insert(end);
  const auto next = std::next(place);
  if (next != checked_.end() && next->start < end.start + end.size) return &*next;
  if (place == checked_.begin()) return nullptr;
  const End& previous = *std::prev(place);
  return previous.start + previous.size > end.start ? &previous : nullptr;
}

void Rendezvous::take_samples(End& source, size_t size) noexcept {
  source.digest = 0;
  if (!source.request.peer->link->caps.keeps_pages || size < Samples::kSmallestSize ||
      source.purpose == End::Purpose::own_rma)
    return;
  // Benchmarks send a buffer while they receive into it, so that its samples would mean nothing.
  source.size = size;
  const End* sharer = enter_checked(source);
  if (sharer != nullptr && sharer->role == End::Role::sink) return;
  const Samples samples = samples_of(source, size);
  const std::byte* data = source.request.data.front();
  Samples::Words words;
  if (source.purpose != End::Purpose::peer_rma) {
    words = samples.read(data);
  } else if (!protocols_.rma.sample_later(source.request.data, samples, words)) {
    return;
  }
  source.digest = Samples::digest_of(words);
}

// Benchmarks have many transfers share one buffer, and a sink must not spoil another's bytes.
void Rendezvous::prepare_check(End& sink) noexcept {
  if (!sink.request.peer->link->caps.keeps_pages || sink.size < Samples::kSmallestSize ||
      sink.purpose == End::Purpose::peer_rma || sink.in_checked.is_linked())
    return;
  sink.is_spoiled = enter_checked(sink) == nullptr;
  if (sink.is_spoiled) samples_of(sink, sink.size).toggle(sink.start);
}

void Rendezvous::undo_spoiling(End& sink) noexcept {
  if (std::exchange(sink.is_spoiled, false) && !sink.request.is_abandoned())
    samples_of(sink, sink.size).toggle(sink.start);
}

// Once the endpoint is closing, the application may have freed the buffer.
bool Rendezvous::passes_check(End& sink) noexcept {
  const Samples::Digest expected = std::exchange(sink.digest, 0);
  sink.is_spoiled = false;
  return expected == 0 || !sink.in_checked.is_linked() || sink.request.is_abandoned() ||
         protocols_.is_closing() ||
         Samples::digest_of(samples_of(sink, sink.size).read(sink.start)) == expected;
}

// Any other device that has registered the buffer is likely to have the same old pages.
void Rendezvous::distrust(const Request& request, size_t size) noexcept {
  const LocalBuffer buffer = request.part({0, size});
  request.peer->link->direct->distrust(buffer);
  for (const association::TransportSlot& slot : request.peer->owner->transports)
    if (memory::Cache* cache = slot.driver->cache()) cache->invalidate(buffer.range());
}

void Rendezvous::ask_again(End& sink) noexcept {
  ++protocols_.stats.transfers_redone;
  if (Link* link = sink.request.peer->link) {
    if (sink.rkey) link->direct->release_rkey(std::exchange(sink.rkey, {}));
    distrust(sink.request, sink.size);
  }
  sink.forget_remote();
  sink.in_checked.unlink();
  sink.has_failed_check = true;
  sink.takes_early = false;
  ask_for(sink, {0, sink.size});
}

}  // namespace keel::proto
