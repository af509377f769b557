// Takes the end of each operation to the queue and counter that its endpoint has bound.
#pragma once

#include <bit>

#include "proto/completions.h"
#include "proto/peer_table.h"

namespace keel::proto {

class Reporter {
 public:
  static constexpr uint64_t kTransmitSide = FI_SEND | FI_READ | FI_WRITE;
  static constexpr uint64_t kDirections =
      kTransmitSide | FI_RECV | FI_REMOTE_READ | FI_REMOTE_WRITE;

  explicit Reporter(const PeerTable& peers) : peers_(peers) {}

  CompletionQueue* transmit_queue = nullptr;
  CompletionQueue* receive_queue = nullptr;
  bool reports_source = false;
  // Takes flags with exactly one direction.
  Counter*& counter_for(uint64_t flags) {
    return counters_[std::countr_zero((flags & kDirections) / FI_READ)];
  }

  void detach() {
    transmit_queue = receive_queue = nullptr;
    std::fill(std::begin(counters_), std::end(counters_), nullptr);
  }

  void sent(void* context, uint64_t flags, size_t size, bool to_queue) {
    count(FI_SEND, true);
    if (to_queue && transmit_queue != nullptr)
      transmit_queue->push() = {{context, flags, size, nullptr, 0, 0}, FI_ADDR_NOTAVAIL, false};
  }

  void received(const fi_cq_tagged_entry& entry, Peer& peer, bool to_queue) {
    count(FI_RECV, true);
    if (to_queue && receive_queue != nullptr)
      receive_queue->push() = {entry, reports_source ? source_of(FI_RECV, &peer) : FI_ADDR_NOTAVAIL,
                               false};
  }

  // A message that overflowed its receive is reported as truncated.
  void succeed(const Report& report, Peer& peer) {
    if (report.shared != nullptr || report.overflow != 0 || report.entry.flags == 0) [[unlikely]]
      return conclude(report, &peer, {});
    count(report.entry.flags, true);
    if (report.to_queue) enqueue(report.entry, &peer, false);
  }
  void fail(const Report& report, Peer* peer, const Error& cause) { conclude(report, peer, cause); }

  // For a peer's access to our regions.
  static Report access_report(uint64_t flags, const PacketHeader& header, size_t size);
  static void count_writes(const RegionSet& regions);

  // These two are about no transfer, so no counter sees them.
  void announce(const fi_cq_tagged_entry& entry, Peer* peer) { enqueue(entry, peer, false); }
  void announce_failure(const fi_cq_tagged_entry& entry, Peer* peer, Failure failure);

  // Lets go of an operation that ends without a word, as when its endpoint closes.
  static void drop(SharedBuffer* shared) {
    if (shared != nullptr && --shared->users == 0) delete shared;
  }

 private:
  static_assert(kDirections == 0x3f * FI_READ);

  void count(uint64_t flags, bool succeeded) {
    if (Counter* counter = counter_for(flags)) counter->count(succeeded);
  }
  CompletionQueue* queue_for(uint64_t flags) const {
    return (flags & kTransmitSide) != 0 ? transmit_queue : receive_queue;
  }
  void enqueue(const fi_cq_tagged_entry& entry, Peer* peer, bool failed) {
    if (CompletionQueue* queue = queue_for(entry.flags))
      queue->push() = {entry, reports_source ? source_of(entry.flags, peer) : FI_ADDR_NOTAVAIL,
                       failed};
  }
  fi_addr_t source_of(uint64_t flags, Peer* peer) const;
  void conclude(const Report& report, Peer* peer, Error cause);

  const PeerTable& peers_;
  Counter* counters_[6] = {};
};

}  // namespace keel::proto
