#include "transport/tcp/nudger.h"

#include "transport/tcp/handshake.h"

namespace keel::tcp {
namespace {

// Each holds a descriptor.
constexpr size_t kMostCalls = 16;
constexpr Nanos kCallPatience = kSecond;

}  // namespace

bool Nudger::nudge(const Ip& ip, uint16_t port) noexcept {
  if (calls_.size() == kMostCalls) return false;
  try {
    std::list<Call> fresh;
    Call& call = fresh.emplace_back(*this);
    call.socket = std::make_unique<Socket>(sockets_, Socket::dial(ip, port, kCallPatience), call);
    call.socket->reset_on_close();
    call.socket->watch_output(true);
    calls_.splice(calls_.end(), fresh);
    // On a short path it has connected by now.
    call.on_ready(0);
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

// The callee's kernel holds a caller back until it speaks. To the callee this is the start of a
// hello, from a caller that then hangs up.
unsigned Nudger::Call::on_ready(uint32_t /*events*/) noexcept {
  try {
    if (!socket->has_connected()) return 0;
    Greeting hello;
    socket->send(&hello, 1);
  } catch (const std::exception&) {
    // The link finds out for itself if the peer has gone.
  }
  nudger.calls_.remove_if([own = this](const Call& each) { return &each == own; });
  return 0;
}

}  // namespace keel::tcp
