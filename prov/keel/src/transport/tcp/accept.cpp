#include <sys/eventfd.h>

#include "base/log.h"
#include "base/shortage.h"
#include "transport/tcp/transport.h"

namespace keel::tcp {
namespace {

// The limits of `awaiting_hello_` and `challenged_`. Beyond either, the oldest connection is
// dropped, and a real initiator connects again. There is no deadline, since a real initiator may be
// computing.
constexpr size_t kMostSilent = 32;
constexpr size_t kMostChallenged = 256;
constexpr unsigned kAcceptsPerTurn = 32;
constexpr Nanos kLongestRetry = 2 * kSecond;
// How long `check_address` waits for the client's host. It allows for one lost segment.
constexpr Nanos kCheckPatience = 2 * kSecond;

}  // namespace

Listener::Listener(Transport& transport, UniqueFd socket)
    : transport_(transport), socket_(transport.sockets, std::move(socket), *this) {
  take_spare();
  transport.context.urgent_events.add(socket_.fd());
}

bool Listener::is_short() const {
  return is_short_ || transport_.context.clock.coarse_now() < short_until_;
}

void Listener::take_spare() {
  if (!spare_) spare_ = UniqueFd(checked(eventfd(0, EFD_CLOEXEC), "accept a TCP connection"));
}

unsigned Listener::on_ready(uint32_t /*events*/) noexcept {
  is_short_ = false;
  if (transport_.context.clock.coarse_now() < short_until_)
    transport_.context.owner.note_shortage(shortage_);
  for (unsigned count = 0; count < kAcceptsPerTurn; ++count) {
    try {
      if (!accept()) break;
    } catch (...) {
      if (!awaiting_hello_.empty()) {
        drop(awaiting_hello_.front());
        continue;
      }
      if (transport_.nudger.give_way() || std::exchange(spare_, {})) continue;
      is_short_ = true;
      transport_.context.owner.note_shortage(current_error());
      break;
    }
  }
  // A stranger is not work, or it could keep a waiting rank from yielding.
  return 0;
}

// Returns whether there was an initiator.
bool Listener::accept() {
  const TransportContext& context = transport_.context;
  std::list<Pending> fresh;
  Pending& pending = fresh.emplace_back(*this, Handshake(context.self, context.auth_key));
  UniqueFd stream = socket_.accept();
  if (!stream) return false;
  if (Nudger::is_nudge(stream)) {
    if (spare_) transport_.nudger.adopt(std::move(stream));
    stream = {};
    regain_spare();
    return true;
  }
  pending.connection.socket =
      std::make_unique<Socket>(transport_.sockets, std::move(stream), pending);
  pending.place = fresh.begin();
  awaiting_hello_.splice(awaiting_hello_.end(), fresh);
  answer(pending);
  if (awaiting_hello_.size() > kMostSilent) {
    ++transport_.stats().tcp_refused_calls;
    drop(awaiting_hello_.front());
  }
  return true;
}

void Listener::drop(Pending& pending) noexcept {
  (pending.is_challenged ? challenged_ : awaiting_hello_).erase(pending.place);
  regain_spare();
}

// Called as soon as a descriptor is freed, before another thread takes it.
void Listener::regain_spare() noexcept {
  if (!spare_) spare_ = UniqueFd(eventfd(0, EFD_CLOEXEC));
}

unsigned Listener::answer(Pending& pending) noexcept {
  std::optional<Refusal> verdict;
  Error cause;
  try {
    verdict = converse(pending);
    if (!verdict) return 0;
    if (is_final(*verdict)) cause = explain(*verdict);
  } catch (...) {
    cause = current_error();
    verdict = is_shortage(cause) ? Refusal::busy : Refusal::unwelcome;
    if (is_shortage(cause)) {
      transport_.context.owner.note_shortage(shortage_ = cause);
      short_until_ = transport_.context.clock.coarse_now() + kLongestRetry;
    }
  }
  if (*verdict != Refusal::none) {
    // EPIPE and ECONNRESET are normal: an initiator closes the attempts that it no longer needs.
    if (cause && !is_shortage(cause) && cause.code() != EPIPE && cause.code() != ECONNRESET) {
      ++transport_.stats().tcp_refused_calls;
      // Anyone can cause this line, so only an initiator with a good hello makes it a warning.
      log::write(pending.is_challenged ? log::Level::warn : log::Level::info, [&] {
        return "refused a connection from " + pending.connection.socket->peer_ip().text() + ": " +
               cause.what();
      });
    }
    Greeting refusal;
    refusal.refusal = *verdict;
    pending.connection.socket->send(&refusal, sizeof refusal);
  }
  // A question from keel-info is not work, or it would end the wait that it asks about.
  const bool has_link = *verdict == Refusal::none && pending.is_challenged;
  drop(pending);
  return has_link ? 1 : 0;
}

// Returns nothing while the handshake goes on.
std::optional<Refusal> Listener::converse(Pending& pending) {
  std::optional<Refusal> refusal = Refusal::none;
  if (!pending.check) {
    const Greeting* greeting = pending.connection.receive();
    if (greeting == nullptr) return {};
    if (!pending.is_challenged && greeting->step == Step::question)
      return pending.connection.socket->hand_over([&](UniqueFd& socket) {
        return transport_.context.owner.take_question(std::as_bytes(std::span(greeting, 1)),
                                                      socket);
      });
    refusal = pending.connection.handshake.on_greeting(*greeting);
  }
  if (refusal != Refusal::none) return refusal;
  if (pending.is_challenged) {
    Address peer = pending.connection.handshake.peer();
    // As an address vector would have it. Hosts that are containers of one machine share a node.
    if (peer.has(Address::kNamed)) peer.node = Address::of_service(peer.ip, 0).node;
    if (pending.check || transport_.context.owner.must_verify_address(peer))
      refusal = check_address(pending, peer);
    return refusal == Refusal::none ? admit(pending.connection, peer) : refusal;
  }
  take_spare();
  short_until_ = 0;
  pending.connection.send_greeting();
  challenged_.splice(challenged_.end(), awaiting_hello_, pending.place);
  pending.is_challenged = true;
  if (challenged_.size() > kMostChallenged) drop(challenged_.front());
  return {};
}

// Connects to the address that the client has stated, and goes as far as the challenge, which names
// the endpoint there. A client behind a firewall cannot be reached, so only another endpoint's
// answer counts against the client.
std::optional<Refusal> Listener::check_address(Pending& pending, const Address& peer) {
  const TransportContext& context = transport_.context;
  // The client can now only close, which would keep its socket readable.
  if (char byte = 0; pending.check) {
    iovec piece{&byte, 1};
    if (const Moved moved = pending.connection.socket->receive({&piece, 1});
        moved.bytes + moved.error != 0)
      throw Error(ECONNRESET);
  }
  try {
    if (!pending.check) {
      const Address service = Address::of_service(peer.ip, peer.port);
      pending.check.emplace(Handshake(context.self, context.auth_key, service));
      pending.check->socket = std::make_unique<Socket>(
          transport_.sockets, Socket::connect(peer.ip, peer.port, kCheckPatience), pending);
      pending.check->socket->watch_output(true);
    }
    HandshakeSocket& check = *pending.check;
    if (check.handshake.step() == Step::hello) {
      if (!check.socket->has_connected()) return {};
      check.socket->watch_output(false);
      check.send_greeting();
    }
    const std::optional<Refusal> refusal = check.process_greeting();
    if (!refusal || refusal == Refusal::busy) return refusal;
    return refusal == Refusal::none && check.handshake.peer().id != peer.id
               ? Refusal::not_its_address
               : Refusal::none;
  } catch (const Error& error) {
    if (is_shortage(error)) throw;
    // An endpoint with too many pending handshakes drops initiators.
    return error.code() == EPIPE || error.code() == ECONNRESET ? Refusal::busy : Refusal::none;
  }
}

// Takes the socket unless the connection is refused.
Refusal Listener::admit(HandshakeSocket& connection, const Address& peer) {
  const TransportContext& context = transport_.context;
  if (peer.id == context.self.id) throw Error(FI_EINVAL, "it claims to be this endpoint");

  const Admission admission = context.owner.admit(transport_, peer, connection.handshake.intent());
  if (admission.verdict == Admission::no_rail) return Refusal::no_rail;
  if (admission.verdict == Admission::wait) return Refusal::busy;
  if (admission.verdict == Admission::connected) return Refusal::connected;
  auto* link = static_cast<Link*>(admission.own);
  // When both sides have proved themselves, the attempt of the higher id stands.
  if (link != nullptr && (link->state != Link::State::connecting ||
                          (link->connector->has_proved() && context.self.id > peer.id)))
    return Refusal::busy;
  if (link == nullptr) {
    link = &transport_.new_link(peer);
    link->rail = connection.handshake.intent().rail;
    if (!context.owner.adopt(transport_, *link)) {
      transport_.destroy(*link);
      throw peer_is_given_up();
    }
  }
  try {
    connection.send_greeting();
    link->establish(std::move(connection.socket), peer);
  } catch (...) {
    // Nothing has been sent, so this is no more than an attempt that failed.
    link->cut(current_error());
  }
  return Refusal::none;
}

}  // namespace keel::tcp
