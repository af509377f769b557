#include "base/event_set.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>

#include <algorithm>

#include "base/error.h"

namespace keel {

EventSet::EventSet() : epoll_(checked(epoll_create1(EPOLL_CLOEXEC), "create an epoll set")) {}

void EventSet::add(int fd, uint64_t tag) { insert(fd, EPOLLIN, tag); }

void EventSet::add_edge_triggered(int fd, uint64_t tag) { insert(fd, EPOLLIN | EPOLLET, tag); }

void EventSet::insert(int fd, uint32_t events, uint64_t tag) {
  epoll_event event{events, {.u64 = tag}};
  checked(epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, fd, &event), "add to an epoll set");
}

void EventSet::change(int fd, uint32_t events, uint64_t tag) {
  epoll_event event{events, {.u64 = tag}};
  epoll_ctl(epoll_.get(), EPOLL_CTL_MOD, fd, &event);
}

void EventSet::remove(int fd) { epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, fd, nullptr); }

bool EventSet::has_readable() const {
  epoll_event event;
  return epoll_wait(epoll_.get(), &event, 1, 0) > 0;
}

void EventSet::wait_precisely(std::optional<Nanos> timeout) const {
  pollfd set{epoll_.get(), POLLIN, 0};
  const timespec span = to_timespec(std::max<Nanos>(timeout.value_or(0), 0));
  ppoll(&set, 1, timeout ? &span : nullptr, nullptr);
}

std::span<epoll_event> EventSet::take(std::span<epoll_event> room) const {
  const int count = epoll_wait(epoll_.get(), room.data(), static_cast<int>(room.size()), 0);
  return room.first(count > 0 ? static_cast<size_t>(count) : 0);
}

EventFd::EventFd() : event_(checked(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "create an eventfd")) {}

void EventFd::raise() const { eventfd_write(event_.get(), 1); }

bool EventFd::clear() const {
  eventfd_t count;
  return eventfd_read(event_.get(), &count) == 0;
}

Timer::Timer()
    : timer_(
          checked(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK), "create a timer")) {}

void Timer::set(Nanos delay) const {
  const itimerspec setting{{}, to_timespec(delay)};
  timerfd_settime(timer_.get(), 0, &setting, nullptr);
}

// Uses poll, because epoll_wait also fails with EINTR when the process is stopped and continued.
bool await_readable(int fd, int timeout_ms) {
  pollfd readable{fd, POLLIN, 0};
  return poll(&readable, 1, timeout_ms) >= 0 || errno != EINTR;
}

void set_nonblocking(int fd) {
  checked(fcntl(fd, F_SETFL, fcntl(fd, F_GETFL) | O_NONBLOCK), "make a descriptor non-blocking");
}

}  // namespace keel
