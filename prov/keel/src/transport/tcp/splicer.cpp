#include "transport/tcp/splicer.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>

#include "base/log.h"

namespace keel::tcp {
namespace {

// A larger pipe gains little, and 128 of these use up a user's share (fs.pipe-user-pages-soft).
constexpr int kPipeSize = 512 << 10;

constexpr int kConnectionErrors[] = {EPIPE, ECONNRESET, ETIMEDOUT, EHOSTUNREACH, ENETUNREACH};

// splice has no MSG_NOSIGNAL.
class SigpipeBlock {
 public:
  SigpipeBlock() {
    sigemptyset(&sigpipe_);
    sigaddset(&sigpipe_, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &sigpipe_, &before_);
  }
  SigpipeBlock(const SigpipeBlock&) = delete;
  SigpipeBlock& operator=(const SigpipeBlock&) = delete;
  ~SigpipeBlock() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

  void discard_pending() const {
    const timespec no_wait{};
    sigtimedwait(&sigpipe_, nullptr, &no_wait);
  }

 private:
  sigset_t sigpipe_;
  sigset_t before_;
};

}  // namespace

bool Splicer::open() noexcept {
  if (read_end_) return true;
  int ends[2];
  if (pipe2(ends, O_CLOEXEC | O_NONBLOCK) != 0) return false;
  read_end_ = UniqueFd(ends[0]);
  write_end_ = UniqueFd(ends[1]);
  // Asking for twice the size first fails near the user's limit, and so leaves some of the user's
  // share to other programs. The default size also works.
  if (fcntl(ends[0], F_SETPIPE_SZ, 2 * kPipeSize) > 0) fcntl(ends[0], F_SETPIPE_SZ, kPipeSize);
  return true;
}

void Splicer::close() noexcept {
  read_end_ = {};
  write_end_ = {};
  holder_ = nullptr;
  held_ = 0;
}

// Goes on after a short count, which may hide an error and its SIGPIPE.
Moved Splicer::pump(const Socket& socket, std::span<std::byte> bytes) noexcept {
  size_t sent = 0;
  while (sent != bytes.size()) {
    if (held_ == 0) {
      const iovec rest{&bytes[sent], bytes.size() - sent};
      const ssize_t taken = vmsplice(write_end_.get(), &rest, 1, SPLICE_F_NONBLOCK);
      if (taken <= 0) return {sent, taken < 0 && errno != EAGAIN ? errno : EFAULT};
      held_ = static_cast<size_t>(taken);
    }
    const Moved moved = socket.send_from_pipe(read_end_, held_, sent + held_ != bytes.size());
    if (moved.bytes == 0) return {sent, moved.error};
    sent += moved.bytes;
    held_ -= moved.bytes;
  }
  return {sent, 0};
}

std::optional<Moved> Splicer::send(const Socket& socket, std::span<std::byte> bytes) noexcept {
  if ((holder_ != &socket && !is_free()) || !open()) return {};
  const SigpipeBlock block;
  const Moved moved = pump(socket, bytes);
  holder_ = held_ != 0 ? &socket : nullptr;
  if (moved.error == 0) return moved;
  block.discard_pending();
  close();
  // The kernel reports a connection's error only once, so a fallback to copying would miss it.
  if (std::ranges::count(kConnectionErrors, moved.error) != 0) return moved;
  // Some memory has no pages to lend. Anything else that lasts is a seccomp filter, or the like.
  is_denied_ = moved.error != EFAULT && moved.error != ENOMEM;
  if (is_denied_)
    log::info([&] { return "TCP copies large messages: splice: " + errno_text(moved.error); });
  if (moved.bytes == 0) return {};
  return Moved{moved.bytes, 0};
}

}  // namespace keel::tcp
