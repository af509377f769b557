// Chooses how a large payload crosses to a peer on this node, from how long real traffic takes.
//
// No constant would do. CMA costs a page walk, and packets cost traffic between two cores and need
// both to be running. Reusing a line that the reader's core still holds can cost four times as
// much as copying to it, and between sockets or chiplets even memory is closer than the other
// core's cache. These costs differ threefold between placements on one machine. Timing real
// traffic adds nothing to start-up and follows such changes.
//
// The receiver makes three choices. The method of a rendezvous is timed apart for each size and
// CopyCase. The Staging of packets is chosen for each link, and timed by the packet, since eager
// messages use it too and have no end to time. And for eager packets whose bytes are sent again,
// offers (offer.h) compete with that staging.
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

  Plan plan(Staging fastest) const;
  void count(uint32_t size, bool admits_trials);

 private:
  // A link that carries less than this never touches the bounce buffer.
  int32_t until_trial_ = 1 << 20;
  int32_t interval_ = 128 << 10;
  int32_t trial_left_ = 0;
  int32_t until_sample_ = 0;
  uint32_t on_trial_ = kStagings - 1;
};

// The writer's part for offers: it follows the reader's preference, and now and then tries the
// opposite. It is asked for each message that could be an offer.
class OfferTrials {
 public:
  bool plan(bool prefers_offers);

 private:
  uint32_t messages_ = 0;
};

class CopyChooser {
 public:
  // What the chooser knows of one link.
  class LinkState {
   public:
    Staging staging() const { return staging_; }
    Advice advice() const { return {staging_, may_bounce_, prefers_offers_}; }

   private:
    friend class CopyChooser;

    float cost_of(Staging staging) const;
    bool is_measured(Staging staging) const {
      return costs_[static_cast<size_t>(staging)].back() != 0;
    }

    Staging staging_ = Staging::ring;
    // The latest times per byte, newest first; 0 until there is one.
    std::array<std::array<float, 3>, kStagings> costs_{};
    std::array<float, 3> offer_costs_{};
    bool prefers_offers_ = false;
    bool may_bounce_ = false;
    // The numbers of its last two samples among those of all links, newest first.
    std::array<uint64_t, 2> turns_{};
    Nanos last_sample_ = 0;
    // PacketSample::bounce_bytes when the bounce buffer was last seen to lie idle.
    uint32_t cold_from_ = 0;
    Nanos last_transfer_end_ = 0;
  };

  struct PacketSample {
    Staging staging;
    size_t size;
    // The writer's time to write the payload, plus the reader's time to fetch it.
    Nanos elapsed;
    // All that the link has read from the bounce buffer so far.
    uint32_t bounce_bytes;
  };

  explicit CopyChooser(Clock clock) : clock_(clock) {}

  // Considers the first `methods` methods: mostly the best, now and then a rival.
  CopyPlan plan(size_t size, CopyCase of, size_t methods);
  void record_transfer(LinkState& link, const CopyPlan& plan, size_t size);
  void record_packet(LinkState& link, const PacketSample& sample) const;
  // `elapsed` is empty if the writer gave up waiting and copied the payload to the ring.
  static void record_offer(LinkState& link, size_t size, std::optional<Nanos> elapsed);

  // A bounce buffer counts as resident memory of each rank that reads it. So only a few links may
  // use their peers' bounce buffers: those that bring a good share of our bulk data. Call this
  // after each `record_packet`. It returns the link that it evicts, if any.
  LinkState* admit(LinkState& link);
  void forget(const LinkState& link);

  // The best method for messages like the latest one of this size.
  CopyMethod best(size_t size) const { return latest(size).best(kCopyMethods, true); }
  // For messages like the latest one of this size. It is 0 if `method` has not been tried for them.
  double nanos_per_byte(size_t size, CopyMethod method) const {
    return latest(size).cost[static_cast<size_t>(method)];
  }

 private:
  static constexpr uint32_t kShortestInterval = 32;

  struct SizeClass {
    CopyMethod best(size_t methods, bool trusts_pipeline) const;
    CopyMethod choose(size_t methods);

    std::array<float, kCopyMethods> cost{};
    // Applied in `best` and not to `cost`, since fi_ext_keel.h reports the times as measured.
    float single_copy_weight = 1;
    uint32_t chosen = 0;
    uint32_t until_trial = kShortestInterval;
    uint32_t interval = kShortestInterval;
    uint32_t trials = 0;
    // The bytes that the pipeline may yet carry as the chosen method before its warm-up discount
    // ends.
    size_t probation = kBounceBytes;
    CopyMethod incumbent = CopyMethod::pipelined;
    // The best method without the pipeline's warm-up discount.
    CopyMethod proven = CopyMethod::pipelined;
    // The rival whose trial goes on for one more transfer.
    std::optional<CopyMethod> on_trial;
  };

  struct Classes {
    static size_t place_of(CopyCase of) {
      return 4 * static_cast<size_t>(of.transfer) + (of.is_huge ? 2 : 0) + (of.is_repeat ? 1 : 0);
    }

    std::array<SizeClass, 12> all;
    CopyCase last_message;
  };

  static size_t index_of(size_t size);
  SizeClass& class_of(size_t size, const CopyPlan& plan);
  const SizeClass& latest(size_t size) const;

  static constexpr size_t kSizes = 11;

  const Clock clock_;
  // For each power of two from 16 KiB; the last takes all that are larger.
  std::array<Classes, kSizes> classes_;
  std::array<LinkState*, 6> admitted_{};
  uint64_t turns_ = 0;
};

}  // namespace keel::shm
