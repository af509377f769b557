#include "proto/reporter.h"

namespace keel::proto {

fi_addr_t Reporter::source_of(uint64_t flags, Peer* peer) const {
  return peer != nullptr && (flags & kTransmitSide) == 0 ? peers_.index_of(*peer)
                                                         : FI_ADDR_NOTAVAIL;
}

void Reporter::conclude(const Report& report, Peer* peer, Error cause) {
  fi_cq_tagged_entry entry = report.entry;
  if (entry.flags == 0) return;
  if (report.shared != nullptr && report.shared->users == 1) entry.flags |= FI_MULTI_RECV;
  drop(report.shared);
  size_t overflow = 0;
  if (!cause && report.overflow != 0) {
    overflow = report.overflow;
    cause = {FI_ETRUNC, format("a message of %zu bytes met a receive of %zu", entry.len + overflow,
                               entry.len)};
  }
  count(entry.flags, !cause);
  if (cause) {
    announce_failure(entry, peer, {std::move(cause), overflow});
  } else if (report.to_queue || (entry.flags & FI_MULTI_RECV) != 0) {
    enqueue(entry, peer, false);
  }
}

void Reporter::announce_failure(const fi_cq_tagged_entry& entry, Peer* peer, Failure failure) {
  CompletionQueue* queue = queue_for(entry.flags);
  if (queue == nullptr) return;
  if (peer != nullptr)
    failure.error = {failure.error.code(), peers_.describe(*peer) + ": " + failure.error.text()};
  queue->failures.push_back(std::move(failure));
  enqueue(entry, peer, true);
}

Report Reporter::access_report(uint64_t flags, const PacketHeader& header, size_t size) {
  const bool has_data = (header.flags & kHasData) != 0;
  return {{nullptr, flags | (has_data ? FI_REMOTE_CQ_DATA : 0), size, nullptr, header.data, 0},
          has_data,
          nullptr,
          0};
}

void Reporter::count_writes(const RegionSet& regions) {
  for (auto region = regions.begin(); region != regions.end() && *region != nullptr; ++region)
    if ((*region)->write_counter != nullptr &&
        std::find(regions.begin(), region, *region) == region)
      static_cast<Counter*>((*region)->write_counter)->count(true);
}

}  // namespace keel::proto
