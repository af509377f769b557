#include "base/log.h"
#include "base/retry.h"
#include "base/shortage.h"
#include "transport/tcp/transport.h"

namespace keel::tcp {
namespace {

constexpr Nanos kStagger = 200 * kMillisecond;
// The kernel's own pauses would grow, and leave a mended network unused. So it gets two tries, and
// the association then calls anew.
constexpr Nanos kDialPatience = 2 * kSecond;
// A crowded callee drops callers that are slow to speak. Another program would drop us every time.
constexpr unsigned kMostHangUps = 20;
// A callee that answers is polling, and so finds the end of an old link well within these 7 s.
constexpr unsigned kMostOldLinksMet = 40;
// Nothing can listen there, so a kernel refuses at once.
constexpr uint16_t kProbePort = 0;

}  // namespace

Caller::Caller(Transport& transport, Link& link, std::vector<Ip> ips, const LinkHistory& history)
    : transport_(transport), link_(link), history_(history) {
  if (const auto last = std::ranges::find(ips, history.reached_at); last != ips.end())
    std::rotate(ips.begin(), last, last + 1);
  Nanos due = transport_.context.clock.coarse_now();
  for (const Ip& ip : ips) dials_.emplace_back(*this, ip, std::exchange(due, due + kStagger));
}

bool Caller::has_proved() const {
  return std::ranges::any_of(dials_, [](const Dial& dial) {
    return dial.line && dial.line->handshake.step() == Step::verdict;
  });
}

std::optional<Ip> Caller::awaited_ip() const {
  for (const Dial& dial : dials_)
    if (dial.line && dial.line->handshake.step() != Step::hello) return dial.ip;
  return {};
}

void Caller::say_goodbye() noexcept {
  if (!has_proved()) return;
  Frame goodbye = Frame::of(FrameType::goodbye, {});
  dials_.front().line->socket->send(&goodbye, sizeof goodbye);
  dials_.clear();
}

bool Caller::tick(Nanos time) noexcept {
  const auto waits = [](const Dial& dial) { return !dial.line && !dial.failure; };
  for (Dial& dial : dials_) {
    if (!waits(dial) || time < dial.due_at || link_.state != Link::State::connecting) continue;
    try {
      start(dial);
    } catch (...) {
      on_failure(dial, current_error());
    }
  }
  return std::ranges::any_of(dials_, waits);
}

void Caller::start(Dial& dial) {
  const TransportContext& context = transport_.context;
  dial.line.emplace(Handshake(context.self, context.auth_key, link_.remote, history_.generation));
  dial.line->socket =
      std::make_unique<Socket>(transport_.sockets,
                               Socket::dial(dial.ip, dial.is_probe ? kProbePort : link_.remote.port,
                                            dial.is_probe ? kDialPatience / 4 : kDialPatience),
                               dial);
  dial.line->socket->watch_output(true);
  // On a short path it has connected by now, and the next poll may be a long way off.
  converse(dial);
}

unsigned Caller::advance(Dial& dial) noexcept {
  if (link_.state != Link::State::connecting) {
    dial.line.reset();
    return 0;
  }
  try {
    // That ends this object.
    if (converse(dial)) link_.establish(std::move(dial.line->socket), dial.line->handshake.peer());
  } catch (...) {
    on_failure(dial, current_error());
  }
  return 1;
}

// Returns whether the peer has accepted the call.
bool Caller::converse(Dial& dial) {
  Line& line = *dial.line;
  if (line.handshake.step() == Step::hello) {
    if (!line.socket->has_connected()) return false;
    if (dial.is_probe) throw Error(ECONNREFUSED);
    line.socket->watch_output(false);
    line.speak();
    line.socket->keep_alive();
    return false;
  }
  const std::optional<Refusal> refusal = line.hear();
  if (!refusal) return false;
  dial.hang_ups = 0;
  if (*refusal == Refusal::busy ||
      (*refusal == Refusal::connected && ++dial.old_links_met < kMostOldLinksMet)) {
    redial(dial);
    return false;
  }
  if (*refusal != Refusal::none) throw explain(*refusal);
  if (line.handshake.step() != Step::proof) return true;
  // This is the peer. The proof goes on one connection alone, so it can accept no other.
  dials_.remove_if([&](const Dial& other) { return &other != &dial; });
  line.speak();
  return false;
}

void Caller::redial(Dial& dial) noexcept {
  dial.line.reset();
  dial.due_at = transport_.context.clock.coarse_now() +
                retry_pause(dial.retries++, transport_.context.self.id);
  ++transport_.stats().tcp_redials;
  transport_.visit_at_ticks(link_);
}

void Caller::on_failure(Dial& dial, Error error) noexcept {
  // The link is opened again later.
  if (is_shortage(error)) return link_.abort(error);
  const int code = error.code();
  if (std::exchange(dial.is_probe, false)) {
    if (code == ECONNREFUSED)
      error = {FI_EHOSTUNREACH,
               "its host answers, but not at that port: a firewall drops that (see "
               "FI_KEEL_PORT_RANGE), or the peer computes "
               "while its backlog is full (net.core.somaxconn)"};
  } else if (code == ETIMEDOUT) {
    dial.is_probe = true;
    return redial(dial);
  } else if ((code == EPIPE || code == ECONNRESET) && ++dial.hang_ups < kMostHangUps) {
    return redial(dial);
  }
  dial.line.reset();
  dial.failure = error;
  // No other address need be heard once the peer's own host has refused.
  if (dial.ip == history_.reached_at && error.code() == FI_ECONNREFUSED) return give_up();
  if (std::ranges::all_of(dials_, [](const Dial& each) { return each.failure.code() != 0; }))
    return give_up();
  const auto next = std::ranges::find_if(
      dials_, [](const Dial& each) { return !each.line && !each.failure && each.retries == 0; });
  if (next != dials_.end()) next->due_at = 0;
}

// The most telling failure gives the code: a keel's refusal, then a kernel's, then silence. An
// address that has never led to the peer may be another host's, so one that has outweighs it.
void Caller::give_up() noexcept {
  int code = FI_EHOSTUNREACH;
  std::string text;
  try {
    for (const Dial& dial : dials_) {
      const int own = dial.failure.code();
      if (own == 0) continue;
      const bool is_trusted =
          dial.ip == history_.reached_at || dials_.front().ip != history_.reached_at;
      if (own == FI_EKEYREJECTED || own == FI_ENOPROTOOPT || own == FI_ECONNABORTED ||
          own == FI_EISCONN || own == FI_EADDRINUSE ||
          (own == FI_EACCES && dial.failure.text() == explain(Refusal::no_secret).text()) ||
          (own == FI_ECONNREFUSED && code == FI_EHOSTUNREACH && is_trusted))
        code = own;
      text += format("%s %s (%s)", text.empty() ? "TCP does not reach the peer at" : " or",
                     dial.ip.text().c_str(), dial.failure.what());
    }
    text += format(", port %u", link_.remote.port);
    if (code == FI_ECONNREFUSED)
      text += "; unless the peer has closed, see whether a firewall is in the way";
    if (code == FI_EHOSTUNREACH) text += "; check FI_KEEL_IFACE and FI_KEEL_PORT_RANGE there";
  } catch (const std::bad_alloc&) {
    // The text is as far as it got.
  }
  // Before a connection stands, a peer that has closed and one that has died look the same.
  if (code == FI_ECONNREFUSED) link_.fate = Fate::unknown;
  // No network will mend for a peer that has only a loopback address, and is not on ours.
  const bool has_no_network =
      history_.generation == 0 && std::ranges::all_of(dials_, [](const Dial& dial) {
        return dial.ip.is_relative() &&
               (dial.failure.code() == ENETUNREACH || dial.failure.code() == EADDRNOTAVAIL);
      });
  if (code == FI_EHOSTUNREACH && !has_no_network) link_.fate = Fate::cut_off;
  link_.abort({code, text});
}

}  // namespace keel::tcp
