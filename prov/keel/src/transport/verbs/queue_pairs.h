// An endpoint's budget of queue pairs. A device has few for a large job, and most pin their queues.
#pragma once

#include "transport/verbs/device.h"

namespace keel::verbs {

class QueuePairBudget;

struct CountedDestroy {
  void operator()(ibv_qp* queue_pair) const;
  QueuePairBudget* budget = nullptr;
};
using QueuePair = std::unique_ptr<ibv_qp, CountedDestroy>;

struct QueuePairShape {
  ibv_cq* completions;
  // Without it, `receive_depth` counts.
  ibv_srq* shared_queue;
  uint32_t send_depth;
  uint32_t receive_depth;
  // What is wanted, and then what the device has granted.
  uint32_t inline_limit;
};

class QueuePairBudget {
 public:
  QueuePairBudget(Device& device, EventMailbox& mailbox, Stats& stats, Clock clock)
      : device_(device), mailbox_(mailbox), stats_(stats), clock_(clock) {}

  // `link_bytes` is what a link pins besides its queues.
  void plan(const Settings& settings, size_t link_bytes);
  size_t planned() const { return planned_; }

  // Throws FI_ENOMEM if there is no vacancy, or the device or the memlock limit has none.
  QueuePair create(QueuePairShape& shape);
  // Something that a link needs has run out, so those that there are become the limit for a while.
  void note_shortage() noexcept;
  // Another endpoint of the process has too few, so the limit is one less than that for a while.
  void give_way() noexcept { lower_to(quota.used - 1); }
  void tick(Nanos time) noexcept;
  // Queue pairs for RMA are a luxury, and get only the first half.
  bool has_plenty() const { return quota.used < quota.limit / 2; }

  LinkQuota quota;

 private:
  friend CountedDestroy;

  void lower_to(size_t limit) noexcept;
  ibv_qp* try_create(QueuePairShape& shape);

  Device& device_;
  EventMailbox& mailbox_;
  Stats& stats_;
  const Clock clock_;
  size_t planned_ = quota.limit;
  Nanos lowered_until_ = 0;
  // The device has refused more.
  uint32_t largest_inline_ = UINT32_MAX;
};

}  // namespace keel::verbs
