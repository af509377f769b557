// RMA and atomics. What fits in a packet is answered through Replies, and the rest goes by
// Rendezvous. The target checks every key here, on every path.
#pragma once

#include "memory/mapping_check.h"
#include "proto/tx.h"

namespace keel::proto {

struct ProtocolOptions;

class Rma {
 public:
  Rma(Protocols& protocols, memory::RegionTable& regions, const AuthKey& auth_key,
      const ProtocolOptions& options);

  // The initiator's side. Throws std::bad_alloc, having changed nothing.
  Attempt send(Request& request);

  // The target's side. These handlers throw std::bad_alloc before they have any effect.
  void on_write(Peer& peer, const Packet& packet);
  void on_read(Peer& peer, const Packet& packet);
  void on_atomic(Peer& peer, const Packet& packet);
  void on_write_rts(Peer& peer, const Packet& packet);
  void on_read_cts(Peer& peer, const Packet& packet);

  // Must follow the region's removal from the table, and come before it is destroyed.
  void forget(const memory::Region& region) noexcept {
    if (last_region_ == &region) last_region_ = nullptr;
    mappings_.forget(region.range());
  }
  // For the fragments and samples of a peer's large RMA. The `_later` functions return false if the
  // region's memory has been unmapped since the RMA began.
  bool load_later(const Link& link, std::byte* payload, const IoList& memory, Range part) noexcept;
  bool store_later(const IoList& memory, size_t offset, const Packet& packet) noexcept;
  bool sample_later(const IoList& memory, const memory::Samples& samples,
                    memory::Samples::Words& words) noexcept;
  // Must come after the write is reported, since whoever waits on a region's counter goes on at
  // once.
  static void count_writes(const RegionSet& regions) noexcept;

 private:
  Attempt send_by_packets(Request& request);

  struct Target {
    Status status = Status::ok;
    // The sum of the ranges, whether or not they are allowed.
    uint64_t size = 0;
    // `memory` and `regions` are complete only if all ranges are allowed.
    IoList memory;
    RegionSet regions{};
  };

  // Returns false if the ranges are malformed, as opposed to not allowed. Each must hold whole
  // elements of `unit` bytes, a power of two.
  bool resolve(const PacketHeader& header, PayloadReader& reader, uint64_t access, Target& target,
               size_t unit = 1);
  memory::Region* find_region(uint64_t key);
  bool load(const Link& link, std::byte* payload, const IoList& memory, Range part) const noexcept;
  bool store(const IoList& memory, size_t offset, const std::byte* from,
             size_t size) const noexcept;
  void refuse(Peer& peer, Status status);
  void require_room_to_report(const PacketHeader& header) const;
  Request& make_served(Peer& peer, const PacketHeader& header, uint64_t flags,
                       const Target& target);

  Protocols& protocols_;
  memory::RegionTable& regions_;
  const AuthKey auth_key_;
  const uint64_t served_access_;
  // Spares most operations a look-up in the region table, and the table's lock.
  memory::Region* last_region_ = nullptr;
  memory::MappingCheck mappings_;
};

}  // namespace keel::proto
