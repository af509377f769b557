// Descriptors that are waited for together.
#pragma once

#include <sys/epoll.h>

#include <optional>
#include <span>

#include "base/clock.h"
#include "base/handles.h"

namespace keel {

// An epoll set.
class EventSet {
 public:
  EventSet();

  void add(int fd, uint64_t tag = 0);
  // The descriptor is reported once for each event, whether or not anyone reads from it.
  void add_edge_triggered(int fd, uint64_t tag);
  void change(int fd, uint32_t events, uint64_t tag);
  void remove(int fd);
  bool has_readable() const;
  // Waits until a member is readable. The timeout has nanosecond resolution; none means for ever.
  void wait_precisely(std::optional<Nanos> timeout) const;
  // Fills the front of `room` with the members that are ready now, and returns that part.
  std::span<epoll_event> take(std::span<epoll_event> room) const;
  int fd() const { return epoll_.get(); }

 private:
  void insert(int fd, uint32_t events, uint64_t tag);

  UniqueFd epoll_;
};

// Readable from `raise` until `clear`.
class EventFd {
 public:
  EventFd();

  void raise() const;
  bool clear() const;
  int fd() const { return event_.get(); }

 private:
  UniqueFd event_;
};

// Readable from the time it is due until it is set again or cleared.
class Timer {
 public:
  Timer();

  // A delay of 0 clears the timer.
  void set(Nanos delay) const;
  int fd() const { return timer_.get(); }

 private:
  UniqueFd timer_;
};

// A negative timeout waits for ever. Returns false if a signal handler has run.
bool await_readable(int fd, int timeout_ms);
void set_nonblocking(int fd);

}  // namespace keel
