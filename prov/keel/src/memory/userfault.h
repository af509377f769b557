// A userfaultfd that reports changes to the address space and never serves a page fault.
#pragma once

#include <atomic>
#include <optional>
#include <thread>

#include "base/event_set.h"
#include "base/handles.h"
#include "base/range.h"

namespace keel::memory {

struct MemoryEvent {
  enum class Kind : uint8_t {
    // The pages are gone or about to go; the area stays.
    discarded,
    unmapped,
    // A watched area has moved here.
    arrived,
  };
  Kind kind;
  Range range;
};

// The events that the process's reader has taken from the kernel, or is taking, and that have not
// been acted on. It rises before any call that unmaps watched memory returns.
[[gnu::visibility("hidden")]] extern std::atomic<uint64_t> pending_events;

// What may be watched. Only private anonymous memory has its every change reported: a file can also
// be truncated.
enum class Watchable { anonymous, any };

// A thread that unmaps watched memory sleeps until its event is read. It may hold any lock,
// malloc's or (in a signal handler) ours, so the reader thread takes none and never allocates:
// it only appends to a log.
class Userfault {
 public:
  enum class Status { watched, unwatched, changing };

  // Throws an Error that gives the reason and its remedy.
  Userfault();
  Userfault(const Userfault&) = delete;
  Userfault& operator=(const Userfault&) = delete;
  ~Userfault();

  // Both take whole areas, and return 0 or an errno value.
  int watch(Range range) const;
  int unwatch(Range range) const;

  // Whether the pages lie within one watched area. The kernel frees an address before it sends
  // the event, so this waits briefly for events in flight and says `changing` if they keep
  // coming. After any other answer, the log holds every change made before the call.
  Status probe(Range pages, Watchable kind = Watchable::anonymous) const;

  // Waits until the events that the reader is taking from the kernel, if any, are in the log.
  void await_reader() const;
  bool has_events() const { return head_.load() != tail_.load() || overflowed_.load(); }
  // It changes before any call that unmaps watched memory returns.
  const std::atomic<uint64_t>& reads() const { return reads_; }
  bool log_touches(Range range) const;

  // For one consumer at a time. An event stays in the log until it has been acted on.
  std::optional<MemoryEvent> oldest_event();
  void drop_oldest_event();
  // Raised after events are logged.
  const EventFd& logged() const { return logged_; }

 private:
  static constexpr size_t kLogSize = 4096;
  struct LogEntry {
    std::atomic<MemoryEvent::Kind> kind;
    std::atomic<uintptr_t> start;
    std::atomic<uintptr_t> end;
  };

  Status probe_once(Range pages, Watchable kind = Watchable::anonymous) const;
  void check_probe() const;
  void read_events();
  void append(MemoryEvent::Kind kind, Range range);

  UniqueFd fd_;
  EventFd stop_;
  EventFd logged_;
  // The atomics below are sequentially consistent: `probe` relies on their order relative to system
  // calls in two threads, and none is on a path where the fence would show.
  //
  // Odd from before the reader takes an event from the kernel until the event is logged.
  std::atomic<uint64_t> reads_{0};
  std::atomic<uint64_t> head_{0};
  std::atomic<uint64_t> tail_{0};
  // Counts events that did not fit. They are replaced by one that covers everything.
  std::atomic<uint64_t> overflowed_{0};
  uint64_t overflows_in_hand_ = 0;
  LogEntry log_[kLogSize];
  std::atomic<bool> is_reading_{false};
  std::thread reader_;
};

}  // namespace keel::memory
