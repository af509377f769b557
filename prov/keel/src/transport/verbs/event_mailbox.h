// How a device's asynchronous events reach the endpoint that they concern.
#pragma once

#include <mutex>
#include <optional>
#include <vector>

#include "base/event_set.h"
#include "transport/verbs/handles.h"

namespace keel::verbs {

// The context of an endpoint's queue pairs, shared receive queue and completion queues. Any worker
// of the domain may be the one that reads the device's events, so it only leaves them here.
class EventMailbox {
 public:
  struct Event {
    ibv_event_type type;
    // Absent if the event concerns all queue pairs.
    std::optional<uint32_t> queue_pair;
  };

  explicit EventMailbox(const ibv_context* device);
  EventMailbox(const EventMailbox&) = delete;
  EventMailbox& operator=(const EventMailbox&) = delete;
  ~EventMailbox();

  // Posts `event` to the mailbox of its queue. An event of the port or the device goes to every
  // mailbox of `device`.
  static void forward(const ibv_context* device, const ibv_async_event& event) noexcept;

  // Says that another endpoint of the process has run out of queue pairs. No device raises this
  // event type for us.
  static constexpr ibv_event_type kRoomWanted = IBV_EVENT_WQ_FATAL;
  void ask_others_for_room() const noexcept;

  std::vector<Event> take() noexcept;
  // Readable while events wait.
  int fd() const { return signal_.fd(); }

 private:
  void post(const Event& event) noexcept;

  const ibv_context* const device_;
  // Any endpoint's thread may post here. No other lock is taken under it.
  std::mutex mutex_;
  std::vector<Event> events_;
  EventFd signal_;
};

}  // namespace keel::verbs
