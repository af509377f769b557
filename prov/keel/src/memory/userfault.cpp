#include "memory/userfault.h"

#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>

#include <algorithm>

#include "base/clock.h"
#include "base/error.h"
#include "base/threads.h"

namespace keel::memory {
namespace {

// The headers of RHEL 8 may lack the definitions below, and a build for it may run on a later
// kernel. UFFD_USER_MODE_ONLY is from Linux 5.11, and UFFDIO_CONTINUE with its mode from 5.13.
constexpr int kUserModeOnly = 1;
struct ContinueRequest {
  uffdio_range range;
  uint64_t mode;
  int64_t mapped;
};
constexpr unsigned long kContinue = _IOWR(UFFDIO, 0x07, ContinueRequest);
constexpr uint64_t kDontWake = 1;
// UFFD_FEATURE_WP_ASYNC, from Linux 6.7, lets any mapping be watched. From 5.19, shared memory and
// hugetlb can be watched without it.
constexpr uint64_t kAnyMapping = 1 << 15;

constexpr Nanos kQuietPatience = 20 * kMillisecond;
constexpr const char* kKernelRemedy = "it needs Linux 5.13 on x86-64 or 6.10 on aarch64";

UniqueFd open_userfault() {
  // User-mode-only needs no privilege, whatever vm.unprivileged_userfaultfd says.
  UniqueFd fd(static_cast<int>(syscall(SYS_userfaultfd, O_CLOEXEC | O_NONBLOCK | kUserModeOnly)));
  if (!fd) {
    const int code = errno;
    const char* remedy = code == EINVAL ? kKernelRemedy
                         : code == EMFILE
                             ? "raise the descriptor limit (ulimit -n)"
                             : "allow the userfaultfd system call in the container's seccomp "
                               "profile, or run with --security-opt seccomp=unconfined";
    throw Error(code,
                format("userfaultfd is unavailable (%s); %s", errno_text(code).c_str(), remedy));
  }
  const auto enable = [&](uint64_t more) {
    uffdio_api api{
        UFFD_API,
        UFFD_FEATURE_EVENT_UNMAP | UFFD_FEATURE_EVENT_REMOVE | UFFD_FEATURE_EVENT_REMAP | more, 0};
    return ioctl(fd.get(), UFFDIO_API, &api);
  };
  if (enable(kAnyMapping) != 0) checked(enable(0), "enable userfaultfd events");
  return fd;
}

}  // namespace

std::atomic<uint64_t> pending_events{0};

Userfault::Userfault() : fd_(open_userfault()) {
  // A forked child has inherited the count, and none of the events.
  pending_events.store(0);
  check_probe();
  reader_ = start_thread("keel-uffd", [this] { read_events(); });
  // A thread may allocate as it starts. If that discarded watched pages, it would wait for itself.
  for (Backoff backoff; !is_reading_.load();) backoff.pause();
}

Userfault::~Userfault() {
  stop_.raise();
  reader_.join();
}

// An older kernel answers an unknown ioctl as a newer one answers for watched memory, so prove
// that the probe can tell the two apart.
void Userfault::check_probe() const {
  const Mapping page = Mapping::anonymous(1);
  const Range range = Range::of(page.as<void>(), 1).whole_pages();
  const bool works = probe_once(range) == Status::unwatched && watch(range) == 0 &&
                     probe_once(range) == Status::watched;
  unwatch(range);
  if (!works)
    throw Error(FI_ENOSYS,
                format("this kernel's userfaultfd cannot watch memory; %s", kKernelRemedy));
}

// Write-protect mode with nothing protected gives the events and no faults.
int Userfault::watch(Range range) const {
  uffdio_register request{{range.start, range.size()}, UFFDIO_REGISTER_MODE_WP, 0};
  return ioctl(fd_.get(), UFFDIO_REGISTER, &request) == 0 ? 0 : errno;
}

int Userfault::unwatch(Range range) const {
  uffdio_range request{range.start, range.size()};
  return ioctl(fd_.get(), UFFDIO_UNREGISTER, &request) == 0 ? 0 : errno;
}

// UFFDIO_CONTINUE does nothing to anonymous memory, and its errors tell us the rest: EAGAIN
// while an event is outstanding, ENOENT outside a watched area, EINVAL inside one. Asking about
// the area catches shmat(SHM_REMAP), which replaces pages and sends no event.
//
// In watched shared memory the ioctl gets further, and at most maps pages as a read would.
Userfault::Status Userfault::probe_once(Range pages, Watchable kind) const {
  ContinueRequest request{{pages.start, pages.size()}, kDontWake, 0};
  const int failure = ioctl(fd_.get(), kContinue, &request) == 0 ? 0 : errno;
  if (failure == EAGAIN && request.mapped <= 0) return Status::changing;
  return failure == EINVAL || (failure != ENOENT && kind == Watchable::any) ? Status::watched
                                                                            : Status::unwatched;
}

Userfault::Status Userfault::probe(Range pages, Watchable kind) const {
  Status status = probe_once(pages, kind);
  if (status == Status::changing) {
    const Nanos deadline = now() + kQuietPatience;
    for (Backoff backoff; status == Status::changing && now() < deadline;
         status = probe_once(pages, kind))
      backoff.pause();
  }
  await_reader();
  return status;
}

void Userfault::await_reader() const {
  const uint64_t reads = reads_.load();
  for (Backoff backoff; reads % 2 == 1 && reads_.load() == reads;) backoff.pause();
}

bool Userfault::log_touches(Range range) const {
  if (overflowed_.load() != 0) return true;
  // An entry is overwritten only after it was acted on, so a torn one costs at most a miss.
  for (uint64_t at = tail_.load(), head = head_.load(); at < head; ++at) {
    const LogEntry& entry = log_[at % kLogSize];
    if (range.overlaps({entry.start.load(), entry.end.load()})) return true;
  }
  return false;
}

std::optional<MemoryEvent> Userfault::oldest_event() {
  // An overflow whose delivery failed must not be dropped in place of a later event.
  overflows_in_hand_ = 0;
  if (const uint64_t tail = tail_.load(); tail != head_.load()) {
    const LogEntry& entry = log_[tail % kLogSize];
    return MemoryEvent{entry.kind.load(), {entry.start.load(), entry.end.load()}};
  }
  overflows_in_hand_ = overflowed_.load();
  if (overflows_in_hand_ == 0) return std::nullopt;
  return MemoryEvent{MemoryEvent::Kind::discarded, {0, UINTPTR_MAX}};
}

void Userfault::drop_oldest_event() {
  pending_events.fetch_sub(std::max<uint64_t>(overflows_in_hand_, 1));
  if (overflows_in_hand_ != 0) {
    overflowed_.fetch_sub(std::exchange(overflows_in_hand_, 0));
  } else {
    tail_.fetch_add(1);
  }
}

void Userfault::append(MemoryEvent::Kind kind, Range range) {
  pending_events.fetch_add(1);
  const uint64_t head = head_.load();
  if (head - tail_.load() == kLogSize) {
    overflowed_.fetch_add(1);
    return;
  }
  LogEntry& entry = log_[head % kLogSize];
  entry.kind.store(kind);
  entry.start.store(range.start);
  entry.end.store(range.end);
  head_.store(head + 1);
}

void Userfault::read_events() {
  using Kind = MemoryEvent::Kind;
  is_reading_.store(true);
  for (pollfd fds[] = {{fd_.get(), POLLIN, 0}, {stop_.fd(), POLLIN, 0}}; fds[1].revents == 0;) {
    if (poll(fds, 2, -1) <= 0) continue;
    uffd_msg messages[16];
    pending_events.fetch_add(1);
    reads_.fetch_add(1);
    const ssize_t size = read(fd_.get(), messages, sizeof messages);
    for (ssize_t i = 0; i < size / static_cast<ssize_t>(sizeof(uffd_msg)); ++i) {
      const uffd_msg& message = messages[i];
      if (message.event == UFFD_EVENT_REMAP) {
        const auto& move = message.arg.remap;
        // MREMAP_DONTUNMAP empties the old area and sends no unmap event for it.
        append(Kind::discarded, {move.from, move.from + move.len});
        append(Kind::arrived, {move.to, move.to + move.len});
      } else {
        append(message.event == UFFD_EVENT_UNMAP ? Kind::unmapped : Kind::discarded,
               {message.arg.remove.start, message.arg.remove.end});
      }
    }
    reads_.fetch_add(1);
    pending_events.fetch_sub(1);
    logged_.raise();
  }
  // Closing ends every watch and wakes any thread that waits in an unmap. It must come before this
  // thread exits, because exiting discards the thread's stack, which may be watched.
  fd_.reset();
}

}  // namespace keel::memory
