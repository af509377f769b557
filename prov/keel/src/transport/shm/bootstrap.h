// Where endpoints on one node find each other: Unix sockets, abstract where the network
// namespace is shared and in a directory where it is not.
#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

#include "base/hash.h"
#include "transport/refusal.h"
#include "transport/transport.h"

namespace keel::shm {

enum class Route : uint8_t { network_namespace, directory };

// What an endpoint's socket shows. A file can also go `missing` because someone has removed it.
enum class Presence : uint8_t { listening, dead, missing };

// A socket that lives for one handshake, so peers cost no descriptors.
struct Pending {
  UniqueFd socket;
  Route route = Route::network_namespace;
  // As our namespaces see the other end. The PID is 0 if it has none here.
  pid_t pid = 0;
  uid_t uid = 0;
  // The challenge on this connection has been answered, with `nonce`, so the hello comes next.
  bool has_proof = false;
  Digest nonce{};
  // Our answer, once the hello has been dealt with.
  std::optional<Refusal> verdict{};
};

class Bootstrap {
 public:
  // `open_to_all` lets other users connect, for endpoints that have an auth_key.
  Bootstrap(uint64_t id, std::string directory, bool open_to_all, EventSet& events);
  Bootstrap(const Bootstrap&) = delete;
  Bootstrap& operator=(const Bootstrap&) = delete;
  ~Bootstrap();

  // Also accepts connections to a service number. Throws FI_EADDRINUSE if it is taken.
  void listen_as_service(uint16_t port);
  // Reserves a service number for an endpoint that does not use shared memory. On its node a
  // service is known by its number alone, so no other endpoint may have that number. Throws
  // FI_EADDRINUSE.
  static UniqueFd claim_service(uint16_t port);
  // Whether someone other than `user` has the service at `port`. Throws for a shortage.
  static bool is_anothers_service(uint16_t port, uid_t user);

  // Returns false if nobody is connecting. Throws if a shortage keeps a connection waiting.
  bool accept(Pending& pending);

  // Succeeds without the peer's help. Throws FI_ECONNREFUSED if nobody is there.
  Pending connect(const Address& peer) const;
  // Makes the peer's event set readable. Returns false if a shortage prevents that.
  bool wake(const Address& peer, Route route) const noexcept;
  // Does not disturb the peer. A stopped peer counts as listening, as does any peer while a
  // shortage prevents the check.
  Presence presence(uint64_t id, Route route) const noexcept;
  bool has_file(uint64_t id) const;
  // For a peer that does not answer: one that closes removes its file, and one that dies cannot.
  Fate fate_of(uint64_t id) const noexcept;
  // Whether some keel endpoint in this network namespace has a connection that it has not accepted.
  static bool has_unaccepted_connections() noexcept;

 private:
  struct Listener {
    UniqueFd socket;
    Route route;
  };

  // Returns 0 or an errno value.
  int probe(uint64_t id, Route route) const noexcept;
  std::string name_of(uint64_t id, Route route) const;
  std::string name_of(const Address& peer, Route route) const;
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
