#include "transport/verbs/device.h"

#include "base/event_set.h"
#include "base/log.h"
#include "base/per_process.h"
#include "memory/memlock.h"

namespace keel::verbs {
namespace {

// Soft RoCE sends the whole response to a read at once. An interface queues 1,000 packets, and
// each overflow costs an acknowledgement timeout, or the connection. One link stays below that.
constexpr size_t kSoftRocePacketsPerRead = 256;
constexpr int kSoftRoceReads = 2;

Handle<ibv_context> open_device(const std::string& name) {
  const Handle<ibv_device*> devices(ibv_get_device_list(nullptr));
  for (ibv_device** device = devices.get(); device != nullptr && *device != nullptr; ++device)
    if (name == ibv_get_device_name(*device))
      return own(ibv_open_device(*device), ("open " + name).c_str());
  throw Error(FI_ENODEV, format("the RDMA device %s has gone", name.c_str()));
}

void forward(const ibv_async_event& event) {
  const auto mailbox = [](void* context) { return static_cast<EventMailbox*>(context); };
  switch (event.event_type) {
    case IBV_EVENT_CQ_ERR:
      return mailbox(event.element.cq->cq_context)->post({event.event_type, {}});
    case IBV_EVENT_SRQ_ERR:
      return mailbox(event.element.srq->srq_context)->post({event.event_type, {}});
    case IBV_EVENT_QP_FATAL:
    case IBV_EVENT_QP_REQ_ERR:
    case IBV_EVENT_QP_ACCESS_ERR:
    case IBV_EVENT_QP_LAST_WQE_REACHED:
      return mailbox(event.element.qp->qp_context)
          ->post({event.event_type, event.element.qp->qp_num});
    default:
      return;
  }
}

}  // namespace

EventMailbox::EventMailbox() { Instances<EventMailbox>::add(*this); }

EventMailbox::~EventMailbox() { Instances<EventMailbox>::remove(*this); }

void EventMailbox::ask_others_for_room(const EventMailbox& own) noexcept {
  Instances<EventMailbox>::with_all([&](const auto& all) {
    for (EventMailbox* other : all)
      if (other != &own) other->post({kRoomWanted, {}});
  });
}

void EventMailbox::post(const Event& event) noexcept {
  const std::lock_guard guard(mutex_);
  if (event.type == kRoomWanted && !events_.empty() && events_.back().type == kRoomWanted) return;
  try {
    events_.push_back(event);
    signal_.raise();
  } catch (const std::bad_alloc&) {
    // Failed completions tell the same, only later.
  }
}

std::vector<EventMailbox::Event> EventMailbox::take() noexcept {
  const std::lock_guard guard(mutex_);
  if (!events_.empty()) signal_.clear();
  return std::exchange(events_, {});
}

Device::Device(Port port, const Settings& settings, bool has_rails)
    : port_(std::move(port)),
      has_rails_(has_rails),
      context_(open_device(port_.device)),
      domain_(own(ibv_alloc_pd(context_.get()), "allocate a protection domain")),
      cache_(*this, settings),
      regions_(*this, settings) {
  ibv_port_attr port_limits{};
  require_success(ibv_query_device(context(), &limits_), "query the device");
  require_success(ibv_query_port(context(), static_cast<uint8_t>(port_.number), &port_limits),
                  "query the port");
  largest_read_ = largest_write_ = std::min<size_t>(port_limits.max_msg_sz, size_t{1} << 30);
  most_reads_ = limits_.max_qp_init_rd_atom;
  if (is_soft_roce()) {
    const size_t mtu = size_t{128} << port_limits.active_mtu;
    largest_read_ = std::min(largest_read_, kSoftRocePacketsPerRead * mtu);
    most_reads_ = std::min(most_reads_, kSoftRoceReads);
  }
  set_nonblocking(context_->async_fd);

  // Some drivers report windows that user space cannot have.
  constexpr unsigned kWindowTypes = IBV_DEVICE_MEM_WINDOW_TYPE_2A | IBV_DEVICE_MEM_WINDOW_TYPE_2B;
  has_windows_ = (limits_.device_cap_flags & kWindowTypes) != 0 &&
                 Handle<ibv_mw>(ibv_alloc_mw(domain_.get(), IBV_MW_TYPE_2)) != nullptr;
}

void Device::dispatch_events() noexcept {
  for (ibv_async_event event; ibv_get_async_event(context(), &event) == 0;) {
    // Destroying a queue waits for the acknowledgement, so until then its mailbox is there.
    forward(event);
    ibv_ack_async_event(&event);
    if (event.event_type == IBV_EVENT_DEVICE_FATAL) failed_ = true;
    if (event.event_type == IBV_EVENT_DEVICE_FATAL || event.event_type == IBV_EVENT_PORT_ERR)
      log::warn([&] { return port_.device + ": " + ibv_event_type_str(event.event_type); });
  }
}

Lease Device::lease(LocalBuffer buffer, unsigned rights, bool may_cache) noexcept {
  const PinnedRegions::Hold pinned =
      regions_.acquire(buffer.desc, buffer.range(), rights, may_cache);
  if (pinned.pin != nullptr) return {nullptr, pinned};
  return {may_cache ? cache_.acquire(buffer.whole.empty() ? buffer.range() : buffer.whole, rights)
                    : nullptr,
          {}};
}

void Device::end_lease(const Lease& lease) noexcept {
  if (lease.cached != nullptr) cache_.release(*lease.cached);
  if (lease.pinned.pin != nullptr) regions_.release(*lease.pinned.pin);
}

ibv_mr* Device::register_relaxed(Range range, unsigned access) const {
  return ibv_reg_mr_iova2(domain_.get(), range.pointer(), range.size(), range.start,
                          access | IBV_ACCESS_RELAXED_ORDERING);
}

// After a fork there, the parent's next write to a page moves it away from the device. libibverbs'
// remedy takes the pages from the child, which then crashes in malloc, so it is left to the user.
std::string_view Device::obstacle() const {
  return !fork_moves_pages_ ? ""
                            : "fork would move pinned pages on this kernel; use Linux 5.13, or set "
                              "RDMAV_FORK_SAFE=1 if no forked child touches the parent's heap";
}

Device::Pinned Device::pin(Range range, unsigned rights) {
  using namespace memory;
  const auto try_pin = [&](unsigned granted, unsigned access) {
    ibv_mr* region = register_relaxed(range, access);
    return Pinned{region, granted, region != nullptr ? 0 : errno != 0 ? errno : EFAULT};
  };
  const unsigned remote = ((rights & kRemoteRead) != 0 ? IBV_ACCESS_REMOTE_READ : 0) |
                          ((rights & kRemoteWrite) != 0 ? IBV_ACCESS_REMOTE_WRITE : 0);

  // Writable first, so that one registration serves both directions. With windows it gives
  // peers no right of its own, except to read on a rail.
  const unsigned windowed = has_rails_ ? kRemoteWrite : kRemoteRead | kRemoteWrite;
  const Pinned writable = has_windows_
                              ? try_pin(rights | kLocalWrite | windowed,
                                        IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND |
                                            (has_rails_ ? remote & IBV_ACCESS_REMOTE_READ : 0))
                              : try_pin(rights | kLocalWrite, IBV_ACCESS_LOCAL_WRITE | remote);
  if (writable.failure != EFAULT || (rights & (kLocalWrite | kRemoteWrite)) != 0) return writable;
  return try_pin(rights, remote);
}

void Device::unpin(void* handle) { ibv_dereg_mr(static_cast<ibv_mr*>(handle)); }

// The other half is left for buffers, queues and the application.
size_t Device::pin_budget() const { return memory::memlock_limit() / 2; }

}  // namespace keel::verbs
