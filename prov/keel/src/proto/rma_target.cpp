#include "proto/rma_target.h"

#include <rdma/fi_domain.h>

#include <cinttypes>

#include "base/log.h"
#include "proto/atomics.h"

namespace keel::proto {

static_assert(static_cast<int>(memory::Verdict::not_permitted) ==
              static_cast<int>(Status::not_permitted));

namespace {

// The initiator gets the error, but some MPIs abort without printing its text.
[[gnu::cold]] void log_refusal(const TargetRange& range, Status status) {
  log::warn(format(
      "refused access to %" PRIu64 " bytes at 0x%" PRIx64 " with key 0x%" PRIx64 ": %s", range.size,
      range.address, range.key, status_error(static_cast<uint8_t>(status)).what()));
}

}  // namespace

inline bool RmaTarget::resolve(const PacketHeader& header, PayloadReader& reader, uint64_t access,
                               Target& target) {
  if (header.length == 0 || header.length > kMostRanges) return false;
  for (size_t i = 0; i < header.length; ++i) {
    TargetRange range;
    if (!reader.take(range) || __builtin_add_overflow(target.size, range.size, &target.size))
      return false;
    if (target.status != Status::ok) continue;
    const auto found = regions_.find(range.key, range.address, range.size, access);
    target.status = static_cast<Status>(found.verdict);
    if (target.status != Status::ok) [[unlikely]]
      log_refusal(range, target.status);
    target.regions[i] = found.region;
    target.memory.append(found.data, range.size);
  }
  return true;
}

void RmaTarget::refuse(Peer& peer, Status status) {
  courier_.reply(peer, status, 0, [](std::byte*) {});
}

void RmaTarget::on_write(Peer& peer, const Packet& packet) {
  PayloadReader reader(packet);
  Target target;
  if (!resolve(packet.header, reader, FI_REMOTE_WRITE, target) || target.size != reader.left())
    return peer.reject("a malformed write");
  if (target.status != Status::ok) return refuse(peer, target.status);
  target.memory.copy_in(0, reader.rest(), target.size);
  courier_.acknowledge(peer);
  peer.channel.count_eager(stats_, target.size);
  Reporter::count_writes(target.regions);
  reporter_.succeed(Reporter::access_report(FI_RMA | FI_REMOTE_WRITE, packet.header, target.size),
                    peer);
}

void RmaTarget::on_read(Peer& peer, const Packet& packet) {
  PayloadReader reader(packet);
  Target target;
  if (!resolve(packet.header, reader, FI_REMOTE_READ, target) ||
      target.size > peer.channel.link().packet_limit)
    return peer.reject("a malformed read");
  if (target.status != Status::ok) return refuse(peer, target.status);
  courier_.reply(peer, Status::ok, target.size, [&](std::byte* payload) {
    peer.channel.fill(payload, target.memory, 0, target.size);
  });
  peer.channel.count_eager(stats_, target.size);
  reporter_.succeed(Reporter::access_report(FI_RMA | FI_REMOTE_READ, packet.header, target.size),
                    peer);
}

void RmaTarget::on_atomic(Peer& peer, const Packet& packet) {
  const unsigned datatype = packet.header.detail[0];
  const unsigned operation = packet.header.detail[1];
  const bool fetches = (packet.header.flags & kFetches) != 0;
  const bool compares = is_comparison(operation);
  const bool modifies = operation != FI_ATOMIC_READ;
  const AtomicForm form = !fetches   ? AtomicForm::plain
                          : compares ? AtomicForm::comparing
                                     : AtomicForm::fetching;

  PayloadReader reader(packet);
  Target target;
  if (!is_valid_atomic(datatype, operation, form) ||
      !resolve(packet.header, reader,
               (fetches ? FI_REMOTE_READ : 0) | (modifies ? FI_REMOTE_WRITE : 0), target) ||
      target.size > kAtomicLimit ||
      reader.left() != target.size * (compares   ? 2
                                      : modifies ? 1
                                                 : 0))
    return peer.reject("a malformed atomic");
  if (target.status != Status::ok) return refuse(peer, target.status);

  const auto apply = [&](std::byte* result) {
    target.memory.visit(0, target.size, [&](std::byte* piece, size_t done, size_t size) {
      const std::byte* operand = reader.rest() + done;
      apply_atomic(datatype, operation,
                   {piece, modifies ? operand : nullptr, compares ? operand + target.size : nullptr,
                    result != nullptr ? result + done : nullptr, size});
    });
  };
  if (fetches) {
    courier_.reply(peer, Status::ok, target.size, apply);
  } else {
    apply(nullptr);
    courier_.acknowledge(peer);
  }
  peer.channel.count_eager(stats_, reader.left() + (fetches ? target.size : 0));
  if (modifies) Reporter::count_writes(target.regions);
  reporter_.succeed(
      Reporter::access_report(FI_ATOMIC | (fetches ? FI_REMOTE_READ : FI_REMOTE_WRITE),
                              packet.header, target.size),
      peer);
}

void RmaTarget::on_write_offer(Peer& peer, const Packet& packet) {
  PayloadReader reader(packet);
  Offer offer;
  Target target;
  if (!reader.take(offer) || offer.source == 0 ||
      !resolve(packet.header, reader, FI_REMOTE_WRITE, target) || target.size != offer.size)
    return peer.reject("a malformed write");
  if (target.status != Status::ok)
    return courier_.send(peer, make_status(Kind::done, offer.source, target.status));
  transfers_.accept(peer, offer, target.memory, target.size,
                    Reporter::access_report(FI_RMA | FI_REMOTE_WRITE, packet.header, target.size),
                    true, target.regions);
}

void RmaTarget::on_read_offer(Peer& peer, const Packet& packet) {
  PayloadReader reader(packet);
  Pull pull;
  Target target;
  if (!reader.take(pull) || !resolve(packet.header, reader, FI_REMOTE_READ, target) ||
      pull.start != 0 || pull.end == 0 || pull.end != target.size)
    return peer.reject("a malformed read");
  if (target.status != Status::ok)
    return courier_.send(peer, make_status(Kind::pushed, pull.sink, target.status));
  transfers_.serve_read(
      peer, pull, target.memory,
      Reporter::access_report(FI_RMA | FI_REMOTE_READ, packet.header, target.size), target.regions);
}

}  // namespace keel::proto
