// Accepting connections. The port is open to the network, so an initiator costs little, and nothing
// of the job's, until it has proved itself.
#pragma once

#include <list>

#include "transport/tcp/handshake_socket.h"

namespace keel::tcp {

class Transport;

class Listener final : public Socket::Handler {
 public:
  Listener(Transport& transport, UniqueFd socket);

  uint16_t port() const { return socket_.own_port(); }
  // Whether an initiator waits for a shortage of ours to pass.
  bool is_short() const;
  unsigned on_ready(uint32_t events) noexcept override;

 private:
  struct Pending final : Socket::Handler {
    Pending(Listener& owner, const Handshake& handshake) : listener(owner), connection(handshake) {}
    unsigned on_ready(uint32_t /*events*/) noexcept override { return listener.answer(*this); }

    Listener& listener;
    HandshakeSocket connection;
    bool is_challenged = false;
    // Our own connection to the address that the initiator has stated, while `check_address` runs.
    std::optional<HandshakeSocket> check;
    // Its position in `challenged_` if `is_challenged`, and otherwise in `awaiting_hello_`.
    std::list<Pending>::iterator place;
  };

  bool accept();
  void take_spare();
  void regain_spare() noexcept;
  unsigned answer(Pending& pending) noexcept;
  std::optional<Refusal> converse(Pending& pending);
  std::optional<Refusal> check_address(Pending& pending, const Address& peer);
  Refusal admit(HandshakeSocket& connection, const Address& peer);
  void drop(Pending& pending) noexcept;

  Transport& transport_;
  Socket socket_;
  // Connections that have yet to send a good hello, oldest first.
  std::list<Pending> awaiting_hello_;
  // Connections that have been sent the challenge, oldest first.
  std::list<Pending> challenged_;
  // A descriptor that is closed to accept an initiator when no other is left. A shortage fails
  // receives in the end, so it must count only if the initiator is a peer.
  UniqueFd spare_;
  bool is_short_ = false;
  // A peer that was turned away for a shortage connects again by this time.
  Nanos short_until_ = 0;
  Error shortage_;
};

}  // namespace keel::tcp
