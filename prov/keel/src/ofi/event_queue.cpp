#include "ofi/event_queue.h"

#include <algorithm>

#include "ofi/waitable.h"

namespace keel::ofi {
namespace {

fi_ops_eq event_queue_table = {
    .size = sizeof(fi_ops_eq),
    .read =
        [](fid_eq* queue, uint32_t* event, void* data, size_t size, uint64_t flags) {
          return guarded([&] { return EventQueue::of(queue).read(event, data, size, 0, flags); });
        },
    .readerr = [](fid_eq*, fi_eq_err_entry*, uint64_t) -> ssize_t { return -FI_EAGAIN; },
    .write =
        [](fid_eq* queue, uint32_t event, const void* data, size_t size, uint64_t /*flags*/) {
          return guarded([&] { return EventQueue::of(queue).write(event, data, size); });
        },
    .sread =
        [](fid_eq* queue, uint32_t* event, void* data, size_t size, int timeout_ms,
           uint64_t flags) {
          return guarded(
              [&] { return EventQueue::of(queue).read(event, data, size, timeout_ms, flags); });
        },
    .strerror = [](fid_eq* /*queue*/, int code, const void* /*data*/, char* text,
                   size_t size) { return give_text(fi_strerror(code), text, size); },
};

}  // namespace

EventQueue::EventQueue(Fabric& fabric, const fi_eq_attr* attributes, void* context)
    : Object(context), fabric_(fabric) {
  wants_descriptor(enum_value(required(attributes, "fi_eq_open: attr is null").wait_obj));
  ops = &event_queue_table;
}

int EventQueue::control(int command, void* argument) {
  return describe_wait_object(command, argument, FI_WAIT_FD, nonempty_.fd());
}

bool EventQueue::empty() {
  const std::lock_guard lock(mutex_);
  return events_.empty();
}

ssize_t EventQueue::read(uint32_t* event, void* data, size_t size, int timeout_ms, uint64_t flags) {
  const Deadline deadline(timeout_ms);
  std::unique_lock lock(mutex_);
  while (events_.empty()) {
    if (deadline.passed()) return -FI_EAGAIN;
    lock.unlock();
    if (!await_readable(nonempty_.fd(), deadline.milliseconds_left())) return -FI_EAGAIN;
    lock.lock();
  }
  const Event& oldest = events_.front();
  const size_t length = oldest.data.size();
  if (size < length || (data == nullptr && length != 0)) return -FI_ETOOSMALL;
  if (event != nullptr) *event = oldest.kind;
  std::copy(oldest.data.begin(), oldest.data.end(), static_cast<std::byte*>(data));
  if ((flags & FI_PEEK) == 0) events_.pop_front();
  if (events_.empty()) nonempty_.clear();
  return static_cast<ssize_t>(length);
}

ssize_t EventQueue::write(uint32_t event, const void* data, size_t size) {
  require(data != nullptr || size == 0, FI_EINVAL, "fi_eq_write: the event is null");
  const auto* bytes = static_cast<const std::byte*>(data);
  const std::lock_guard lock(mutex_);
  events_.push_back({event, {bytes, bytes + size}});
  nonempty_.raise();
  return static_cast<ssize_t>(size);
}

}  // namespace keel::ofi
