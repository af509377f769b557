// Writes and times the large payloads of one link, wherever copy_chooser.h says that they go.
#pragma once

#include "base/io_list.h"
#include "transport/shm/bounce_buffer.h"
#include "transport/shm/copy_chooser.h"

namespace keel::shm {

class BulkWriter {
 public:
  // Without a bounce buffer, everything goes in the ring.
  void use(BounceBuffer& bounce) { bounce_ = &bounce; }

  // `reserve`, `fill` and `commit` are as Link's, for kSmallestBulk bytes and more. `next_limit`
  // gets the new LinkCaps::stream_limit.
  std::byte* reserve(RingWriter& ring, uint32_t size, uint32_t& next_limit);
  void fill(std::byte* payload, const IoList& data, size_t offset, size_t size) const;
  void commit(RingWriter& ring, const PacketHeader& header, uint32_t size, Stats& stats);

 private:
  BounceBuffer* bounce_ = nullptr;
  StagingTrials trials_;
  BulkNote note_;
  // 0 unless this packet is being timed.
  Nanos started_ = 0;
};

}  // namespace keel::shm
