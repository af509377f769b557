// A pair of rings to one peer on this node.
#pragma once

#include "base/link.h"
#include "base/list.h"
#include "transport/shm/bootstrap.h"
#include "transport/shm/bulk.h"
#include "transport/shm/cma.h"

namespace keel::shm {

class Transport;

class Link : public keel::Link {
 public:
  Link(Transport& transport, const Address& peer, BounceBuffer* bounce, const Settings& settings,
       Stats& stats);

  std::byte* reserve(size_t size) {
    if (state != State::ready) [[unlikely]]
      return nullptr;
    if (attention() == RingSegment::kReaderGone) [[unlikely]]
      return peer_closed(), nullptr;
    const auto bytes = static_cast<uint32_t>(size);
    std::byte* payload = size < kSmallestBulk ? out_.reserve(bytes) : bulk_.reserve(out_, bytes);
    if (payload == nullptr) [[unlikely]]
      blocked_ = true;
    return payload;
  }

  void fill(std::byte* payload, const IoList& data, size_t offset, size_t size) const {
    size < kSmallestBulk ? data.copy_out(offset, payload, size)
                         : bulk_.fill(payload, data, offset, size);
  }

  // No fence separates the packet from the load that follows, because one would halve the
  // message rate. The reader makes up for it: it keeps polling for a while after it asks for
  // attention, and looks at every ring when it checks that its peers are alive.
  void commit(const PacketHeader& header, size_t size) {
    const auto bytes = static_cast<uint32_t>(size);
    size < kSmallestBulk ? out_.commit(header, bytes) : bulk_.commit(out_, header, bytes, stats_);
    std::atomic_signal_fence(std::memory_order_seq_cst);
    if (const uint32_t request = attention(); request != 0) [[unlikely]]
      ring_doorbell(request);
  }

  bool can_read() const { return memory_.allowed(); }
  // Whether the peer may write to our memory, and a guard is free for it.
  bool can_be_written() const;
  RemoteKey make_rkey(std::byte* data, Access access);
  bool recall(const RemoteKey& rkey);
  bool was_written(const RemoteKey& rkey) const;
  void release_rkey(const RemoteKey& rkey);
  Direct read(std::byte* to, size_t size, RemoteBuffer from);
  Direct write(const std::byte* from, size_t size, RemoteBuffer to);

  // Goes down without delivering what is still in the ring.
  void abort(Error cause);
  // Whether the peer's hello has come, and with it the verdict on single copy.
  bool examined() const { return in_.segment() != nullptr; }
  std::string reason() const;
  // Where the peer's large payloads now wait for us.
  Staging staging() const { return timer_.leader(); }

 private:
  friend class Transport;
  enum class Attention : uint8_t { busy, quiet, asked, parked };

  uint32_t attention() const { return out_.segment()->attention.load(std::memory_order_relaxed); }
  void ring_doorbell(uint32_t request);
  void wake_peer();
  void peer_closed();
  void reject_packet();
  Direct account(bool copied, size_t size);

  RingWriter out_;
  RingReader in_;
  // The state of the inbound ring. It is polled unless parked.
  Attention watch_ = Attention::parked;
  // A reservation has failed since the endpoint last prepared to sleep.
  bool blocked_ = false;
  bool aborted_ = false;
  bool peer_is_dead_ = false;
  bool hello_sent_ = false;
  uint8_t doorbell_bit_ = 0;
  Route route_ = Route::network_namespace;
  Doorbell* peer_doorbell_ = nullptr;

  Transport& transport_;
  Stats& stats_;
  BulkWriter bulk_;
  BulkTimer timer_;
  PeerMemory memory_;
  WriteGuards guards_;
  Mapping out_memory_;
  Mapping in_memory_;
  Mapping segment_memory_;
  // Open while we wait for the answer to our hello.
  UniqueFd call_;
  Nanos next_probe_ = 0;
  ListHook by_bit_;
  // In the list of links that are still connecting, or in that of closing links.
  ListHook unsettled_;
};

}  // namespace keel::shm
