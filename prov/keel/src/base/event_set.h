// Descriptors that are waited for together.
#pragma once

#include <sys/epoll.h>

#include <span>

#include "base/clock.h"
#include "base/handles.h"

namespace keel {

// An epoll set.
class EventSet {
 public:
  EventSet();

  void add(int fd, uint64_t tag = 0);
  void change(int fd, uint32_t events, uint64_t tag);
  void remove(int fd);
  // A negative timeout waits for ever. Returns whether a member is readable.
  bool wait(int timeout_ms) const;
  // Fills the front of `room` with the members that are ready now, and returns that part.
  std::span<epoll_event> take(std::span<epoll_event> room) const;
  int fd() const { return epoll_.get(); }

 private:
  UniqueFd epoll_;
};

// Readable from `raise` until `clear`.
class Signal {
 public:
  Signal();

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

void set_nonblocking(int fd);

}  // namespace keel
