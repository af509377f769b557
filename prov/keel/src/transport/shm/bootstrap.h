// Where endpoints on one node find each other: Unix sockets, abstract where the network
// namespace is shared and in a directory where it is not.
#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

#include "base/address.h"
#include "base/event_set.h"

namespace keel::shm {

enum class Route : uint8_t { network_namespace, directory };

// A socket that lives for one handshake, so peers cost no descriptors.
struct Call {
  UniqueFd socket;
  Route route = Route::network_namespace;
  // As our namespaces see the other end. The PID is 0 if it has none here.
  pid_t pid = 0;
  uid_t uid = 0;
};

class Bootstrap {
 public:
  // `open_to_all` lets other users call, for endpoints that have an auth_key.
  Bootstrap(uint64_t id, std::string directory, bool open_to_all, EventSet& events);
  Bootstrap(const Bootstrap&) = delete;
  Bootstrap& operator=(const Bootstrap&) = delete;
  ~Bootstrap();

  // Also answers calls to a service number. Throws FI_EADDRINUSE if it is taken.
  void listen_as_service(uint16_t port);
  // Calls that have come in since the last time.
  std::vector<Call> answer();

  // Succeeds without the peer's help. Throws FI_ECONNREFUSED if nobody is there.
  Call call(const Address& peer) const;
  // Makes the peer's event set readable.
  void wake(uint64_t id, Route route) const;
  // Does not disturb the peer, and holds for one that is stopped.
  bool is_present(uint64_t id, Route route) const;

 private:
  struct Listener {
    UniqueFd socket;
    Route route;
  };

  std::string name_of(uint64_t id, Route route) const;
  void listen(const std::string& name, Route route);
  void listen_in_directory(bool open_to_all);
  void remove_stale_files() const;

  const uint64_t id_;
  const std::string directory_;
  EventSet& events_;
  std::vector<Listener> listeners_;
  bool in_directory_ = false;
};

}  // namespace keel::shm
