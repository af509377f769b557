// A question to an endpoint in this network namespace.
#pragma once

#include <unistd.h>

#include "base/error.h"
#include "base/unix_socket.h"
#include "inspect/question.h"

namespace keel::info {

constexpr const char* kRefused = "it answers only its own user, and root";

struct LocalQuery {
  // A rootless container does not recognise the host's root, so root may connect `as_user`, the
  // container's owner.
  LocalQuery(const std::string& socket_name, const inspect::Question& question,
             std::optional<uid_t> as_user = {})
      : name(socket_name) {
    const bool has_switched_user = as_user && seteuid(*as_user) == 0;
    failure = SocketName(name).connect(socket);
    if (has_switched_user) checked(seteuid(0), "become root again");
    owner = credentials_of(socket);
    // If this fails, so does reading the answer.
    send(socket.get(), &question, sizeof question, MSG_NOSIGNAL);
  }

  std::string name;
  UniqueFd socket = open_unix_socket(SOCK_STREAM);
  // An errno value. A socket that could not connect has no owner.
  int failure = 0;
  ucred owner{};
};

}  // namespace keel::info
