#include <rdma/fi_domain.h>

#include <atomic>
#include <cinttypes>

#include "proto/atomics.h"
#include "proto/fast_path.h"

namespace keel::proto {

static_assert(static_cast<int>(memory::Verdict::not_permitted) ==
              static_cast<int>(Status::not_permitted));

namespace {

// The initiator gets the error, but some MPIs abort without printing its text.
[[gnu::cold]] void log_refusal(const TargetRange& range, Status status) {
  // A warning comes once, so it leaves out the range, which may differ at every access.
  log::warn([&] {
    return format("refused access with key 0x%" PRIx64 ": %s", range.key,
                  status_error(status).what());
  });
  log::info([&] {
    return format("refused access to %" PRIu64 " bytes at 0x%" PRIx64 " with key 0x%" PRIx64 ": %s",
                  range.size, range.address, range.key, status_error(status).what());
  });
}

fi_cq_tagged_entry access_entry(uint64_t flags, const PacketHeader& header, size_t size) {
  const bool has_data = (header.flags & kHasData) != 0;
  return {nullptr, flags | (has_data ? FI_REMOTE_CQ_DATA : 0), size, nullptr, header.data, 0};
}

}  // namespace

Rma::Rma(Protocols& protocols, memory::RegionTable& regions, const AuthKey& auth_key,
         const ProtocolOptions& options)
    : protocols_(protocols),
      regions_(regions),
      auth_key_(auth_key),
      served_access_(options.served_access),
      mappings_(options.mapping_check, protocols.stats) {}

Attempt Rma::send(Request& request) {
  Peer& peer = *request.peer;
  if (peer.link->device_rma == nullptr) return send_by_packets(request);
  if (const std::optional<Attempt> attempt = protocols_.one_sided.try_start(request))
    return *attempt;
  const Attempt attempt = send_by_packets(request);
  if (attempt == Attempt::started) OneSidedRma::note_packet_rma(peer);
  return attempt;
}

Attempt Rma::send_by_packets(Request& request) {
  Peer& peer = *request.peer;
  Link& link = *peer.link;
  const RmaArguments& rma = request.rma();
  const size_t ranges = request.header.length * sizeof(TargetRange);
  const size_t operands = request.data.size() + rma.compare.size();
  if (operands > link.caps.packet_limit - ranges || rma.result.size() > link.caps.packet_limit ||
      link.caps.spares_copy(request.entry.len, request.desc))
    return protocols_.rendezvous.start_rma(request);

  std::byte* payload = protocols_.replies.has_room(peer, rma.result.size())
                           ? peer.reserve(ranges + operands)
                           : nullptr;
  if (payload == nullptr) return Attempt::no_room;
  for (size_t i = 0; i < request.header.length; ++i)
    std::memcpy(payload + i * sizeof(TargetRange), &rma.ranges[i], sizeof(TargetRange));
  if (request.data.size() != 0) link.fill(payload + ranges, request.data, 0, request.data.size());
  rma.compare.copy_out(0, payload + ranges + request.data.size(), rma.compare.size());
  peer.commit(request.header, ranges + operands, urgency_of(request.flags));
  link.eager_bytes += operands;
  protocols_.replies.await(request);
  return Attempt::started;
}

// Every peer has this endpoint's auth_key.
memory::Region* Rma::find_region(uint64_t key) {
  memory::Region* region = regions_.find(key);
  const bool is_hidden =
      region != nullptr && region->auth_key.present() && !region->auth_key.matches(auth_key_);
  return is_hidden ? nullptr : region;
}

inline bool Rma::resolve(const PacketHeader& header, PayloadReader& reader, uint64_t access,
                         Target& target, size_t unit) {
  if (header.length == 0 || header.length > kMostRanges) return false;
  for (size_t i = 0; i < header.length; ++i) {
    TargetRange range;
    if (!reader.take(range) || (range.size & (unit - 1)) != 0 ||
        __builtin_add_overflow(target.size, range.size, &target.size))
      return false;
    if (target.status != Status::ok) continue;
    if (last_region_ == nullptr || last_region_->key != range.key)
      last_region_ = find_region(range.key);
    target.status =
        last_region_ == nullptr ? Status::unknown_key
        : (access & ~served_access_) != 0
            ? Status::not_permitted
            : static_cast<Status>(last_region_->check(range.address, range.size, access));
    if (target.status == Status::ok &&
        !mappings_.admits(Range::of(last_region_->at(range.address), range.size),
                          (access & FI_REMOTE_WRITE) != 0, *last_region_))
      target.status = Status::not_mapped;
    if (target.status != Status::ok) [[unlikely]] {
      log_refusal(range, target.status);
      continue;
    }
    target.regions[i] = last_region_;
    target.memory.append(last_region_->at(range.address), range.size);
  }
  return true;
}

inline bool Rma::load(const Link& link, std::byte* payload, const IoList& memory,
                      Range part) const noexcept {
  if (protocols_.is_in_background()) [[unlikely]]
    return memory::MappingCheck::copy_out(memory, part.start, payload, part.size());
  link.fill(payload, memory, part.start, part.size());
  return true;
}

inline bool Rma::store(const IoList& memory, size_t offset, const std::byte* from,
                       size_t size) const noexcept {
  // Another thread that polls for this put must also see those that were ordered before it.
  std::atomic_thread_fence(std::memory_order_release);
  if (protocols_.is_in_background()) [[unlikely]]
    return memory::MappingCheck::copy_in(memory, offset, from, size);
  memory.copy_in(offset, from, size);
  return true;
}

bool Rma::load_later(const Link& link, std::byte* payload, const IoList& memory,
                     Range part) noexcept {
  return mappings_.still_admits(memory, part.start, part.size()) &&
         load(link, payload, memory, part);
}

bool Rma::store_later(const IoList& memory, size_t offset, const Packet& packet) noexcept {
  return mappings_.still_admits(memory, offset, packet.size) &&
         store(memory, offset, packet.payload, packet.size);
}

bool Rma::sample_later(const IoList& memory, const memory::Samples& samples,
                       memory::Samples::Words& words) noexcept {
  if (!mappings_.still_admits(memory, 0, memory.size())) return false;
  if (protocols_.is_in_background())
    return memory::MappingCheck::sample(memory.front(), samples, words);
  words = samples.read(memory.front());
  return true;
}

void Rma::refuse(Peer& peer, Status status) {
  protocols_.replies.reply(peer, 0, [&](std::byte*) { return status; });
}

inline void Rma::require_room_to_report(const PacketHeader& header) const {
  if ((header.flags & kHasData) != 0 && protocols_.completions.has_unreported())
    throw std::bad_alloc();
}

void Rma::count_writes(const RegionSet& regions) noexcept {
  for (auto region = regions.begin(); region != regions.end() && *region != nullptr; ++region) {
    auto* counter = static_cast<Counter*>((*region)->write_counter.load(std::memory_order_acquire));
    if (counter != nullptr && std::find(regions.begin(), region, *region) == region)
      counter->count(true);
  }
}

void Rma::on_write(Peer& peer, const Packet& packet) {
  PayloadReader reader(packet);
  Target target;
  if (!resolve(packet.header, reader, FI_REMOTE_WRITE, target) || target.size != reader.left())
    return peer.reject("a malformed write");
  if (target.status != Status::ok) return refuse(peer, target.status);
  require_room_to_report(packet.header);
  if (!store(target.memory, 0, reader.rest(), target.size)) return refuse(peer, Status::not_mapped);
  protocols_.replies.acknowledge(peer);
  peer.link->eager_bytes += target.size;
  protocols_.completions.report_access(
      access_entry(FI_RMA | FI_REMOTE_WRITE, packet.header, target.size), peer);
  count_writes(target.regions);
}

void Rma::on_read(Peer& peer, const Packet& packet) {
  PayloadReader reader(packet);
  Target target;
  if (!resolve(packet.header, reader, FI_REMOTE_READ, target) ||
      target.size > peer.link->caps.packet_limit)
    return peer.reject("a malformed read");
  if (target.status != Status::ok) return refuse(peer, target.status);
  require_room_to_report(packet.header);
  const auto fill = [&](std::byte* payload) {
    if (load(*peer.link, payload, target.memory, {0, target.size})) return Status::ok;
    // The packet is sent anyway, and must not leak what its buffer held before.
    std::memset(payload, 0, target.size);
    target.status = Status::not_mapped;
    return target.status;
  };
  if (!protocols_.replies.reply(peer, target.size, fill) || target.status != Status::ok) return;
  peer.link->eager_bytes += target.size;
  protocols_.completions.report_access(
      access_entry(FI_RMA | FI_REMOTE_READ, packet.header, target.size), peer);
}

void Rma::on_atomic(Peer& peer, const Packet& packet) {
  const unsigned datatype = packet.header.detail[0];
  const unsigned operation = packet.header.detail[1];
  const bool fetches = (packet.header.flags & kFetches) != 0;
  const bool compares = is_comparison(operation);
  const bool modifies = operation != FI_ATOMIC_READ;
  const AtomicForm form = !fetches   ? AtomicForm::plain
                          : compares ? AtomicForm::comparing
                                     : AtomicForm::fetching;
  const uint64_t access = (fetches ? FI_REMOTE_READ : 0) | (modifies ? FI_REMOTE_WRITE : 0);
  const size_t operands = (modifies ? 1 : 0) + (compares ? 1 : 0);

  PayloadReader reader(packet);
  Target target;
  if (!is_valid_atomic(datatype, operation, form) ||
      !resolve(packet.header, reader, access, target, datatype_size(datatype)) ||
      target.size > kAtomicLimit || reader.left() != target.size * operands)
    return peer.reject("a malformed atomic");
  // The kernel cannot do an atomic for us as it does a copy, and the monitor hears of an munmap
  // only afterwards.
  if (target.status == Status::ok && protocols_.is_in_background() &&
      !mappings_.probe(target.memory, modifies))
    target.status = Status::not_mapped;
  if (target.status != Status::ok) return refuse(peer, target.status);
  require_room_to_report(packet.header);
  const auto apply = [&](std::byte* result) {
    target.memory.visit(0, target.size, [&](std::byte* piece, size_t done, size_t size) {
      const std::byte* operand = reader.rest() + done;
      apply_atomic(datatype, operation,
                   {piece, modifies ? operand : nullptr, compares ? operand + target.size : nullptr,
                    result != nullptr ? result + done : nullptr, size});
    });
    return Status::ok;
  };
  if (!fetches) {
    apply(nullptr);
    protocols_.replies.acknowledge(peer);
  } else if (!protocols_.replies.reply(peer, target.size, apply)) {
    return;
  }
  peer.link->eager_bytes += reader.left() + (fetches ? target.size : 0);
  protocols_.completions.report_access(
      access_entry(FI_ATOMIC | (fetches ? FI_REMOTE_READ : FI_REMOTE_WRITE), packet.header,
                   target.size),
      peer);
  if (modifies) count_writes(target.regions);
}

Request& Rma::make_served(Peer& peer, const PacketHeader& header, uint64_t flags,
                          const Target& target) {
  protocols_.rendezvous.reserve();
  Request& request = protocols_.completions.make_request(
      nullptr, (header.flags & kHasData) != 0 ? FI_COMPLETION : 0);
  request.peer = &peer;
  request.desc = target.regions[0] != nullptr ? target.regions[0]->desc : memory::Desc::none;
  request.data = target.memory;
  request.entry = access_entry(flags, header, target.size);
  return request;
}

void Rma::on_write_rts(Peer& peer, const Packet& packet) {
  PayloadReader reader(packet);
  Rts rts;
  Target target;
  if (!reader.take(rts) || !resolve(packet.header, reader, FI_REMOTE_WRITE, target) ||
      target.size != rts.size || !protocols_.rendezvous.admits_rma(peer))
    return peer.reject("a malformed write, or too many");
  if (peer.is_replay()) rts.buffer = {};
  protocols_.rendezvous.serve_write(
      make_served(peer, packet.header, FI_RMA | FI_REMOTE_WRITE, target), rts, target.regions,
      target.status);
}

void Rma::on_read_cts(Peer& peer, const Packet& packet) {
  PayloadReader reader(packet);
  Cts cts;
  Target target;
  if (!reader.take(cts) || !resolve(packet.header, reader, FI_REMOTE_READ, target) ||
      cts.start != 0 || cts.end == 0 || cts.end != target.size ||
      !protocols_.rendezvous.admits_rma(peer))
    return peer.reject("a malformed read, or too many");
  Request& request = make_served(peer, packet.header, FI_RMA | FI_REMOTE_READ, target);
  if ((packet.header.flags & kRedone) != 0) {
    // The read was reported and counted the first time.
    request.entry.flags = 0;
    if (target.status == Status::ok) Rendezvous::distrust(request, target.size);
  }
  if (peer.is_replay()) cts.buffer = {};
  protocols_.rendezvous.serve_read(request, cts, target.regions, target.status,
                                   (packet.header.flags & kPulls) != 0);
}

}  // namespace keel::proto
