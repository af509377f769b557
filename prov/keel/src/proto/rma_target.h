// Carries out peers' RMA and atomics on our regions. Every key is checked here, on every path.
#pragma once

#include "proto/transfers.h"

namespace keel::proto {

class RmaTarget {
 public:
  RmaTarget(Courier& courier, Transfers& transfers, Reporter& reporter,
            memory::RegionTable& regions, Stats& stats)
      : courier_(courier),
        transfers_(transfers),
        reporter_(reporter),
        regions_(regions),
        stats_(stats) {}

  void on_write(Peer& peer, const Packet& packet);
  void on_read(Peer& peer, const Packet& packet);
  void on_atomic(Peer& peer, const Packet& packet);
  void on_write_offer(Peer& peer, const Packet& packet);
  void on_read_offer(Peer& peer, const Packet& packet);

 private:
  struct Target {
    Status status = Status::ok;
    // The sum of the ranges, whether or not they are allowed.
    uint64_t size = 0;
    // Both are complete only if all ranges are allowed.
    IoList memory;
    RegionSet regions{};
  };

  // Returns false if the ranges are malformed, as opposed to not allowed.
  bool resolve(const PacketHeader& header, PayloadReader& reader, uint64_t access, Target& target);
  void refuse(Peer& peer, Status status);

  Courier& courier_;
  Transfers& transfers_;
  Reporter& reporter_;
  memory::RegionTable& regions_;
  Stats& stats_;
};

}  // namespace keel::proto
