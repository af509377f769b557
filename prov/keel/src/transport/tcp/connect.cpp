#include "base/log.h"
#include "base/retry.h"
#include "base/shortage.h"
#include "transport/tcp/transport.h"

namespace keel::tcp {
namespace {

constexpr Nanos kStagger = 200 * kMillisecond;
// The kernel's pauses between SYNs would grow, and leave a mended network unused. So the kernel
// gets two tries, and the association then connects anew.
constexpr Nanos kConnectTimeout = 2 * kSecond;
// An acceptor with too many pending handshakes drops initiators that are slow to speak. Another
// program would drop us every time.
constexpr unsigned kMostResets = 20;
// So many retries take about 7 s. An acceptor that answers is polling, and so finds the end of an
// old link well within that time.
constexpr unsigned kMostOldLinksMet = 40;
// Nothing can listen there, so a kernel refuses at once.
constexpr uint16_t kProbePort = 0;

}  // namespace

Connector::Connector(Transport& transport, Link& link, std::vector<Ip> ips,
                     const LinkHistory& history, const Ip& from)
    : transport_(transport), link_(link), history_(history), from_(from) {
  if (const auto last = std::ranges::find(ips, history.reached_at); last != ips.end())
    std::rotate(ips.begin(), last, last + 1);
  Nanos due = transport_.context.clock.coarse_now();
  for (const Ip& ip : ips) attempts_.emplace_back(*this, ip, std::exchange(due, due + kStagger));
}

bool Connector::has_proved() const {
  return std::ranges::any_of(attempts_, [](const Attempt& attempt) {
    return attempt.connection && attempt.connection->handshake.step() == Step::verdict;
  });
}

std::optional<Ip> Connector::awaited_ip() const {
  for (const Attempt& attempt : attempts_)
    if (attempt.connection && attempt.connection->handshake.step() != Step::hello)
      return attempt.ip;
  return {};
}

void Connector::say_goodbye() noexcept {
  if (!has_proved()) return;
  Frame goodbye = Frame::of(FrameType::goodbye, {});
  attempts_.front().connection->socket->send(&goodbye, sizeof goodbye);
  attempts_.clear();
}

bool Connector::tick(Nanos time) noexcept {
  const auto waits = [](const Attempt& attempt) { return !attempt.connection && !attempt.failure; };
  for (Attempt& attempt : attempts_) {
    if (!waits(attempt) || time < attempt.due_at || link_.state != Link::State::connecting)
      continue;
    try {
      start(attempt);
    } catch (...) {
      on_failure(attempt, current_error());
    }
  }
  return std::ranges::any_of(attempts_, waits);
}

void Connector::start(Attempt& attempt) {
  const TransportContext& context = transport_.context;
  attempt.connection.emplace(
      Handshake(context.self, context.auth_key, link_.remote, {history_.generation, link_.rail}));
  attempt.connection->socket = std::make_unique<Socket>(
      transport_.sockets,
      Socket::connect(attempt.ip, attempt.is_probe ? kProbePort : link_.remote.port,
                      attempt.is_probe ? kConnectTimeout / 4 : kConnectTimeout, from_),
      attempt);
  attempt.connection->socket->watch_output(true);
  // On a short path it has connected by now, and the next poll may be a long way off.
  converse(attempt);
}

unsigned Connector::advance(Attempt& attempt) noexcept {
  if (link_.state != Link::State::connecting) {
    attempt.connection.reset();
    return 0;
  }
  try {
    // `establish` destroys this Connector.
    if (converse(attempt))
      link_.establish(std::move(attempt.connection->socket), attempt.connection->handshake.peer());
  } catch (...) {
    on_failure(attempt, current_error());
  }
  return 1;
}

// Returns whether the peer has accepted the connection.
bool Connector::converse(Attempt& attempt) {
  HandshakeSocket& connection = *attempt.connection;
  if (connection.handshake.step() == Step::hello) {
    if (!connection.socket->has_connected()) return false;
    if (attempt.is_probe) throw Error(ECONNREFUSED);
    connection.socket->watch_output(false);
    connection.send_greeting();
    connection.socket->keep_alive();
    return false;
  }
  const std::optional<Refusal> refusal = connection.process_greeting();
  if (!refusal) return false;
  attempt.resets = 0;
  if (*refusal == Refusal::busy ||
      (*refusal == Refusal::connected && ++attempt.old_links_met < kMostOldLinksMet)) {
    retry(attempt);
    return false;
  }
  attempt.was_refused = *refusal != Refusal::none;
  if (attempt.was_refused) throw Refused(*refusal);
  if (connection.handshake.step() != Step::proof) return true;
  // This is the peer. The proof goes on one connection alone, so the peer can accept no other.
  attempts_.remove_if([&](const Attempt& other) { return &other != &attempt; });
  connection.send_greeting();
  return false;
}

void Connector::retry(Attempt& attempt) noexcept {
  attempt.connection.reset();
  attempt.due_at = transport_.context.clock.coarse_now() +
                   retry_pause(attempt.retries++, transport_.context.self.id);
  ++transport_.stats().tcp_redials;
  transport_.visit_at_ticks(link_);
}

void Connector::on_failure(Attempt& attempt, Error error) noexcept {
  // The link is opened again later.
  if (is_shortage(error)) return link_.abort(error);
  const int code = error.code();
  if (std::exchange(attempt.is_probe, false)) {
    if (code == ECONNREFUSED)
      error = {FI_EHOSTUNREACH,
               "its host answers, but not at that port: a firewall drops that (see "
               "FI_KEEL_PORT_RANGE), or the peer computes "
               "while its backlog is full (net.core.somaxconn)"};
  } else if (code == ETIMEDOUT) {
    attempt.is_probe = true;
    return retry(attempt);
  } else if ((code == EPIPE || code == ECONNRESET) && ++attempt.resets < kMostResets) {
    return retry(attempt);
  }
  attempt.connection.reset();
  attempt.failure = error;
  // No other address need be heard once the peer's own host has refused.
  if (attempt.ip == history_.reached_at && error.code() == FI_ECONNREFUSED) return give_up();
  if (std::ranges::all_of(attempts_, [](const Attempt& each) { return each.failure.code() != 0; }))
    return give_up();
  const auto next = std::ranges::find_if(attempts_, [](const Attempt& each) {
    return !each.connection && !each.failure && each.retries == 0;
  });
  if (next != attempts_.end()) next->due_at = 0;
}

// The most telling failure gives the code: a keel endpoint's refusal, then a kernel's, then
// silence. An address that has never led to the peer may be another host's, so it counts for less
// than an address that has.
void Connector::give_up() noexcept {
  int code = FI_EHOSTUNREACH;
  std::string text;
  try {
    for (const Attempt& attempt : attempts_) {
      const int own = attempt.failure.code();
      if (own == 0) continue;
      const bool is_trusted =
          attempt.ip == history_.reached_at || attempts_.front().ip != history_.reached_at;
      if ((attempt.was_refused && own != FI_ECONNREFUSED) || own == FI_ENOPROTOOPT ||
          (own == FI_ECONNREFUSED && code == FI_EHOSTUNREACH && is_trusted))
        code = own;
      text += format("%s %s (%s)", text.empty() ? "TCP does not reach the peer at" : " or",
                     attempt.ip.text().c_str(), attempt.failure.what());
    }
    text += format(", port %u", link_.remote.port);
    if (code == FI_ECONNREFUSED)
      text += "; unless the peer has closed, see whether a firewall is in the way";
    if (code == FI_EHOSTUNREACH) text += "; check FI_KEEL_IFACE and FI_KEEL_PORT_RANGE there";
  } catch (const std::bad_alloc&) {
    // The error keeps the text that has been built so far.
  }
  // Before a connection stands, a peer that has closed and one that has died look the same.
  if (code == FI_ECONNREFUSED) link_.fate = Fate::unknown;
  // Retrying cannot help if the peer has only a loopback address, and is not on our loopback.
  const bool has_no_network =
      history_.generation == 0 && std::ranges::all_of(attempts_, [](const Attempt& attempt) {
        return attempt.ip.is_relative() &&
               (attempt.failure.code() == ENETUNREACH || attempt.failure.code() == EADDRNOTAVAIL);
      });
  if (code == FI_EHOSTUNREACH && !has_no_network) link_.fate = Fate::cut_off;
  link_.abort({code, text});
}

}  // namespace keel::tcp
