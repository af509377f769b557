// fid_eq. keel has no asynchronous control operations, so it holds only the application's events.
#pragma once

#include <rdma/fi_eq.h>

#include <deque>
#include <mutex>
#include <vector>

#include "base/event_set.h"
#include "ofi/fabric.h"

namespace keel::ofi {

class EventQueue : public Object<EventQueue, fid_eq, FI_CLASS_EQ> {
 public:
  EventQueue(Fabric& fabric, const fi_eq_attr* attributes, void* context);

  int control(int command, void* argument);
  bool empty();
  ssize_t read(uint32_t* event, void* data, size_t size, int timeout_ms, uint64_t flags);
  ssize_t write(uint32_t event, const void* data, size_t size);

 private:
  struct Event {
    uint32_t kind;
    std::vector<std::byte> data;
  };

  Use<Fabric> fabric_;
  // The queue belongs to no domain, so it has a lock of its own.
  std::mutex mutex_;
  std::deque<Event> events_;
  // Raised exactly while there are events.
  EventFd nonempty_;
};

}  // namespace keel::ofi
