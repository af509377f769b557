#include "transport/verbs/event_mailbox.h"

#include <utility>

#include "base/per_process.h"

namespace keel::verbs {

EventMailbox::EventMailbox(const ibv_context* device) : device_(device) {
  Instances<EventMailbox>::add(*this);
}

EventMailbox::~EventMailbox() { Instances<EventMailbox>::remove(*this); }

void EventMailbox::forward(const ibv_context* device, const ibv_async_event& event) noexcept {
  // The queues of a trial have no mailbox.
  const auto post_to = [&](void* context, std::optional<uint32_t> queue_pair) {
    if (context != nullptr)
      static_cast<EventMailbox*>(context)->post({event.event_type, queue_pair});
  };
  switch (event.event_type) {
    case IBV_EVENT_CQ_ERR:
      return post_to(event.element.cq->cq_context, {});
    case IBV_EVENT_SRQ_ERR:
      return post_to(event.element.srq->srq_context, {});
    case IBV_EVENT_QP_FATAL:
    case IBV_EVENT_QP_REQ_ERR:
    case IBV_EVENT_QP_ACCESS_ERR:
    case IBV_EVENT_QP_LAST_WQE_REACHED:
      return post_to(event.element.qp->qp_context, event.element.qp->qp_num);
    case IBV_EVENT_DEVICE_FATAL:
    case IBV_EVENT_PORT_ERR:
    case IBV_EVENT_LID_CHANGE:
    case IBV_EVENT_GID_CHANGE:
    case IBV_EVENT_PKEY_CHANGE:
      return Instances<EventMailbox>::with_all([&](const auto& all) {
        for (EventMailbox* each : all)
          if (each->device_ == device) post_to(each, {});
      });
    default:
      return;
  }
}

void EventMailbox::ask_others_for_room() const noexcept {
  Instances<EventMailbox>::with_all([&](const auto& all) {
    for (EventMailbox* other : all)
      if (other != this) other->post({kRoomWanted, {}});
  });
}

void EventMailbox::post(const Event& event) noexcept {
  const std::lock_guard guard(mutex_);
  if (!event.queue_pair && !events_.empty() && events_.back().type == event.type) return;
  try {
    events_.push_back(event);
    signal_.raise();
  } catch (const std::bad_alloc&) {
    // Failed completions report the fault too, only later.
  }
}

std::vector<EventMailbox::Event> EventMailbox::take() noexcept {
  const std::lock_guard guard(mutex_);
  if (!events_.empty()) signal_.clear();
  return std::exchange(events_, {});
}

}  // namespace keel::verbs
