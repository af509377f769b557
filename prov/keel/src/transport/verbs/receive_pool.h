// An endpoint's receive buffers, and each link's share of them.
//
// With a shared receive queue, every link has a least window. A surplus is first shared out evenly,
// and then goes to the links that stream. Without a shared queue, each link borrows buffers for its
// own queue.
#pragma once

#include <deque>
#include <vector>

#include "base/list.h"
#include "transport/verbs/credits.h"
#include "transport/verbs/device.h"
#include "transport/verbs/slab.h"

namespace keel::verbs {

struct Received {
  // Set in the id of every receive request, since a failed completion has no valid opcode.
  // The rest is the record's address.
  static constexpr uint64_t kFlag = uint64_t{1} << 63;

  // NOLINTBEGIN(performance-no-int-to-ptr)
  static Received& of(const ibv_wc& completion) {
    return *reinterpret_cast<Received*>(completion.wr_id - kFlag);
  }
  const std::byte* data() const { return reinterpret_cast<const std::byte*>(piece.addr); }
  // NOLINTEND(performance-no-int-to-ptr)

  ListHook hook;
  // `piece` and `request` are filled in once, so that posting only has to link the requests.
  ibv_sge piece{};
  ibv_recv_wr request{};
  uint32_t length = 0;
  // The number of the queue pair that this buffer is posted to, if that pair has its own receive
  // queue.
  uint32_t queue_pair = kNotOwnQueue;
  static constexpr uint32_t kNotOwnQueue = UINT32_MAX;
};

class ReceivePool {
 public:
  // What a link adds to the pool, in buffers.
  static size_t link_cost(const Device& device, size_t stride);
  // The largest payload at which a shared queue's first buffers hold a burst from each of `peers`,
  // but never so small that it costs speed.
  static size_t largest_payload(size_t peers);

  // Throws. `budget` is in bytes, and does not cover what links add.
  ReceivePool(Device& device, size_t stride, size_t budget, size_t most_links,
              EventMailbox& mailbox, Stats& stats);

  // Null if the device has none.
  ibv_srq* shared_queue() const { return shared_queue_.get(); }
  // The most buffers that can be in the shared queue.
  size_t capacity() const { return capacity_; }
  // For a buffer of the shared queue whose link has gone.
  void repost(Received& record) noexcept;

  // Whether a link that streams has lacked buffers since the last call.
  bool was_contended() { return std::exchange(is_contended_, false); }
  void share_among(size_t streaming_links);

 private:
  friend class Inbox;

  void grow(size_t count, size_t fewest);
  // Returns how many buffers it posted. They move to `posted`, or for the shared queue to
  // `shared_`.
  size_t post(List<Received>& records, ibv_qp* own_queue, List<Received>* posted) noexcept;
  uint32_t join_shared_queue(size_t peers);
  void adjust(CreditWindow& window, bool streams) noexcept;

  Device& device_;
  // This pool's share of a counter that an endpoint's pools have in common.
  struct Share {
    ~Share() { total -= own; }
    uint64_t& total;
    uint64_t own = 0;
  } bytes_;
  const size_t stride_;
  size_t capacity_ = 0;
  std::vector<Slab> slabs_;
  // A deque, so that the records stay in place.
  std::deque<Received> records_;
  // The buffers that are in no queue and no link's hands.
  List<Received> idle_;
  List<Received> shared_;
  // The shared queue's buffers that are kept for new links.
  size_t reserve_ = 0;
  // The part of `whole_surplus_` that no link has now.
  size_t surplus_ = 0;
  // The shared queue's buffers that can enlarge the links' windows.
  size_t whole_surplus_ = 0;
  // `whole_surplus_` before the pool grew.
  size_t first_surplus_ = 0;
  size_t most_links_;
  uint32_t fair_window_ = kLargestWindow;
  bool is_contended_ = false;
  Handle<ibv_srq> shared_queue_;
};

// One link's part of the pool.
class Inbox {
 public:
  // Throws if the pool cannot grow.
  Inbox(ReceivePool& pool, size_t expected_peers);
  Inbox(const Inbox&) = delete;
  Inbox& operator=(const Inbox&) = delete;
  ~Inbox();

  // What the queue pair's own receive queue must hold.
  uint32_t own_depth() const { return own_count_; }
  // For a new queue pair that has left the reset state.
  void attach(ibv_qp& queue_pair);
  // For a queue pair that has been destroyed.
  void detach() noexcept;
  // Whether the device has given back every buffer, if that can be told.
  bool is_flushed() const { return own_count_ != 0 && posted_.empty(); }

  // What `Received::queue_pair` must be for a completion of the queue pair `number`. Any other
  // value shows a completion that is left over from an earlier queue pair.
  uint32_t owner_tag(uint32_t number) const {
    return own_count_ != 0 ? number : Received::kNotOwnQueue;
  }
  // The buffer of a completion, or null unless its `queue_pair` equals `tag`. The caller moves it
  // to another list.
  static Received* take(const ibv_wc& completion, uint32_t tag) noexcept {
    Received& record = Received::of(completion);
    if (record.queue_pair != tag) [[unlikely]]
      return nullptr;
    record.length = completion.byte_len;
    record.queue_pair = Received::kNotOwnQueue;
    return &record;
  }
  void recycle(Received& record, bool had_credit) noexcept;
  // Recycles `records` up to `end`, of which `credits` had taken a credit.
  void recycle(List<Received>& records, const List<Received>::iterator& end,
               size_t credits) noexcept {
    spent_.splice(spent_.begin(), records, records.begin(), end);
    spent_credits_ += static_cast<uint32_t>(credits);
  }
  // Posts what has been recycled. Returns false if it must be called again.
  bool refill(bool is_open) noexcept;
  // Gives the pool what the sender has no credit for.
  void shrink() noexcept { pool_.adjust(window, false); }
  bool can_shrink() const { return own_count_ == 0 && window.size() > kLeastWindow; }

  CreditWindow window{0};

 private:
  ReceivePool& pool_;
  uint32_t own_count_ = 0;
  ibv_qp* queue_pair_ = nullptr;
  List<Received> posted_;
  List<Received> spent_;
  uint32_t spent_credits_ = 0;
};

}  // namespace keel::verbs
