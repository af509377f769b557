// What a transport does when its port or its device changes under it.
#include "base/log.h"
#include "transport/verbs/transport.h"

namespace keel::verbs {

void Transport::fail_all(const Error& cause) {
  for (Link& link : links_) close(link, cause);
}

void Transport::on_event(const EventMailbox::Event& event) {
  switch (event.type) {
    case EventMailbox::kRoomWanted:
      if (budget_.quota.used == 0) return;
      // The limit falls below what is in use, and the owner closes links until they fit.
      budget_.give_way();
      has_news_ = true;
      return;
    case IBV_EVENT_DEVICE_FATAL:
    case IBV_EVENT_PORT_ERR:
      // These only wake us. A port that is up again by now has cost its links nothing.
      return;
    case IBV_EVENT_LID_CHANGE:
      return fail_all({FI_ECONNRESET, "the port's LID has changed"});
    case IBV_EVENT_GID_CHANGE:
    case IBV_EVENT_PKEY_CHANGE:
      // These are raised for any entry of the port's table, so each link probes to learn whether
      // its own entry has changed.
      for (Link& link : links_) link.probe();
      return;
    default:
      if (!event.queue_pair) return fail_all({FI_EIO, ibv_event_type_str(event.type)});
      const auto found = by_number_.find(*event.queue_pair);
      // An RmaChannel learns all that it needs from its completions.
      if (found != by_number_.end() && found->second->queue_pair_ &&
          found->second->queue_pair_->qp_num == *event.queue_pair)
        found->second->on_device_event(event.type);
  }
}

void Transport::read_mailbox() {
  for (const EventMailbox::Event& event : mailbox_.take()) on_event(event);
  if (const char* fault = device_.fault()) fail_all({FI_ENETDOWN, fault});
  if (!device_.has_failed() || std::exchange(has_left_device_, true)) return;
  // The descriptors of a device that has gone are readable for ever.
  context_.urgent_events.remove(device_.context()->async_fd);
  if (queues_) queues_->stop_wakeups();
}

// A listener stays with the device that had its address, so it must follow a bond's failover. The
// kernel cannot finish removing a device until its listeners are destroyed.
void Transport::on_listener_event(rdma_cm_event_type type) noexcept {
  if (type != RDMA_CM_EVENT_ADDR_CHANGE && type != RDMA_CM_EVENT_DEVICE_REMOVAL) return;
  listener_.reset();
  listen_again();
}

void Transport::listen_again() noexcept {
  const Nanos time = context_.clock.coarse_now();
  if (device_.has_failed() || time < next_listen_) return;
  try {
    listen();
  } catch (...) {
    next_listen_ = time + kSecond;
    log::info([] { return current_error().text(); });
  }
}

}  // namespace keel::verbs
