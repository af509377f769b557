#include "base/unix_socket.h"

#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <cstring>

#include "base/error.h"
#include "base/whoami.h"

namespace keel {

SocketName::SocketName(const std::string& name)
    : size_(static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + name.size())) {
  if (name.size() >= sizeof address_.sun_path)
    throw Error(FI_EINVAL, format("the socket path %s is longer than %zu bytes", name.c_str(),
                                  sizeof address_.sun_path - 1));
  std::memcpy(address_.sun_path, name.data(), name.size());
  if (name[0] == '@') address_.sun_path[0] = '\0';
}

int SocketName::apply(int (*call)(int, const sockaddr*, socklen_t), const UniqueFd& socket) const {
  // A socket that could not be made has left its cause in errno.
  if (!socket) return errno;
  return call(socket.get(), reinterpret_cast<const sockaddr*>(&address_), size_) == 0 ? 0 : errno;
}

UniqueFd open_unix_socket(int type) {
  return UniqueFd(socket(AF_UNIX, type | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
}

ucred credentials_of(const UniqueFd& socket) {
  ucred other{0, static_cast<uid_t>(-1), 0};
  socklen_t size = sizeof other;
  getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &other, &size);
  return other;
}

bool is_surely_own_user(uid_t user) noexcept {
  constexpr uid_t kNobody = 65534;
  return user == geteuid() && (user != kNobody || is_in_first_user_namespace());
}

}  // namespace keel
