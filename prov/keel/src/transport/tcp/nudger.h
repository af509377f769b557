// Nudges, which travel on connections of their own to a peer's listening port.
//
// The link's own socket will not do: it may be full, and a thread that waits for urgent data on a
// socket is woken by all its data. A nudge is one byte. Its connection stays for a second if more
// are likely, and ends with a reset, which leaves no TIME_WAIT.
#pragma once

#include <list>
#include <memory>

#include "transport/tcp/socket.h"
#include "transport/transport.h"

namespace keel::tcp {

class Nudger {
 public:
  static constexpr Nanos kIdleTime = kSecond;

  Nudger(SocketSet& sockets, const TransportContext& context)
      : sockets_(sockets), context_(context) {}

  // Returns false if it cannot connect now.
  bool nudge(const Ip& ip, uint16_t port, bool expects_more) noexcept;

  // For a connection that has just been accepted.
  static bool is_nudge(const UniqueFd& stream) noexcept;
  void adopt(UniqueFd stream);
  // Frees a descriptor. Returns false if it has none.
  bool give_way() noexcept;
  void close_idle() noexcept;

 private:
  struct Channel final : Socket::Handler {
    Channel(Nudger& owner, const Ip& to, uint16_t at) : nudger(owner), ip(to), port(at) {}
    Channel(const Channel&) = delete;
    Channel& operator=(const Channel&) = delete;
    ~Channel();
    unsigned on_ready(uint32_t events) noexcept override;
    bool is_incoming() const { return port == 0; }
    // Sends a nudge. Returns whether the connection is to stay.
    bool ring() noexcept;
    // Reads nudges. Returns whether the connection is to stay.
    bool receive() noexcept;

    Nudger& nudger;
    const Ip ip;
    const uint16_t port;
    std::unique_ptr<Socket> socket;
    Nanos used_at = nudger.context_.clock.coarse_now();
    bool stays = false;
  };

  void close(const Channel& channel) noexcept;

  SocketSet& sockets_;
  const TransportContext& context_;
  // Least recently used first.
  std::list<Channel> outgoing_;
  // Oldest first.
  std::list<Channel> incoming_;
};

}  // namespace keel::tcp
