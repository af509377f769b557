// An endpoint's budget of queue pairs. A device has few for a large job, and most pin their queues.
#pragma once

#include "transport/verbs/device.h"

namespace keel::verbs {

// 4.096 us << 16 is 0.27 s, so seven tries find a path silent after 1.9 s, and another path is
// sought. The connection manager's choice varies with the kernel and the subnet, and is 4 times
// that or more.
constexpr uint8_t kAckTimeout = 16;
// 7 would mean for ever on some devices.
constexpr uint8_t kTransportRetries = 6;

// The flags of a receive that has invalidated a window. Soft RoCE passes on the kernel's bit for
// this, which to libibverbs means a good IP checksum. No reliable connection reports checksums.
constexpr unsigned kInvalidated = IBV_WC_WITH_INV | IBV_WC_IP_CSUM_OK;

// What a reliable connection must be given to enter each of INIT, RTR and RTS.
int attributes_needed(ibv_qp_state state);
inline bool needs_global_route(const ibv_port_attr& port) {
  return (port.flags & IBV_QPF_GRH_REQUIRED) != 0 || port.lid == 0;
}

class QueuePairBudget;

struct CountedDestroy {
  void operator()(ibv_qp* queue_pair) const;
  QueuePairBudget* budget = nullptr;
};
using QueuePair = std::unique_ptr<ibv_qp, CountedDestroy>;

struct QueuePairShape {
  ibv_cq* completions;
  // If this is null, the queue pair gets its own receive queue of `receive_depth`.
  ibv_srq* shared_queue;
  uint32_t send_depth;
  uint32_t receive_depth;
  // What is wanted, and then what the device has granted.
  uint32_t inline_limit;
};

// Leaves the cause of a failure in errno. `largest_inline` remembers what the device has refused.
ibv_qp* try_queue_pair(const Device& device, QueuePairShape& shape, EventMailbox* mailbox,
                       uint32_t& largest_inline);
// FI_ENOMEM for a shortage.
Error queue_pair_failure(const Device& device, int failure);

class QueuePairBudget {
 public:
  QueuePairBudget(Device& device, EventMailbox& mailbox, Stats& stats, Clock clock)
      : device_(device), mailbox_(mailbox), stats_(stats), clock_(clock) {}

  // `link_bytes` is what a link pins besides its queues.
  void plan(const Settings& settings, size_t link_bytes);
  size_t planned() const { return planned_; }

  // Throws FI_ENOMEM if there is no vacancy, or the device or the memlock limit has none.
  QueuePair create(QueuePairShape& shape);
  // Something that a link needs has run out, so the number of queue pairs in use becomes the limit
  // for a while.
  void note_shortage() noexcept;
  // Another endpoint of the process has too few, so the limit is one less than the number in use
  // for a while.
  void give_way() noexcept { lower_to(quota.used - 1); }
  void tick(Nanos time) noexcept;
  // Queue pairs for RMA are optional, so they are made only while under half of the limit is in
  // use.
  bool has_plenty() const { return quota.used < quota.limit / 2; }

  LinkQuota quota;

 private:
  friend CountedDestroy;

  void lower_to(size_t limit) noexcept;

  Device& device_;
  EventMailbox& mailbox_;
  Stats& stats_;
  const Clock clock_;
  size_t planned_ = quota.limit;
  Nanos lowered_until_ = 0;
  uint32_t largest_inline_ = UINT32_MAX;
};

}  // namespace keel::verbs
