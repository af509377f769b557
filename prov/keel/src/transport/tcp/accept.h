// Answering calls. The port is open to the network, so a caller costs little, and nothing of the
// job's, until it has proved itself.
#pragma once

#include <list>

#include "transport/tcp/line.h"

namespace keel::tcp {

class Transport;

class Listener final : public Socket::Handler {
 public:
  Listener(Transport& transport, UniqueFd socket);

  uint16_t port() const { return socket_.own_port(); }
  // Whether a caller waits for a shortage of ours to pass.
  bool is_short() const;
  unsigned on_ready(uint32_t events) noexcept override;

 private:
  struct Call final : Socket::Handler {
    Call(Listener& owner, const Handshake& handshake) : listener(owner), line(handshake) {}
    unsigned on_ready(uint32_t /*events*/) noexcept override { return listener.answer(*this); }

    Listener& listener;
    Line line;
    bool is_challenged = false;
    // Our own call to the address that it has stated, while the verdict waits for that.
    std::optional<Line> check;
    // In the list that this flag says.
    std::list<Call>::iterator place;
  };

  bool accept();
  void take_spare();
  void regain_spare() noexcept;
  unsigned answer(Call& call) noexcept;
  std::optional<Refusal> converse(Call& call);
  std::optional<Refusal> check_address(Call& call, const Address& peer);
  Refusal admit(Line& line, const Address& peer);
  void hang_up(Call& call) noexcept;

  Transport& transport_;
  Socket socket_;
  // Oldest first: those that have yet to say a good hello, and those that have.
  std::list<Call> silent_;
  std::list<Call> challenged_;
  // Given up to hear a caller when no descriptor is left. A shortage fails receives in the end, so
  // it must count only if the caller is a peer.
  UniqueFd spare_;
  bool is_short_ = false;
  // A peer that was turned away for a shortage calls again by then.
  Nanos short_until_ = 0;
  Error shortage_;
};

}  // namespace keel::tcp
