// A connection whose handshake is under way.
#pragma once

#include "transport/tcp/handshake.h"
#include "transport/tcp/socket.h"

namespace keel::tcp {

// Its calls throw an Error with the errno value of a connection that has failed.
struct HandshakeSocket {
  explicit HandshakeSocket(const Handshake& fresh) : handshake(fresh) {}

  // A new socket has room for a greeting, unless the kernel is short of memory.
  void send_greeting() {
    Greeting greeting = handshake.next_greeting();
    const Moved moved = socket->send(&greeting, sizeof greeting);
    if (moved.error != 0) throw Error(moved.error, errno_text(moved.error));
    if (moved.bytes != sizeof greeting) throw Error(ENOBUFS);
  }

  // Returns null until a whole greeting has arrived. Reads no byte of what follows the greeting.
  const Greeting* receive() {
    const std::span bytes = std::as_writable_bytes(std::span(&arriving_, 1));
    iovec piece{&bytes[arrived_], bytes.size() - arrived_};
    const Moved moved = socket->receive({&piece, 1});
    if (moved.error != 0) throw Error(moved.error, errno_text(moved.error));
    arrived_ += moved.bytes;
    Greeting::check_start(bytes.first(arrived_));
    if (arrived_ != bytes.size()) return nullptr;
    arrived_ = 0;
    return &arriving_;
  }
  std::optional<Refusal> process_greeting() {
    const Greeting* greeting = receive();
    return greeting != nullptr ? std::optional(handshake.on_greeting(*greeting)) : std::nullopt;
  }

  Handshake handshake;
  std::unique_ptr<Socket> socket;

 private:
  Greeting arriving_;
  size_t arrived_ = 0;
};

}  // namespace keel::tcp
