#include "transport/verbs/device.h"

#include <arpa/inet.h>

#include "base/log.h"
#include "memory/memlock.h"

namespace keel::verbs {
namespace {

// Soft RoCE sends the whole response to a read at once. An interface queues 1,000 packets, and each
// overflow costs an acknowledgement timeout, or the connection. These limits keep one link below
// that number.
constexpr size_t kSoftRocePacketsPerRead = 256;
constexpr int kSoftRoceReads = 2;
// By UCX's estimate for a ConnectX, registering for one transfer costs each end 16 us and 0.06 ns a
// byte. The two registrations follow each other, whereas two copies overlap.
constexpr size_t kLargestWorthCopying = size_t{1} << 20;

Handle<ibv_context> open_device(const std::string& name) {
  const Handle<ibv_device*> devices(ibv_get_device_list(nullptr));
  for (ibv_device** device = devices.get(); device != nullptr && *device != nullptr; ++device)
    if (name == ibv_get_device_name(*device))
      return own(ibv_open_device(*device), ("open " + name).c_str());
  throw Error(FI_ENODEV, format("the RDMA device %s has gone", name.c_str()));
}

bool is_of_a_port(ibv_event_type type) {
  return type == IBV_EVENT_PORT_ACTIVE || type == IBV_EVENT_PORT_ERR ||
         type == IBV_EVENT_LID_CHANGE || type == IBV_EVENT_GID_CHANGE ||
         type == IBV_EVENT_PKEY_CHANGE;
}

}  // namespace

Device::Device(Port port, const Settings& settings, bool has_rails)
    : port_(std::move(port)),
      has_rails_(has_rails),
      context_(open_device(port_.device)),
      domain_(own(ibv_alloc_pd(context_.get()), "allocate a protection domain")),
      cache_(*this, settings),
      regions_(*this, settings) {
  require_success(ibv_query_device(context(), &limits_), "query the device");
  const ibv_port_attr port_limits = query_port();
  largest_read_ = largest_write_ = std::min<size_t>(port_limits.max_msg_sz, size_t{1} << 30);
  most_reads_ = limits_.max_qp_init_rd_atom;
  if (is_soft_roce()) {
    const size_t mtu = size_t{128} << port_limits.active_mtu;
    largest_read_ = std::min(largest_read_, kSoftRocePacketsPerRead * mtu);
    most_reads_ = std::min(most_reads_, kSoftRoceReads);
  }
  set_nonblocking(context_->async_fd);
}

ibv_port_attr Device::query_port() const {
  ibv_port_attr state{};
  require_success(ibv_query_port(context(), static_cast<uint8_t>(port_.number), &state),
                  "query the port");
  return state;
}

// Two limited members cannot reach each other.
std::optional<Partition> Device::find_partition(std::optional<uint16_t> key) const {
  constexpr uint16_t kName = Partition::kFullMember - 1;
  std::optional<Partition> limited;
  for (uint16_t index = 0, count = query_port().pkey_tbl_len; index < count; ++index) {
    __be16 entry = 0;
    ibv_query_pkey(context(), static_cast<uint8_t>(port_.number), index, &entry);
    const Partition found{index, ntohs(entry)};
    if ((found.key & kName) == 0 || ((found.key ^ key.value_or(found.key)) & kName) != 0) continue;
    if ((found.key & Partition::kFullMember) != 0) return found;
    if (!limited) limited = found;
  }
  return limited;
}

void Device::test_abilities() {
  const std::lock_guard guard(trial_mutex_);
  if (!abilities().were_tried) abilities_ = try_device(*this);
}

// An entry is in the cache's tree before it is pinned, so the invalidation also retires an entry
// whose `pin` still saw `lends_keys_` set.
void Device::expect_strangers() noexcept {
  if (!lends_keys_.exchange(false)) return;
  cache_.invalidate({0, UINTPTR_MAX});
  cache_.collect();
  regions_.take_back_keys();
}

void Device::dispatch_events() noexcept {
  const std::lock_guard guard(events_mutex_);
  for (ibv_async_event event; ibv_get_async_event(context(), &event) == 0;) {
    const ibv_event_type type = event.event_type;
    if (!is_of_a_port(type) || std::cmp_equal(event.element.port_num, port_.number)) {
      if (type == IBV_EVENT_DEVICE_FATAL) failed_ = true;
      if (type == IBV_EVENT_PORT_ERR || type == IBV_EVENT_PORT_ACTIVE)
        is_port_down_ = type == IBV_EVENT_PORT_ERR;
      if (type == IBV_EVENT_DEVICE_FATAL || type == IBV_EVENT_PORT_ERR)
        log::warn([&] { return port_.device + ": " + ibv_event_type_str(type); });
      // Destroying a queue waits for the acknowledgement, so until then the queue's mailbox exists.
      EventMailbox::forward(context(), event);
    }
    ibv_ack_async_event(&event);
  }
}

Lease Device::lease(LocalBuffer buffer, unsigned rights, bool may_cache) noexcept {
  const PinnedRegions::Lease pinned =
      regions_.acquire(buffer.desc, buffer.range(), rights, may_cache);
  if (pinned.pin != nullptr || !may_cache) return {nullptr, pinned};
  const Range whole = buffer.whole.empty() ? buffer.range() : buffer.whole;
  memory::Registration* cached = cache_.acquire(whole, rights);
  if (cached != nullptr || whole.size() <= kLargestWorthCopying || !obstacle().empty())
    return {cached, {}};
  return {nullptr, regions_.acquire_once(buffer.range(), rights)};
}

void Device::end_lease(const Lease& lease) noexcept {
  if (lease.cached != nullptr) cache_.release(*lease.cached);
  if (lease.pinned.pin != nullptr) regions_.release(*lease.pinned.pin);
}

ibv_mr* Device::register_relaxed(Range range, unsigned access) const {
  return ibv_reg_mr_iova2(domain_.get(), range.pointer(), range.size(), range.start,
                          access | IBV_ACCESS_RELAXED_ORDERING);
}

// On a kernel before 5.13, after a fork the parent's next write to a page moves it away from the
// device. libibverbs' remedy takes the pages from the child, which then crashes in malloc, so it is
// left to the user.
std::string_view Device::obstacle() const {
  return !fork_moves_pages_ ? ""
                            : "fork would move pinned pages on this kernel; use Linux 5.13, or set "
                              "RDMAV_FORK_SAFE=1 if no forked child touches the parent's heap";
}

Device::Pinned Device::pin(Range range, unsigned rights, bool is_widened) {
  using namespace memory;
  try {
    test_abilities();
  } catch (...) {
    return {nullptr, 0, current_error().code()};
  }
  rights &= ~kLentKey;
  const auto try_pin = [&](unsigned granted, unsigned access) {
    ibv_mr* region = register_relaxed(range, access);
    return Pinned{region, granted, region != nullptr ? 0 : errno != 0 ? errno : EFAULT};
  };

  // Writable first, so that one registration serves both directions. With windows, the
  // registration's own key admits reads at most, and never of bytes that no transfer has had.
  const bool lends = has_rails_ ? (rights & kRemoteRead) != 0 : lends_keys() && !is_widened;
  const unsigned windowed = has_rails_ ? kRemoteWrite : kRemoteRead | kRemoteWrite;
  const Pinned writable = has_windows()
                              ? try_pin(rights | kLocalWrite | windowed | (lends ? kLentKey : 0),
                                        IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND |
                                            (lends ? IBV_ACCESS_REMOTE_READ : 0))
                              : try_pin(rights | kLocalWrite, access_for(rights | kLocalWrite));
  if (writable.failure != EFAULT || (rights & (kLocalWrite | kRemoteWrite)) != 0) return writable;
  return try_pin(rights, access_for(rights));
}

void Device::unpin(void* handle) { ibv_dereg_mr(static_cast<ibv_mr*>(handle)); }

// The other half is left for buffers, queues and the application.
size_t Device::pin_budget() const { return memory::memlock_limit() / 2; }

}  // namespace keel::verbs
