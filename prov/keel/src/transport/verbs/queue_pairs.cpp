#include "transport/verbs/queue_pairs.h"

#include <unistd.h>

#include "memory/memlock.h"

namespace keel::verbs {
namespace {

constexpr size_t kMostByDefault = 1024;
constexpr size_t kFewestByDefault = 8;
// A node may have a rank on each processor, and a rank of Open MPI has two endpoints.
constexpr size_t kEndpointsPerProcessor = 2;
// mlx5's send queue for our requests, with its share of a completion queue.
constexpr size_t kQueueBytes = 40 << 10;
constexpr Nanos kShortageMemory = kSecond;

}  // namespace

void CountedDestroy::operator()(ibv_qp* queue_pair) const {
  ibv_destroy_qp(queue_pair);
  --budget->quota.used;
  --budget->stats_.verbs_queue_pairs;
}

void QueuePairBudget::plan(const Settings& settings, size_t link_bytes) {
  const auto on_device = static_cast<size_t>(device_.limits().max_qp);
  const auto processors = static_cast<size_t>(std::max(sysconf(_SC_NPROCESSORS_ONLN), 1L));
  const size_t share = std::max(on_device / processors / kEndpointsPerProcessor, kFewestByDefault);
  const size_t pinnable =
      std::max<size_t>(memory::memlock_limit() / 4 / (link_bytes + kQueueBytes), 2);
  quota.limit = planned_ = std::clamp<size_t>(
      on_device, 1, settings.max_queue_pairs.value_or(std::min({kMostByDefault, share, pinnable})));
}

// No query gives the inline limit, so ask for less until the device agrees. Some agree to anything,
// and say in the answer what they grant. bnxt_re refuses without setting errno.
ibv_qp* QueuePairBudget::try_create(QueuePairShape& shape) {
  constexpr uint32_t kStep = 32;
  bool was_short = false;
  for (uint32_t wanted = std::min(shape.inline_limit, largest_inline_);;
       wanted = (wanted - 1) / kStep * kStep) {
    ibv_qp_init_attr attributes{};
    attributes.qp_context = &mailbox_;
    attributes.send_cq = attributes.recv_cq = shape.completions;
    attributes.srq = shape.shared_queue;
    const uint32_t receive_pieces = shape.shared_queue != nullptr ? 0 : 1;
    attributes.cap = {shape.send_depth, receive_pieces * shape.receive_depth, 1, receive_pieces,
                      wanted};
    attributes.qp_type = IBV_QPT_RC;
    errno = 0;
    if (ibv_qp* made = ibv_create_qp(device_.protection_domain(), &attributes)) {
      if (wanted < shape.inline_limit && !was_short) largest_inline_ = wanted;
      shape.inline_limit = std::min(wanted, attributes.cap.max_inline_data);
      return made;
    }
    if (wanted == 0) return nullptr;
    was_short = errno == ENOMEM;
  }
}

QueuePair QueuePairBudget::create(QueuePairShape& shape) {
  if (!quota.has_vacancy()) throw Error(FI_ENOMEM, "every queue pair of the budget is in use");
  ibv_qp* made = try_create(shape);
  int failure = errno;
  // Idle registrations may be using the memlock limit.
  if (made == nullptr && failure == ENOMEM && memory::memlock_limit() != SIZE_MAX &&
      device_.cache().evict_idle()) {
    made = try_create(shape);
    failure = errno;
  }
  if (made != nullptr) {
    ++quota.used;
    ++stats_.verbs_queue_pairs;
    return QueuePair(made, {this});
  }
  // Drivers differ in how they say it.
  if (failure != 0 && failure != ENOMEM && failure != ENOSPC && failure != EAGAIN &&
      failure != EBUSY)
    throw system_error("create a queue pair", failure);
  throw Error::formatted(
      FI_ENOMEM,
      "cannot create a queue pair (%s): other processes have all %d of the device's, or its queues "
      "exceed the memlock limit; lower FI_KEEL_MAX_QPS, or raise ulimit -l",
      errno_text(failure).c_str(), device_.limits().max_qp);
}

void QueuePairBudget::note_shortage() noexcept {
  // With no link of its own to close, this endpoint depends on the others of the process.
  if (quota.used == 0) EventMailbox::ask_others_for_room(mailbox_);
  // With a vacancy left, the next call fails again, and the shortage can be reported.
  lower_to(std::max<size_t>(quota.used, 1));
}

void QueuePairBudget::lower_to(size_t limit) noexcept {
  quota.limit = limit;
  lowered_until_ = clock_.coarse_now() + kShortageMemory;
}

void QueuePairBudget::tick(Nanos time) noexcept {
  if (time >= lowered_until_) quota.limit = planned_;
}

}  // namespace keel::verbs
