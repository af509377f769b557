// The buffers and queues that all connections of an endpoint share.
#pragma once

#include <vector>

#include "base/event_set.h"
#include "transport/verbs/receive_pool.h"

namespace keel::verbs {

// One less than a power of two, since a link's arrays have one more entry (Link::kSlots).
constexpr uint32_t kDeepestSendQueue = 63;
constexpr uint32_t kLargestMtu = 4096;

// Made at the first connection, so that a job on one node pins nothing.
class Queues {
 public:
  // Set in the ids of an RmaChannel's requests.
  static constexpr uint64_t kOneSidedFlag = uint64_t{1} << 62;

  static size_t stride_of(size_t packet_limit) {
    return (sizeof(PacketHeader) + packet_limit + 63) / 64 * 64;
  }

  // Throws an Error that names the memlock limit if even the fewest buffers do not fit.
  Queues(Device& device, size_t packet_limit, size_t most_links, const TransportContext& context,
         EventMailbox& mailbox);
  Queues(const Queues&) = delete;
  Queues& operator=(const Queues&) = delete;
  ~Queues();

  uint32_t packet_limit() const { return packet_limit_; }
  uint32_t send_depth() const { return send_depth_; }
  ReceivePool& receives() { return receives_; }
  // Zeros, as many as the largest MTU has.
  ibv_sge test_packet() const {
    const Buffer zeros = zeros_.at(0);
    return {reinterpret_cast<uintptr_t>(zeros.data), kLargestMtu, zeros.key};
  }

  // `held` is how many buffers the caller has in flight. The result's data is null if the caller
  // must wait for a buffer to be given back.
  Buffer next_send_buffer(size_t held) noexcept;
  // Takes the buffer that `next_send_buffer` has just returned.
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

  // Makes the next completion of any kind wake us. Without this call, only a solicited message or
  // an error makes the channel readable.
  void request_wakeups();
  void acknowledge_wakeups();
  void stop_wakeups() { events_.remove(channel_->fd); }

 private:
  struct CompletionQueue {
    Handle<ibv_cq> queue;
    size_t vacancies;
  };

  void arm(ibv_cq* queue) const;
  size_t buffers_per_slab() const;
  void add_send_slab(size_t count, size_t fewest);

  Device& device_;
  const Clock clock_;
  EventSet& events_;
  EventMailbox& mailbox_;
  const uint32_t packet_limit_;
  const uint32_t send_depth_;
  const size_t stride_;
  const size_t budget_;
  const size_t most_links_;
  ReceivePool receives_;
  const Slab zeros_{device_, kLargestMtu, 1, 1};
  std::vector<Slab> send_slabs_;
  size_t send_buffers_ = 0;
  // After a slab could not be made, another is not tried before this.
  Nanos next_growth_ = 0;
  // Since when a link that holds no buffer has found none.
  std::optional<Nanos> starved_since_;
  // Its capacity covers every buffer, so `give_back` never allocates.
  std::vector<Buffer> free_;
  Handle<ibv_comp_channel> channel_;
  std::vector<CompletionQueue> completion_queues_;
};

}  // namespace keel::verbs
