// Zero copy: gives a socket the pages of a buffer, by vmsplice and splice through a pipe.
//
// The bytes are read when they leave the host, or on loopback when the peer receives them. So
// the lender can confirm that they stayed unchanged only after the peer says that it has them.
#pragma once

#include "transport/tcp/socket.h"

namespace keel::tcp {

// An endpoint has one, which serves one socket at a time.
class Splicer {
 public:
  bool is_free() const { return !is_denied_ && holder_ == nullptr; }
  // Sends as much as the socket takes. The next call for that socket must go on from there.
  // Returns nothing if these bytes must be copied instead.
  std::optional<Moved> send(const Socket& socket, std::span<std::byte> bytes) noexcept;
  // For a socket that will not go on.
  void forget(const Socket& socket) noexcept {
    if (holder_ == &socket) close();
  }
  void close_if_idle() noexcept {
    if (holder_ == nullptr) close();
  }

 private:
  bool open() noexcept;
  void close() noexcept;
  Moved pump(const Socket& socket, std::span<std::byte> bytes) noexcept;

  UniqueFd read_end_;
  UniqueFd write_end_;
  // The socket for which the pipe holds `held_` bytes.
  const Socket* holder_ = nullptr;
  size_t held_ = 0;
  bool is_denied_ = false;
};

}  // namespace keel::tcp
