// RMA and atomics. What fits in a packet is answered through Replies, and the rest goes by
// Rendezvous. The target checks every key here, on every path.
#pragma once

#include "proto/tx.h"

namespace keel::proto {

class Rma {
 public:
  Rma(Protocols& protocols, memory::RegionTable& regions)
      : protocols_(protocols), regions_(regions) {}

  // The initiator's side. Throws std::bad_alloc, having changed nothing.
  Attempt send(Request& request);

  // The target's side. They throw std::bad_alloc before they have any effect.
  void on_write(Peer& peer, const Packet& packet);
  void on_read(Peer& peer, const Packet& packet);
  void on_atomic(Peer& peer, const Packet& packet);
  void on_write_rts(Peer& peer, const Packet& packet);
  void on_read_cts(Peer& peer, const Packet& packet);

  // Must follow the region's removal from the table, and come before it is destroyed.
  void forget(const memory::Region& region) noexcept {
    if (last_region_ == &region) last_region_ = nullptr;
  }
  static void count_writes(const RegionSet& regions) noexcept;

 private:
  struct Target {
    Status status = Status::ok;
    // The sum of the ranges, whether or not they are allowed.
    uint64_t size = 0;
    // Both are complete only if all ranges are allowed.
    IoList memory;
    RegionSet regions{};
  };

  // Returns false if the ranges are malformed, as opposed to not allowed. Each must hold whole
  // elements of `unit` bytes, a power of two.
  bool resolve(const PacketHeader& header, PayloadReader& reader, uint64_t access, Target& target,
               size_t unit = 1);
  void refuse(Peer& peer, Status status);
  void require_room_to_report(const PacketHeader& header) const;
  Request& make_served(Peer& peer, const PacketHeader& header, uint64_t flags,
                       const Target& target);

  Protocols& protocols_;
  memory::RegionTable& regions_;
  // Spares most operations the table, and its lock.
  memory::Region* last_region_ = nullptr;
};

}  // namespace keel::proto
