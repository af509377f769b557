// Making a link's queue pair, and bringing it up.
#include "transport/verbs/transport.h"

namespace keel::verbs {
namespace {

constexpr uint32_t kLongestSignalInterval = 24;
// 0.64 ms between tries of a notice that finds no buffer; the connection manager's choice is 655
// ms.
constexpr uint8_t kReceiverNotReadyTimer = 12;

}  // namespace

void Link::open_queue_pair() {
  if (queue_pair_) return;
  if (!make_waiting_room(0)) throw std::bad_alloc();
  try {
    create_queue_pair();
  } catch (const Error& error) {
    if (error.code() == FI_ENOMEM) transport_.budget_.note_shortage();
    throw;
  }
}

// If there is room, the old queue pair lives until the new one exists, so that their numbers
// differ.
void Link::replace_queue_pair() {
  QueuePair old = std::move(queue_pair_);
  if (old) transport_.by_number_.erase(old->qp_num);
  if (inbox_) inbox_->detach();
  try {
    if (old) return create_queue_pair();
  } catch (const Error&) {
    old.reset();
  }
  open_queue_pair();
}

void Link::destroy_queue_pair() noexcept {
  if (queue_pair_) transport_.by_number_.erase(queue_pair_->qp_num);
  queue_pair_.reset();
  if (inbox_) inbox_->detach();
}

void Link::create_queue_pair() {
  Queues& queues = transport_.open_queues();
  transport_.device_.test_abilities();
  if (completion_queue_ == nullptr) completion_queue_ = queues.claim_completion_queue();
  if (!inbox_) inbox_.emplace(queues.receives(), transport_.context_.owner.expected_peers());
  depth_ = queues.send_depth();
  signal_interval_ = std::min(kLongestSignalInterval, depth_ / 2);
  QueuePairShape shape{completion_queue_, queues.receives().shared_queue(), depth_,
                       inbox_->own_depth(), Transport::kLargestInline};
  QueuePair made = transport_.budget_.create(shape);
  inline_limit_ = shape.inline_limit;
  transport_.by_number_[made->qp_num] = this;
  queue_pair_ = std::move(made);
}

// The connection manager supplies the path, MTU, GID and sequence numbers.
void Link::enable(ibv_qp& queue_pair, const std::function<void(ibv_qp_attr&)>& adjust) {
  const ibv_device_attr& limits = transport_.device_.limits();
  const Settings& settings = transport_.context_.settings;
  for (const ibv_qp_state next : {IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS}) {
    ibv_qp_attr wanted{};
    wanted.qp_state = next;
    int mask = attributes_needed(next);
    if (infos_) {
      fill_from_infos(wanted);
    } else {
      checked(rdma_init_qp_attr(id_.get(), &wanted, &mask), "get queue pair attributes");
    }
    wanted.ah_attr.sl = settings.service_level.value_or(wanted.ah_attr.sl);
    wanted.ah_attr.grh.traffic_class =
        settings.traffic_class.value_or(wanted.ah_attr.grh.traffic_class);
    wanted.qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
    wanted.min_rnr_timer = kReceiverNotReadyTimer;
    wanted.timeout = kAckTimeout;
    wanted.max_dest_rd_atomic =
        static_cast<uint8_t>(std::min<int>(wanted.max_dest_rd_atomic, limits.max_qp_rd_atom));
    wanted.max_rd_atomic =
        static_cast<uint8_t>(std::min<int>(wanted.max_rd_atomic, transport_.device_.most_reads()));
    adjust(wanted);
    require_success(ibv_modify_qp(&queue_pair, &wanted, mask), "enable a queue pair");
    if (next == IBV_QPS_INIT && &queue_pair == queue_pair_.get()) inbox_->attach(queue_pair);
  }
}

}  // namespace keel::verbs
