// Calling a peer. Its addresses are dialled one after another, a moment apart, and the first at
// which the peer itself answers is kept. The peer may be computing, so no answer is no failure.
#pragma once

#include <list>

#include "transport/tcp/line.h"
#include "transport/transport.h"

namespace keel::tcp {

class Link;
class Transport;

class Caller {
 public:
  // Throws for a shortage. It dials nothing until `tick`.
  Caller(Transport& transport, Link& link, std::vector<Ip> ips, const LinkHistory& history);

  // Starts the dials that are due. Returns whether some are still to start.
  bool tick(Nanos time) noexcept;
  // Whether the peer may take this call for a link at any moment.
  bool has_proved() const;
  // The address of a call that has been put through, and awaits the peer's answer.
  std::optional<Ip> awaited_ip() const;
  // For a peer that has the proof, and would otherwise take our end for a death.
  void say_goodbye() noexcept;

 private:
  struct Dial final : Socket::Handler {
    Dial(Caller& owner, const Ip& to, Nanos due) : caller(owner), ip(to), due_at(due) {}
    unsigned on_ready(uint32_t /*events*/) noexcept override { return caller.advance(*this); }

    Caller& caller;
    const Ip ip;
    // With neither a line nor a failure, it waits to start.
    std::optional<Line> line;
    Error failure;
    Nanos due_at;
    // It goes to the host's kernel, only to learn that it is there.
    bool is_probe = false;
    unsigned retries = 0;
    unsigned hang_ups = 0;
    unsigned old_links_met = 0;
  };

  void start(Dial& dial);
  unsigned advance(Dial& dial) noexcept;
  bool converse(Dial& dial);
  void on_failure(Dial& dial, Error error) noexcept;
  void redial(Dial& dial) noexcept;
  void give_up() noexcept;

  Transport& transport_;
  Link& link_;
  const LinkHistory history_;
  std::list<Dial> dials_;
};

}  // namespace keel::tcp
