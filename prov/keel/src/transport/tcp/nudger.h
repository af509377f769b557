// Nudges peers by calling at their listening ports, which are their bells.
//
// The link's own socket will not do: it may be full, and a thread that waits for urgent data on a
// socket is woken by all its data. The call sends one byte and resets, which leaves no TIME_WAIT.
#pragma once

#include <list>
#include <memory>

#include "transport/tcp/socket.h"

namespace keel::tcp {

class Nudger {
 public:
  explicit Nudger(SocketSet& sockets) : sockets_(sockets) {}

  // Returns false if it cannot call now.
  bool nudge(const Ip& ip, uint16_t port) noexcept;

 private:
  struct Call final : Socket::Handler {
    explicit Call(Nudger& owner) : nudger(owner) {}
    unsigned on_ready(uint32_t events) noexcept override;

    Nudger& nudger;
    std::unique_ptr<Socket> socket;
  };

  SocketSet& sockets_;
  // Those that have yet to connect, oldest first.
  std::list<Call> calls_;
};

}  // namespace keel::tcp
