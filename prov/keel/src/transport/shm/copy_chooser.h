// Chooses how a large payload crosses to a peer on this node, from how long real traffic takes.
//
// No constant would do. CMA costs a page walk, and packets cost traffic between two cores and need
// both to be running. Reusing a line that the reader's core still holds can cost four times as
// much as copying to it, and between sockets or chiplets even memory is closer than the other
// core's cache. These costs differ threefold between placements on one machine. Timing real
// traffic adds nothing to start-up and follows such changes.
//
// The receiver decides both the method, for each size, and the Staging of packets, for each link.
// The staging is timed by the packet, since eager messages use it too and have no end to time.
#pragma once

#include <array>

#include "transport/shm/ring.h"

namespace keel::shm {

constexpr size_t kCopyMethods = 3;

// The writer's part. It follows the reader's choice, and now and then tries another staging.
class StagingTrials {
 public:
  struct Plan {
    Staging staging;
    bool timed;
  };

  Plan plan(Staging leader) const;
  void count(uint32_t size);

 private:
  // A link that carries less than this never touches the bounce buffer.
  int32_t until_trial_ = 1 << 20;
  int32_t interval_ = 128 << 10;
  int32_t trial_left_ = 0;
  int32_t until_sample_ = 0;
  uint32_t on_trial_ = kStagings - 1;
};

class CopyChooser {
 public:
  // What it knows of one link.
  class LinkState {
   public:
    Staging staging() const { return staging_; }

   private:
    friend class CopyChooser;

    float cost_of(Staging staging) const;
    bool is_measured(Staging staging) const {
      return costs_[static_cast<size_t>(staging)].back() != 0;
    }

    Staging staging_ = Staging::ring;
    // The latest times per byte, newest first; 0 until there is one.
    std::array<std::array<float, 3>, kStagings> costs_{};
    Nanos last_sample_ = 0;
    // What had been read from the bounce buffer when it was last seen to lie idle.
    uint32_t cold_from_ = 0;
    Nanos last_transfer_end_ = 0;
  };

  struct PacketSample {
    Staging staging;
    size_t size;
    // Writing it and fetching it.
    Nanos elapsed;
    // All that the link has read from the bounce buffer so far.
    uint32_t bounce_bytes;
  };

  explicit CopyChooser(Clock clock) : clock_(clock) {}

  // Considers the first `methods` methods: mostly the best, now and then a rival.
  CopyPlan plan(size_t size, Copier copier, size_t methods);
  void record_transfer(LinkState& link, const CopyPlan& plan, size_t size);
  void record_packet(LinkState& link, const PacketSample& sample) const;

  // Both are for messages. The time is 0 if the method has not been tried at this size.
  CopyMethod best(size_t size) const { return class_of(size, Copier::sink).best(kCopyMethods); }
  double nanos_per_byte(size_t size, CopyMethod method) const {
    return class_of(size, Copier::sink).cost[static_cast<size_t>(method)];
  }

 private:
  static constexpr uint32_t kShortestInterval = 32;

  struct SizeClass {
    CopyMethod best(size_t methods) const;
    CopyMethod choose(size_t methods);

    std::array<float, kCopyMethods> cost{};
    uint32_t chosen = 0;
    uint32_t until_trial = kShortestInterval;
    uint32_t interval = kShortestInterval;
    uint32_t trials = 0;
    // The bytes that the pipeline may yet carry, in the lead, before its time is taken as it is.
    size_t probation = kBounceBytes;
    CopyMethod incumbent = CopyMethod::pipelined;
  };

  const SizeClass& class_of(size_t size, Copier copier) const;
  SizeClass& class_of(size_t size, Copier copier);

  const Clock clock_;
  // For each copier, one for each power of two from 16 KiB; the last takes all that are larger.
  std::array<std::array<SizeClass, 11>, 2> classes_;
};

}  // namespace keel::shm
