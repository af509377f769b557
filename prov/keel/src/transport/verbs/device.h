// An open RDMA device: what all endpoints of a domain share.
#pragma once

#include <optional>

#include "memory/cache.h"
#include "transport/transport.h"
#include "transport/verbs/handles.h"
#include "transport/verbs/pinned_regions.h"
#include "transport/verbs/ports.h"
#include "transport/verbs/read_mark.h"

namespace keel::verbs {

// The context of an endpoint's queue pairs, shared receive queue and completion queues. Any worker
// of the domain may be the one that reads the device's events, so it only leaves them here.
class EventMailbox {
 public:
  struct Event {
    ibv_event_type type;
    // Absent if it concerns all.
    std::optional<uint32_t> queue_pair;
  };

  EventMailbox();
  EventMailbox(const EventMailbox&) = delete;
  EventMailbox& operator=(const EventMailbox&) = delete;
  ~EventMailbox();

  // No device raises it: another endpoint of the process has run out of queue pairs.
  static constexpr ibv_event_type kRoomWanted = IBV_EVENT_WQ_FATAL;
  static void ask_others_for_room(const EventMailbox& own) noexcept;

  void post(const Event& event) noexcept;
  std::vector<Event> take() noexcept;
  // Readable while there are any.
  int fd() const { return signal_.fd(); }

 private:
  // Any endpoint's thread may post here. No other lock is taken under it.
  std::mutex mutex_;
  std::vector<Event> events_;
  Signal signal_;
};

// A registration, for as long as one transfer needs it.
struct Lease {
  explicit operator bool() const { return cached != nullptr || pinned.pin != nullptr; }
  ibv_mr& region() const {
    return cached != nullptr ? *static_cast<ibv_mr*>(cached->handle()) : *pinned.registration;
  }
  bool is_writable() const {
    return ((cached != nullptr ? cached->rights() : pinned.pin->rights) & memory::kLocalWrite) != 0;
  }

  memory::Registration* cached = nullptr;
  PinnedRegions::Hold pinned;
};

class Device final : public memory::Registrar {
 public:
  Device(Port port, const Settings& settings, bool has_rails = false);

  const Port& port() const { return port_; }
  ibv_context* context() const { return context_.get(); }
  ibv_pd* protection_domain() const { return domain_.get(); }
  const ibv_device_attr& limits() const { return limits_; }
  // How much the next work request moves of a transfer that has so many bytes left.
  size_t next_piece(Access access, size_t left) const {
    if (access == Access::write) return std::min(left, largest_write_);
    const bool parts_mark = may_cut_reads_short() && ReadMark::is_split(left);
    return std::min(parts_mark ? left - ReadMark::kSize : left, largest_read_);
  }
  size_t count_pieces(Access access, size_t size) const {
    size_t count = 0;
    for (; size != 0; ++count) size -= next_piece(access, size);
    return count;
  }
  // How many reads a queue pair may have in flight.
  int most_reads() const { return most_reads_; }
  // When soft RoCE retransmits a request, it runs the binds behind it again, and they fail.
  bool repeats_binds() const { return is_soft_roce(); }
  // See ReadMark.
  bool may_cut_reads_short() const { return is_soft_roce(); }
  // It stops a queue pair after such a read, or when a late read request finds its window shut.
  bool stops_under_congestion() const { return is_soft_roce(); }
  // mlx5 cannot bind a window longer than 2 GiB, and no query says so.
  size_t largest_rkey() const { return has_windows_ ? size_t{1} << 31 : SIZE_MAX; }
  memory::Cache& cache() { return cache_; }

  PinnedRegions& regions() { return regions_; }
  bool has_windows() const { return has_windows_; }
  bool has_shared_queues() const { return limits_.max_srq != 0; }
  // Lets the bus reorder the device's accesses, which is safe wherever only a completion says that
  // they are over. Leaves the cause of a failure in errno.
  ibv_mr* register_relaxed(Range range, unsigned access) const;

  // From the region that the buffer names, or else from the cache. Without `may_cache`, nothing is
  // registered for this buffer. Without a lease, the caller copies the bytes.
  Lease lease(LocalBuffer buffer, unsigned rights, bool may_cache = true) noexcept;
  // It takes an empty one too.
  void end_lease(const Lease& lease) noexcept;

  // Passes asynchronous events to their mailboxes.
  void dispatch_events() noexcept;
  bool has_failed() const { return failed_; }
  // Where a server on this host listens, if it has the same settings.
  Ip servers_ip;
  // Cleared for good once some region's writes have to be counted.
  std::atomic<bool> serves_alone{true};

  Pinned pin(Range range, unsigned rights) override;
  void unpin(void* handle) override;
  size_t pin_budget() const override;
  bool confines_keys() const override { return has_windows_ && !has_rails_; }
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
  bool has_windows_ = false;
  const bool fork_moves_pages_ = ibv_is_fork_initialized() == IBV_FORK_DISABLED;
  std::atomic<bool> failed_{false};
  memory::Cache cache_;
  PinnedRegions regions_;
};

}  // namespace keel::verbs
