// Unix sockets that have names.
#pragma once

#include <sys/socket.h>
#include <sys/un.h>

#include <string>

#include "base/handles.h"

namespace keel {

// The process's id and the endpoint's follow it.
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

// It does not block. If it cannot be made, the cause is in errno.
UniqueFd open_unix_socket(int type);
// Of the other end, as this process's namespaces number them.
ucred credentials_of(const UniqueFd& socket);
// Whether that is this process's user for certain. In a user namespace, all users that are not
// mapped look like the user "nobody".
bool is_surely_own_user(uid_t user) noexcept;

}  // namespace keel
