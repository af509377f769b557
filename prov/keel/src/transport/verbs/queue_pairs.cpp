#include "transport/verbs/queue_pairs.h"

#include "memory/memlock.h"

namespace keel::verbs {
namespace {

constexpr size_t kMostByDefault = 1024;
constexpr size_t kFewestByDefault = 8;
// As in Open MPI.
constexpr size_t kEndpointsPerRank = 2;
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
  const size_t share =
      std::max(on_device / most_local_ranks() / kEndpointsPerRank, kFewestByDefault);
  const size_t pinnable =
      std::max<size_t>(memory::memlock_limit() / 4 / (link_bytes + kQueueBytes), 2);
  quota.limit = planned_ = std::clamp<size_t>(
      on_device, 1, settings.max_queue_pairs.value_or(std::min({kMostByDefault, share, pinnable})));
}

// No query gives the inline limit, so ask for less until the device agrees. Some devices agree to
// anything, and say in the answer what they grant. bnxt_re refuses without setting errno.
ibv_qp* try_queue_pair(const Device& device, QueuePairShape& shape, EventMailbox* mailbox,
                       uint32_t& largest_inline) {
  constexpr uint32_t kStep = 32;
  bool was_short = false;
  for (uint32_t wanted = std::min(shape.inline_limit, largest_inline);;
       wanted = (wanted - 1) / kStep * kStep) {
    ibv_qp_init_attr attributes{};
    attributes.qp_context = mailbox;
    attributes.send_cq = attributes.recv_cq = shape.completions;
    attributes.srq = shape.shared_queue;
    const uint32_t receive_pieces = shape.shared_queue != nullptr ? 0 : 1;
    attributes.cap = {shape.send_depth, receive_pieces * shape.receive_depth, 1, receive_pieces,
                      wanted};
    attributes.qp_type = IBV_QPT_RC;
    errno = 0;
    if (ibv_qp* made = ibv_create_qp(device.protection_domain(), &attributes)) {
      if (wanted < shape.inline_limit && !was_short) largest_inline = wanted;
      shape.inline_limit = std::min(wanted, attributes.cap.max_inline_data);
      return made;
    }
    if (wanted == 0) return nullptr;
    was_short = errno == ENOMEM;
  }
}

// Drivers differ in how they say that they have no more queue pairs.
Error queue_pair_failure(const Device& device, int failure) {
  if (failure != 0 && failure != ENOMEM && failure != ENOSPC && failure != EAGAIN &&
      failure != EBUSY)
    return system_error("create a queue pair", failure);
  return Error::formatted(
      FI_ENOMEM,
      "cannot create a queue pair (%s): other processes have all %d of the device's, or its queues "
      "exceed the memlock limit; lower FI_KEEL_MAX_QPS, or raise ulimit -l",
      errno_text(failure).c_str(), device.limits().max_qp);
}

int attributes_needed(ibv_qp_state state) {
  if (state == IBV_QPS_INIT)
    return IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
  if (state == IBV_QPS_RTR)
    return IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
           IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
  return IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_RETRY_CNT |
         IBV_QP_RNR_RETRY | IBV_QP_TIMEOUT;
}

QueuePair QueuePairBudget::create(QueuePairShape& shape) {
  if (!device_.abilities().sends_inline) shape.inline_limit = 0;
  if (!quota.has_vacancy()) throw Error(FI_ENOMEM, "every queue pair of the budget is in use");
  ibv_qp* made = try_queue_pair(device_, shape, &mailbox_, largest_inline_);
  int failure = errno;
  // Idle registrations may be using the memlock limit.
  if (made == nullptr && failure == ENOMEM && memory::memlock_limit() != SIZE_MAX &&
      device_.cache().evict_idle()) {
    made = try_queue_pair(device_, shape, &mailbox_, largest_inline_);
    failure = errno;
  }
  if (made == nullptr) throw queue_pair_failure(device_, failure);
  ++quota.used;
  ++stats_.verbs_queue_pairs;
  return QueuePair(made, {this});
}

void QueuePairBudget::note_shortage() noexcept {
  // With no link of its own to close, this endpoint depends on the others of the process.
  if (quota.used == 0) mailbox_.ask_others_for_room();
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
