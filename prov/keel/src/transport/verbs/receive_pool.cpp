#include "transport/verbs/receive_pool.h"

namespace keel::verbs {
namespace {

constexpr size_t kFirstBytes = size_t{8} << 20;
// The least window, and one buffer for notices.
constexpr size_t kSharedLinkCost = kLeastWindow + 1;
// The first slab of buffers serves this many links.
constexpr size_t kFirstLinks = 31;
// What each further link adds to the pool. The buffers that it does not need itself go to the
// surplus.
constexpr size_t kLinkBytes = 49 << 10;
constexpr size_t kLinksPerSlab = 16;
// A burst of 32 packets, and a link's share of the buffers that are kept back.
constexpr size_t kBuffersForBurst = 40;
// With half of this, messages of 8 to 16 KiB take up to a third longer.
constexpr size_t kLeastPayload = 8192 + 128;
// A window of 32, and an eighth more for notices.
constexpr size_t kOwnQueueDepth = 36;

}  // namespace

size_t ReceivePool::largest_payload(size_t peers) {
  return std::max(kFirstBytes / kBuffersForBurst / std::max<size_t>(peers, 1), kLeastPayload);
}

size_t ReceivePool::link_cost(const Device& device, size_t stride) {
  return device.has_shared_queues()
             ? std::max(kSharedLinkCost, kLinkBytes / stride)
             : std::min(kOwnQueueDepth, static_cast<size_t>(device.limits().max_qp_wr));
}

ReceivePool::ReceivePool(Device& device, size_t stride, size_t budget, size_t most_links,
                         EventMailbox& mailbox, Stats& stats)
    : device_(device), bytes_{stats.verbs_receive_bytes}, stride_(stride), most_links_(most_links) {
  if (!device.has_shared_queues()) return;
  const ibv_device_attr& limits = device.limits();
  const auto deepest = static_cast<size_t>(std::min(limits.max_srq_wr - 1, limits.max_cqe / 2));
  grow(std::min(std::min(kFirstBytes, budget) / stride, deepest), Slab::kFewestToReceive);
  const size_t count = records_.size();
  capacity_ = std::min(count + link_cost(device, stride) * most_links, deepest);
  // A sixteenth is promised to nobody, and takes the notices that come in bursts.
  reserve_ = kSharedLinkCost * std::clamp<size_t>(count / 16, 1, kFirstLinks);
  first_surplus_ = whole_surplus_ = surplus_ = count - count / 16 - reserve_;

  ibv_srq_init_attr shape{&mailbox, {static_cast<uint32_t>(capacity_), 1, 0}};
  shared_queue_ =
      own(ibv_create_srq(device.protection_domain(), &shape), "create a shared receive queue");
  post(idle_, nullptr, nullptr);
  if (!idle_.empty()) throw Error(FI_ENOMEM, "cannot post to the shared receive queue");
}

void ReceivePool::grow(size_t count, size_t fewest) {
  slabs_.reserve(slabs_.size() + 1);
  Slab slab(device_, stride_, count, fewest);
  const size_t first = records_.size();
  records_.resize(first + slab.count());
  for (size_t index = first; index < records_.size(); ++index) {
    Received& record = records_[index];
    const Buffer buffer = slab.at(index - first);
    record.piece = {reinterpret_cast<uintptr_t>(buffer.data), static_cast<uint32_t>(stride_),
                    buffer.key};
    record.request = {reinterpret_cast<uintptr_t>(&record) + Received::kFlag, nullptr,
                      &record.piece, 1};
    idle_.push_back(record);
  }
  bytes_.own += slab.count() * stride_;
  bytes_.total += slab.count() * stride_;
  slabs_.push_back(std::move(slab));
}

size_t ReceivePool::post(List<Received>& records, ibv_qp* own_queue,
                         List<Received>* posted) noexcept {
  if (records.empty()) return 0;
  const uint32_t number = own_queue != nullptr ? own_queue->qp_num : Received::kNotOwnQueue;
  size_t count = 0;
  ibv_recv_wr* first = nullptr;
  ibv_recv_wr** last = &first;
  for (Received& record : records) {
    *std::exchange(last, &record.request.next) = &record.request;
    record.queue_pair = number;
    ++count;
  }
  *last = nullptr;
  ibv_recv_wr* rejected = first;
  const int failure = own_queue != nullptr ? ibv_post_recv(own_queue, first, &rejected)
                                           : ibv_post_srq_recv(shared_queue(), first, &rejected);
  auto end = records.end();
  for (; failure != 0 && rejected != nullptr; rejected = rejected->next, --count)
    (--end)->queue_pair = Received::kNotOwnQueue;
  List<Received>& target = own_queue != nullptr ? *posted : shared_;
  target.splice(target.end(), records, records.begin(), end, count);
  return count;
}

void ReceivePool::repost(Received& record) noexcept {
  move_to(idle_, record);
  post(idle_, nullptr, nullptr);
}

// Returns the link's first window.
uint32_t ReceivePool::join_shared_queue(size_t peers) {
  const size_t cost = link_cost(device_, stride_);
  if (reserve_ < kSharedLinkCost) {
    try {
      const size_t room = capacity_ - records_.size();
      if (room < kSharedLinkCost) throw Error(FI_ENOMEM, "the shared receive queue is full");
      grow(std::min(kLinksPerSlab * cost, room), kSharedLinkCost);
      const size_t added = post(idle_, nullptr, nullptr);
      const size_t spare = added / cost * (cost - kSharedLinkCost);
      reserve_ += added - spare;
      surplus_ += spare;
      whole_surplus_ += spare;
      if (reserve_ < kSharedLinkCost) throw Error(FI_ENOMEM, "the shared receive queue is full");
    } catch (const Error&) {
      if (surplus_ < kSharedLinkCost) throw;
      surplus_ -= kSharedLinkCost;
      whole_surplus_ -= kSharedLinkCost;
      reserve_ += kSharedLinkCost;
    }
  }
  reserve_ -= kSharedLinkCost;
  const size_t links = std::clamp<size_t>(peers, 1, most_links_);
  const size_t even =
      (first_surplus_ + (links - std::min(links, kFirstLinks)) * (cost - kSharedLinkCost)) / links;
  // More peers may come than are known.
  const size_t most = std::max(surplus_ / 4, std::min(surplus_, kBuffersForBurst));
  const size_t more = std::min({even, most, size_t{kLargestWindow - kLeastWindow}});
  surplus_ -= more;
  return kLeastWindow + static_cast<uint32_t>(more);
}

void ReceivePool::share_among(size_t streaming_links) {
  const size_t share = whole_surplus_ / std::max<size_t>(streaming_links, 1);
  fair_window_ = static_cast<uint32_t>(std::min<size_t>(kLeastWindow + share, kLargestWindow));
}

void ReceivePool::adjust(CreditWindow& window, bool streams) noexcept {
  const uint32_t fair = surplus_ >= kLargestWindow ? kLargestWindow : fair_window_;
  const uint32_t wanted = streams ? std::min(2 * window.size(), kLargestWindow) : 0;
  surplus_ += window.size();
  window.resize(static_cast<uint32_t>(std::min<size_t>(std::min(wanted, fair), surplus_)));
  is_contended_ = is_contended_ || window.size() < wanted;
  surplus_ -= window.size();
}

Inbox::Inbox(ReceivePool& pool, size_t expected_peers) : pool_(pool) {
  if (pool.shared_queue() != nullptr) {
    window = CreditWindow(pool.join_shared_queue(expected_peers));
    return;
  }
  const size_t wanted = ReceivePool::link_cost(pool.device_, pool.stride_);
  const auto take_idle = [&] {
    for (; own_count_ < wanted && !pool.idle_.empty(); ++own_count_)
      move_to(spent_, pool.idle_.front());
  };
  take_idle();
  if (own_count_ < Slab::kFewestToReceive) {
    pool.idle_.splice(pool.idle_.end(), spent_);
    own_count_ = 0;
    pool.grow(wanted, Slab::kFewestToReceive);
    take_idle();
  }
  // An eighth is for notices.
  window = CreditWindow(own_count_ - std::max(own_count_ / 8, 1U));
}

Inbox::~Inbox() {
  detach();
  pool_.idle_.splice(pool_.idle_.end(), spent_);
  if (own_count_ != 0) return;
  pool_.post(pool_.idle_, nullptr, nullptr);
  pool_.surplus_ += window.size() - kLeastWindow;
  pool_.reserve_ += kSharedLinkCost;
}

void Inbox::attach(ibv_qp& queue_pair) {
  if (own_count_ == 0) return;
  queue_pair_ = &queue_pair;
  if (!refill(true)) throw Error(FI_ENOMEM, "cannot post to a receive queue");
}

void Inbox::detach() noexcept {
  queue_pair_ = nullptr;
  for (Received& record : posted_) record.queue_pair = Received::kNotOwnQueue;
  spent_.splice(spent_.end(), posted_);
}

// The buffer that was used last is the likeliest to be in a cache still.
void Inbox::recycle(Received& record, bool had_credit) noexcept {
  record.hook.unlink();
  spent_.push_front(record);
  spent_credits_ += had_credit ? 1 : 0;
}

bool Inbox::refill(bool is_open) noexcept {
  if (own_count_ != 0 && (!is_open || queue_pair_ == nullptr)) return true;
  pool_.post(spent_, queue_pair_, &posted_);
  if (!spent_.empty()) return false;
  window.reposted(std::exchange(spent_credits_, 0));
  if (own_count_ == 0 && window.is_due()) pool_.adjust(window, true);
  return true;
}

}  // namespace keel::verbs
