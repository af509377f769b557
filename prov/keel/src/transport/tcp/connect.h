// Connecting to a peer. Its addresses are tried one after another, a moment apart, and the first at
// which the peer itself answers is kept. The peer may be computing, so no answer is no failure.
#pragma once

#include <list>

#include "transport/tcp/handshake_socket.h"
#include "transport/transport.h"

namespace keel::tcp {

class Link;
class Transport;

class Connector {
 public:
  // Throws for a shortage. It tries nothing until `tick`.
  Connector(Transport& transport, Link& link, std::vector<Ip> ips, const LinkHistory& history,
            const Ip& from);

  // Starts the attempts that are due. Returns whether some are still to start.
  bool tick(Nanos time) noexcept;
  // Whether the peer may take this connection for a link at any moment.
  bool has_proved() const;
  // The address of an attempt that has connected, and awaits the peer's answer.
  std::optional<Ip> awaited_ip() const;
  // For a peer that has the proof, and would otherwise take the closed socket for our death.
  void say_goodbye() noexcept;

 private:
  struct Attempt final : Socket::Handler {
    Attempt(Connector& owner, const Ip& to, Nanos due) : initiator(owner), ip(to), due_at(due) {}
    unsigned on_ready(uint32_t /*events*/) noexcept override { return initiator.advance(*this); }

    Connector& initiator;
    const Ip ip;
    // With neither a connection nor a failure, it waits to start.
    std::optional<HandshakeSocket> connection;
    Error failure;
    Nanos due_at;
    // The attempt goes to kProbePort, only to learn whether the host is there.
    bool is_probe = false;
    // The refusal came from a keel endpoint, and not from a kernel.
    bool was_refused = false;
    unsigned retries = 0;
    unsigned resets = 0;
    unsigned old_links_met = 0;
  };

  void start(Attempt& attempt);
  unsigned advance(Attempt& attempt) noexcept;
  bool converse(Attempt& attempt);
  void on_failure(Attempt& attempt, Error error) noexcept;
  void retry(Attempt& attempt) noexcept;
  void give_up() noexcept;

  Transport& transport_;
  Link& link_;
  const LinkHistory history_;
  // Unset if the kernel is to choose.
  const Ip from_;
  std::list<Attempt> attempts_;
};

}  // namespace keel::tcp
