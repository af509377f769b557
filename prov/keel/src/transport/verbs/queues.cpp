#include "transport/verbs/queues.h"

#include "memory/memlock.h"
#include "transport/transport.h"

namespace keel::verbs {
namespace {

constexpr size_t kBuffersPerSendSlab = 32;
constexpr size_t kFirstQueueConnections = 64;
// Far longer than a peer that has a receive buffer takes to confirm a send.
constexpr Nanos kStarvationPatience = 10 * kMillisecond;

}  // namespace

Queues::Queues(Device& device, size_t packet_limit, size_t most_links,
               const TransportContext& context, EventMailbox& mailbox)
    : device_(device),
      clock_(context.clock),
      events_(context.urgent_events),
      mailbox_(mailbox),
      packet_limit_(static_cast<uint32_t>(packet_limit)),
      send_depth_(std::min(kDeepestSendQueue, static_cast<uint32_t>(device.limits().max_qp_wr))),
      stride_(stride_of(packet_limit)),
      // For each direction. MPIs open several endpoints, and the cache takes half.
      budget_(memory::memlock_limit() / 8),
      most_links_(most_links),
      receives_(device, stride_, budget_, most_links, mailbox, context.stats) {
  add_send_slab(buffers_per_slab(), Slab::kFewestToSend);
  channel_ = own(ibv_create_comp_channel(device.context()), "create a completion channel");
  set_nonblocking(channel_->fd);
  events_.add(channel_->fd);
}

Queues::~Queues() { stop_wakeups(); }

size_t Queues::buffers_per_slab() const { return std::min(kBuffersPerSendSlab, budget_ / stride_); }

void Queues::add_send_slab(size_t count, size_t fewest) {
  free_.reserve(send_buffers_ + std::max(count, fewest));
  const Slab& slab = send_slabs_.emplace_back(device_, stride_, count, fewest);
  for (size_t index = 0; index < slab.count(); ++index) give_back(slab.at(index));
  send_buffers_ += slab.count();
}

// No link gets more buffers than it leaves, so one stalled peer holds half of them at most.
Buffer Queues::next_send_buffer(size_t held) noexcept {
  if (free_.size() <= held &&
      (send_buffers_ + std::max<size_t>(buffers_per_slab(), 1)) * stride_ <= budget_ &&
      clock_.coarse_now() >= next_growth_) {
    try {
      add_send_slab(buffers_per_slab(), 1);
    } catch (const std::exception&) {
      next_growth_ = clock_.coarse_now() + kSecond;
    }
  }
  if (free_.size() <= held) {
    if (held == 0 && !starved_since_) starved_since_ = clock_.coarse_now();
    return {};
  }
  return free_.back();
}

// Only a link that holds no buffer can take the new buffer, so this exceeds the budget by at most
// one buffer for each stalled peer.
void Queues::relieve_starvation() noexcept {
  if (!starved_since_ || clock_.coarse_now() - *starved_since_ < kStarvationPatience) return;
  try {
    add_send_slab(1, 1);
  } catch (const std::exception&) {
    device_.cache().evict_idle();
    starved_since_ = clock_.coarse_now();
  }
}

ibv_cq* Queues::claim_completion_queue() {
  for (CompletionQueue& each : completion_queues_) {
    if (each.vacancies == 0) continue;
    --each.vacancies;
    return each.queue.get();
  }
  // Each completion queue serves four times as many connections as the one before, so that polling
  // stays short however many peers there are.
  const size_t shared = receives_.capacity();
  const size_t each = send_depth_ + (shared == 0 ? ReceivePool::link_cost(device_, stride_) : 0);
  const size_t room = static_cast<size_t>(device_.limits().max_cqe) - shared - 1;
  const size_t connections = std::clamp<size_t>(
      room / each, 1,
      std::min(kFirstQueueConnections << std::min<size_t>(2 * completion_queues_.size(), 16),
               most_links_));
  const auto entries = static_cast<int>(connections * each + shared);
  auto queue = own(ibv_create_cq(device_.context(), entries, &mailbox_, channel_.get(), 0),
                   "create a completion queue");
  arm(queue.get());
  completion_queues_.push_back({std::move(queue), connections - 1});
  return completion_queues_.back().queue.get();
}

void Queues::release_completion_queue(ibv_cq* queue) {
  for (CompletionQueue& each : completion_queues_)
    if (each.queue.get() == queue) ++each.vacancies;
}

// A device that cannot tell a nudge from other messages wakes us for any.
void Queues::arm(ibv_cq* queue) const {
  ibv_req_notify_cq(queue, device_.abilities().wakes_selectively ? 1 : 0);
}

void Queues::request_wakeups() {
  for (const CompletionQueue& each : completion_queues_) ibv_req_notify_cq(each.queue.get(), 0);
}

void Queues::acknowledge_wakeups() {
  ibv_cq* queue = nullptr;
  void* context = nullptr;
  while (ibv_get_cq_event(channel_.get(), &queue, &context) == 0) {
    ibv_ack_cq_events(queue, 1);
    arm(queue);
  }
}

}  // namespace keel::verbs
