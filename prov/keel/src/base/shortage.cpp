#include "base/shortage.h"

#include <poll.h>
#include <sys/socket.h>

namespace keel {
namespace {

// Null if the code is not a shortage's.
const char* resource_of(int code) {
  switch (code) {
    case ENOMEM:
    case ENOBUFS:
    case EAGAIN:
      return "memory or address space (ulimit -v, ulimit -l, vm.max_map_count)";
    case EMFILE:
      return "file descriptors (ulimit -n)";
    case ENFILE:
      return "file descriptors (fs.file-max)";
    case ETOOMANYREFS:
      return "file descriptors in flight, which all of a user's processes share (ulimit -n)";
    case ENOSPC:
      return "epoll watches (fs.epoll.max_user_watches)";
    default:
      return nullptr;
  }
}

}  // namespace

bool is_shortage(const Error& error) { return resource_of(error.code()) != nullptr; }

Error lasting_shortage(const Error& cause) noexcept {
  return Error::formatted(cause.code(), "short of %s for %d s: %s", resource_of(cause.code()),
                          static_cast<int>(kShortagePatience / kSecond), cause.what());
}

UniqueFd accept_or_throw_shortage(const UniqueFd& listener, const char* action) {
  UniqueFd connection(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  // The kernel finds a descriptor before it looks for a connection.
  const int failure = errno;
  pollfd waiting{listener.get(), POLLIN, 0};
  if (!connection && failure != EAGAIN && is_shortage(Error(failure)) && poll(&waiting, 1, 0) != 0)
    throw system_error(action, failure);
  return connection;
}

}  // namespace keel
