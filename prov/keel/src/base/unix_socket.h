// Unix sockets that have names.
#pragma once

#include <sys/socket.h>
#include <sys/un.h>

#include <string>

#include "base/handles.h"

namespace keel {

// An inspection socket's name is this prefix, the process's id and the endpoint's id.
constexpr const char* kInspectionPrefix = "@keel-inspect-";

// Names that start with '@' are abstract.
class SocketName {
 public:
  // Throws if the name is too long.
  explicit SocketName(const std::string& name);

  // Both return 0 or an errno value.
  int connect(const UniqueFd& socket) const { return apply(::connect, socket); }
  int bind(const UniqueFd& socket) const { return apply(::bind, socket); }

 private:
  int apply(int (*call)(int, const sockaddr*, socklen_t), const UniqueFd& socket) const;

  sockaddr_un address_{AF_UNIX, {}};
  socklen_t size_;
};

// The socket is non-blocking. On failure the result is empty, and errno has the cause.
UniqueFd open_unix_socket(int type);
// The credentials of the socket's peer, as this process's namespaces number them.
ucred credentials_of(const UniqueFd& socket);
// Whether `user` is this process's user for certain. In a user namespace, all users that are not
// mapped look like the user "nobody".
bool is_surely_own_user(uid_t user) noexcept;

}  // namespace keel
