// An open RDMA device: what all endpoints of a domain share.
#pragma once

#include <optional>

#include "memory/cache.h"
#include "transport/transport.h"
#include "transport/verbs/event_mailbox.h"
#include "transport/verbs/pinned_regions.h"
#include "transport/verbs/ports.h"
#include "transport/verbs/read_canary.h"
#include "transport/verbs/trial.h"

namespace keel::verbs {

// A further bit beside memory::Rights: the registration's own key admits reads, although the device
// has windows.
constexpr unsigned kLentKey = 8;

inline unsigned access_for(unsigned rights) {
  return ((rights & memory::kLocalWrite) != 0 ? IBV_ACCESS_LOCAL_WRITE : 0) |
         ((rights & memory::kRemoteRead) != 0 ? IBV_ACCESS_REMOTE_READ : 0) |
         ((rights & memory::kRemoteWrite) != 0 ? IBV_ACCESS_REMOTE_WRITE : 0);
}

// An entry of a port's table of P_Keys.
struct Partition {
  static constexpr uint16_t kFullMember = 0x8000;

  uint16_t index = 0;
  uint16_t key = 0;
};

// A registration, for as long as one transfer needs it.
struct Lease {
  explicit operator bool() const { return cached != nullptr || pinned.pin != nullptr; }
  ibv_mr& region() const {
    return cached != nullptr ? *static_cast<ibv_mr*>(cached->handle()) : *pinned.registration;
  }
  unsigned rights() const { return cached != nullptr ? cached->rights() : pinned.pin->rights; }

  memory::Registration* cached = nullptr;
  PinnedRegions::Lease pinned;
};

class Device final : public memory::Registrar {
 public:
  Device(Port port, const Settings& settings, bool has_rails = false);

  const Port& port() const { return port_; }
  ibv_context* context() const { return context_.get(); }
  ibv_pd* protection_domain() const { return domain_.get(); }
  const ibv_device_attr& limits() const { return limits_; }
  ibv_port_attr query_port() const;
  // Searches the port's entries for the partition `key`, or all entries without a key. Returns the
  // first with full membership, or else the first.
  std::optional<Partition> find_partition(std::optional<uint16_t> key = {}) const;

  // Must come before the first queue pair or pinned buffer of the application's, and no sooner, so
  // that a job which has neither is spared the cost. Throws as try_device does.
  void test_abilities();
  // All are false until `test_abilities` has run.
  Abilities abilities() const { return abilities_.load(); }
  // How much the next work request moves of a transfer that has `left` bytes left.
  size_t next_piece(Access access, size_t left) const {
    if (access == Access::write) return std::min(left, largest_write_);
    const bool splits_canary = may_cut_reads_short() && ReadCanary::is_split(left);
    return std::min(splits_canary ? left - ReadCanary::kSize : left, largest_read_);
  }
  size_t count_pieces(Access access, size_t size) const {
    size_t count = 0;
    for (; size != 0; ++count) size -= next_piece(access, size);
    return count;
  }
  // How long `size` bytes take at the port's rate.
  Nanos time_for(size_t size) const {
    return static_cast<Nanos>(8 * static_cast<double>(size) / std::max(port_.gigabits, 1.0));
  }
  // How many reads a queue pair may have in flight.
  int most_reads() const { return most_reads_; }
  // When soft RoCE retransmits a request, it runs the binds behind it again, and they fail.
  bool repeats_binds() const { return is_soft_roce(); }
  // See ReadCanary.
  bool may_cut_reads_short() const { return is_soft_roce(); }
  // Soft RoCE stops a queue pair after a read that was cut short, or when a late read request finds
  // its window shut.
  bool stops_under_congestion() const { return is_soft_roce(); }
  // mlx5 cannot bind a window longer than 2 GiB, and no query says so.
  size_t largest_rkey() const { return has_windows() ? size_t{1} << 31 : SIZE_MAX; }
  memory::Cache& cache() { return cache_; }

  PinnedRegions& regions() { return regions_; }
  bool has_windows() const { return abilities().has_windows; }
  // Whether all peers are of our own job, and may read with a registration's own key.
  bool lends_keys() const { return lends_keys_; }
  // Makes `lends_keys` false for good, and takes back the keys that were lent.
  void expect_strangers() noexcept;
  bool has_shared_queues() const { return limits_.max_srq != 0; }
  // Lets the bus reorder the device's accesses, which is safe wherever only a completion says that
  // they are over. Leaves the cause of a failure in errno.
  ibv_mr* register_relaxed(Range range, unsigned access) const;

  // Uses the region that the buffer names, else the cache, else a registration for this transfer
  // alone. Without `may_cache`, nothing is registered for this buffer. Without a lease, the caller
  // copies the bytes.
  Lease lease(LocalBuffer buffer, unsigned rights, bool may_cache = true) noexcept;
  // Accepts an empty lease too.
  void end_lease(const Lease& lease) noexcept;

  // Passes asynchronous events to their mailboxes.
  void dispatch_events() noexcept;
  bool has_failed() const { return failed_; }
  // Why the device can carry nothing now, or null.
  const char* fault() const {
    return failed_         ? "the RDMA device has failed, or has been removed"
           : is_port_down_ ? "the RDMA port is down"
                           : nullptr;
  }
  // Where a server on this host listens, if it has the same settings.
  Ip servers_ip;
  // Cleared for good once some region's writes have to be counted.
  std::atomic<bool> serves_alone{true};

  Pinned pin(Range range, unsigned rights, bool is_widened) override;
  void unpin(void* handle) override;
  size_t pin_budget() const override;
  bool confines_keys() const override { return has_windows() && !has_rails_; }
  std::string_view obstacle() const override;

 private:
  bool is_soft_roce() const { return port_.is_soft_roce; }

  const Port port_;
  const bool has_rails_;
  // Our own context: librdmacm's is shared with other libraries, which read its events.
  Handle<ibv_context> context_;
  Handle<ibv_pd> domain_;
  ibv_device_attr limits_{};
  size_t largest_read_ = 0;
  size_t largest_write_ = 0;
  int most_reads_ = 0;
  // Held during the trial, which takes no other lock.
  std::mutex trial_mutex_;
  std::atomic<Abilities> abilities_{};
  std::atomic<bool> lends_keys_{true};
  const bool fork_moves_pages_ = ibv_is_fork_initialized() == IBV_FORK_DISABLED;
  // Events are read and recorded under this lock, so that they keep their order. It is taken before
  // the mailboxes' locks.
  std::mutex events_mutex_;
  std::atomic<bool> failed_{false};
  std::atomic<bool> is_port_down_{false};
  memory::Cache cache_;
  PinnedRegions regions_;
};

}  // namespace keel::verbs
