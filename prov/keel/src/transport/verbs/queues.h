// The buffers and queues that all connections of an endpoint share.
#pragma once

#include <vector>

#include "base/event_set.h"
#include "transport/verbs/device.h"

namespace keel::verbs {

// With its spare entry, a power of two.
constexpr uint32_t kSendQueueDepth = 63;

struct Buffer {
  std::byte* data = nullptr;
  uint32_t key = 0;
};

// A receive buffer that holds a packet, until that has been delivered.
struct Received {
  ListHook hook;
  uint64_t id = 0;
  uint32_t length = 0;
};

// Made at the first connection, so that a job on one node pins nothing.
class Queues {
 public:
  // Set in the id of every receive request, since a failed completion has no valid opcode.
  static constexpr uint64_t kReceiveFlag = uint64_t{1} << 63;
  // Set in those of an RmaChannel.
  static constexpr uint64_t kOneSidedFlag = uint64_t{1} << 62;

  // Throws an Error that names the memlock limit if even the fewest buffers do not fit.
  Queues(Device& device, size_t packet_limit, EventSet& events, EventMailbox& mailbox);
  Queues(const Queues&) = delete;
  Queues& operator=(const Queues&) = delete;
  ~Queues();

  uint32_t packet_limit() const { return packet_limit_; }
  ibv_srq* receive_queue() const { return receive_queue_.get(); }
  std::byte* received(uint64_t id) const { return receive_slab_.at(id & ~kReceiveFlag); }
  Received& record_of(uint64_t id) { return records_[id & ~kReceiveFlag]; }
  // Posts the buffer again with the next `refill`.
  void recycle(uint64_t id) { spent_.push_back(id); }
  void refill();
  // Asks for one device event when few are left. A sender that finds none cannot nudge us.
  void watch_receive_buffers();

  // Null data if the caller, which has `held` in flight, must wait for one of those or another's.
  Buffer next_send_buffer(size_t held) noexcept;
  // Takes the one that the call above has just named.
  Buffer take_send_buffer() {
    const Buffer buffer = free_.back();
    free_.pop_back();
    return buffer;
  }
  void give_back(Buffer buffer) {
    free_.push_back(buffer);
    starved_since_.reset();
  }
  // Adds a buffer if stalled peers hold all that there are.
  void relieve_starvation() noexcept;
  bool is_starved() const { return starved_since_.has_value(); }

  // A completion queue that cannot overflow even if all its connections fail at once.
  ibv_cq* claim_completion_queue();
  void release_completion_queue(ibv_cq* queue);
  size_t completion_queue_count() const { return completion_queues_.size(); }
  ibv_cq* completion_queue(size_t index) const { return completion_queues_[index].queue.get(); }

  // Otherwise only a solicited message, or an error, makes the channel readable.
  void request_wakeups();
  void acknowledge_wakeups();

 private:
  struct Slab {
    Mapping memory;
    Handle<ibv_mr> region;
    size_t stride = 0;
    size_t count = 0;

    std::byte* at(size_t index) const { return memory.as<std::byte>() + index * stride; }
  };
  struct CompletionQueue {
    Handle<ibv_cq> queue;
    size_t vacancies;
  };

  // Halves `count` down to `fewest` until the slab can be pinned.
  Slab make_slab(size_t count, size_t fewest) const;
  size_t buffers_per_slab() const;
  void add_send_slab(size_t count, size_t fewest);

  Device& device_;
  EventSet& events_;
  EventMailbox& mailbox_;
  const uint32_t packet_limit_;
  const size_t stride_;
  const size_t budget_;
  Slab receive_slab_;
  std::vector<Slab> send_slabs_;
  size_t send_buffers_ = 0;
  // After a slab could not be made, another is not tried before this.
  Nanos next_growth_ = 0;
  // Since when a link that holds no buffer has found none.
  std::optional<Nanos> starved_since_;
  std::vector<Received> records_;
  // Both have room for every buffer.
  std::vector<Buffer> free_;
  std::vector<uint64_t> spent_;
  Handle<ibv_comp_channel> channel_;
  std::vector<CompletionQueue> completion_queues_;
  Handle<ibv_srq> receive_queue_;
};

}  // namespace keel::verbs
