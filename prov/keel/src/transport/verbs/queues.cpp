#include "transport/verbs/queues.h"

#include "memory/memlock.h"
#include "transport/transport.h"

namespace keel::verbs {
namespace {

constexpr size_t kReceiveBytes = size_t{8} << 20;
constexpr size_t kMostReceiveBuffers = 512;
constexpr size_t kFewestReceiveBuffers = 4;
constexpr size_t kBuffersPerSendSlab = 32;
constexpr size_t kFewestSendBuffers = 2;
constexpr size_t kFirstQueueConnections = 64;
constexpr size_t kRefillBatch = 16;
constexpr int kSolicitedOnly = 1;
// Far longer than a peer that has a receive buffer takes to confirm a send.
constexpr Nanos kStarvationPatience = 10 * kMillisecond;

}  // namespace

Queues::Queues(Device& device, size_t packet_limit, EventSet& events, EventMailbox& mailbox)
    : device_(device),
      events_(events),
      mailbox_(mailbox),
      packet_limit_(static_cast<uint32_t>(packet_limit)),
      stride_((sizeof(PacketHeader) + packet_limit + 63) / 64 * 64),
      // For each direction. MPIs open several endpoints, and the cache takes half.
      budget_(memory::memlock_limit() / 8) {
  const size_t wanted = std::min({std::min(kReceiveBytes, budget_) / stride_, kMostReceiveBuffers,
                                  static_cast<size_t>(device.limits().max_srq_wr) - 1});
  receive_slab_ = make_slab(wanted, kFewestReceiveBuffers);
  records_.resize(receive_slab_.count);
  spent_.reserve(receive_slab_.count);
  add_send_slab(buffers_per_slab(), kFewestSendBuffers);

  ibv_srq_init_attr shape{&mailbox, {static_cast<uint32_t>(receive_slab_.count), 1, 0}};
  receive_queue_ =
      own(ibv_create_srq(device.protection_domain(), &shape), "create a shared receive queue");
  for (size_t index = 0; index < receive_slab_.count; ++index) recycle(index | kReceiveFlag);
  refill();
  watch_receive_buffers();
  channel_ = own(ibv_create_comp_channel(device.context()), "create a completion channel");
  set_nonblocking(channel_->fd);
  events.add(channel_->fd);
}

Queues::~Queues() { events_.remove(channel_->fd); }

Queues::Slab Queues::make_slab(size_t count, size_t fewest) const {
  for (count = std::max(count, fewest);; count = std::max(count / 2, fewest)) {
    Mapping memory = Mapping::anonymous(count * stride_);
    Handle<ibv_mr> region(ibv_reg_mr(device_.protection_domain(), memory.as<void>(),
                                     count * stride_, unsigned{IBV_ACCESS_LOCAL_WRITE}));
    if (region) return {std::move(memory), std::move(region), stride_, count};
    // A limit of 0 gives EPERM.
    if (errno != ENOMEM && errno != EPERM) throw system_error("register message buffers");
    if (count == fewest)
      throw Error(
          FI_ENOMEM,
          format("the memlock limit is %zu bytes and verbs needs %zu more for its buffers; "
                 "raise it with ulimit -l, or --ulimit memlock=-1 for a container",
                 memory::memlock_limit(), (kFewestReceiveBuffers + kFewestSendBuffers) * stride_));
  }
}

size_t Queues::buffers_per_slab() const { return std::min(kBuffersPerSendSlab, budget_ / stride_); }

void Queues::add_send_slab(size_t count, size_t fewest) {
  free_.reserve(send_buffers_ + std::max(count, fewest));
  const Slab& slab = send_slabs_.emplace_back(make_slab(count, fewest));
  for (size_t index = 0; index < slab.count; ++index)
    give_back({slab.at(index), slab.region->lkey});
  send_buffers_ += slab.count;
}

// No link gets more buffers than it leaves, so one stalled peer holds half of them at most.
Buffer Queues::next_send_buffer(size_t held) noexcept {
  if (free_.size() <= held &&
      (send_buffers_ + std::max<size_t>(buffers_per_slab(), 1)) * stride_ <= budget_ &&
      coarse_now() >= next_growth_) {
    try {
      add_send_slab(buffers_per_slab(), 1);
    } catch (const std::exception&) {
      next_growth_ = coarse_now() + kSecond;
    }
  }
  if (free_.size() <= held) {
    if (held == 0 && !starved_since_) starved_since_ = coarse_now();
    return {};
  }
  return free_.back();
}

// Only a link that holds none can take the new one, so this exceeds the budget by at most one
// buffer for each stalled peer.
void Queues::relieve_starvation() noexcept {
  if (!starved_since_ || coarse_now() - *starved_since_ < kStarvationPatience) return;
  try {
    add_send_slab(1, 1);
  } catch (const std::exception&) {
    device_.cache().evict_idle();
    starved_since_ = coarse_now();
  }
}

void Queues::refill() {
  while (!spent_.empty()) {
    ibv_sge pieces[kRefillBatch];
    ibv_recv_wr requests[kRefillBatch];
    const size_t count = std::min(spent_.size(), kRefillBatch);
    for (size_t i = 0; i < count; ++i) {
      const uint64_t id = spent_[spent_.size() - 1 - i];
      pieces[i] = {reinterpret_cast<uintptr_t>(received(id)), static_cast<uint32_t>(stride_),
                   receive_slab_.region->lkey};
      requests[i] = {id, i + 1 < count ? &requests[i + 1] : nullptr, &pieces[i], 1};
    }
    ibv_recv_wr* rejected = requests;
    const bool posted = ibv_post_srq_recv(receive_queue(), requests, &rejected) == 0;
    spent_.resize(spent_.size() - (posted ? count : static_cast<size_t>(rejected - requests)));
    if (!posted) return;
  }
}

void Queues::watch_receive_buffers() {
  ibv_srq_attr wanted{};
  wanted.srq_limit = static_cast<uint32_t>(receive_slab_.count / 4);
  ibv_modify_srq(receive_queue(), &wanted, IBV_SRQ_LIMIT);
}

ibv_cq* Queues::claim_completion_queue() {
  for (CompletionQueue& each : completion_queues_) {
    if (each.vacancies == 0) continue;
    --each.vacancies;
    return each.queue.get();
  }
  // Each is four times the last, so that polling stays short however many peers there are.
  const size_t room = static_cast<size_t>(device_.limits().max_cqe) - receive_slab_.count - 1;
  const size_t connections =
      std::min(kFirstQueueConnections << std::min<size_t>(2 * completion_queues_.size(), 16),
               room / kSendQueueDepth);
  const auto entries = static_cast<int>(connections * kSendQueueDepth + receive_slab_.count);
  auto queue = own(ibv_create_cq(device_.context(), entries, &mailbox_, channel_.get(), 0),
                   "create a completion queue");
  ibv_req_notify_cq(queue.get(), kSolicitedOnly);
  completion_queues_.push_back({std::move(queue), connections - 1});
  return completion_queues_.back().queue.get();
}

void Queues::release_completion_queue(ibv_cq* queue) {
  for (CompletionQueue& each : completion_queues_)
    if (each.queue.get() == queue) ++each.vacancies;
}

void Queues::request_wakeups() {
  for (const CompletionQueue& each : completion_queues_) ibv_req_notify_cq(each.queue.get(), 0);
}

void Queues::acknowledge_wakeups() {
  ibv_cq* queue = nullptr;
  void* context = nullptr;
  while (ibv_get_cq_event(channel_.get(), &queue, &context) == 0) {
    ibv_ack_cq_events(queue, 1);
    ibv_req_notify_cq(queue, kSolicitedOnly);
  }
}

}  // namespace keel::verbs
