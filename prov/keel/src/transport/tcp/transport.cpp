// Polling, and the end of links.
#include "transport/tcp/transport.h"

#include <unistd.h>

namespace keel::tcp {
namespace {

// A system call costs as much as many messages within the node, so a tight loop does not ask epoll
// at every poll. While all traffic is with one peer, a poll reads that peer's socket, which saves a
// call for each message. While there is no traffic, a poll makes no call.
constexpr unsigned kPollsOfTightLoop = 128;
constexpr unsigned kStreakOfOnePeer = 4;
constexpr unsigned kPollsPerScan = 16;
constexpr unsigned kQuickPollsPerSystemCall = 32;

}  // namespace

Transport::Transport(const TransportContext& own_context, const Routes& routes)
    : context(own_context),
      routes_(routes),
      listener_(*this,
                Socket::listen(context.only_ip != Ip() ? context.only_ip : routes.listening_ip(),
                               context.self.port, routes.has_ipv6())) {
  context.events.add(sockets.fd());
  context.self.flags |= Address::kTcp;
  context.self.port = listener_.port();
  if (context.only_ip != Ip()) {
    context.self.add_ip(context.only_ip);
  } else {
    routes.advertise(context.self, context.family);
  }
}

Transport::~Transport() {
  while (!links_.empty()) destroy(links_.front());
  context.events.remove(sockets.fd());
}

Link& Transport::new_link(const Address& peer) {
  auto* link = new Link(*this, peer);
  links_.push_back(*link);
  ++link_count_;
  return *link;
}

void Transport::destroy(Link& link) noexcept {
  link.abort(Error(FI_ECANCELED));
  delete &link;
  --link_count_;
}

// A process may have two endpoints, and the application needs descriptors too.
bool Transport::takes_overflow() const noexcept {
  return std::cmp_less(4 * link_count_, sysconf(_SC_OPEN_MAX));
}

keel::Link& Transport::connect(const Address& peer, const LinkHistory& history) {
  const std::vector<Ip> ips = routes_.towards(peer);
  if (ips.empty())
    throw Unreachable({FI_EHOSTUNREACH,
                       "the peer has no IP address that leads away from this "
                       "host; check its interfaces and FI_KEEL_IFACE"},
                      Fate::failed);
  return connect(peer, ips, history, {});
}

std::vector<RailAddress> Transport::rail_addresses(const keel::Link& ordered) const {
  const auto* link = dynamic_cast<const Link*>(&ordered);
  if (link == nullptr || !link->caps.may_gain_by_streams || context.only_ip != Ip()) return {};
  return routes_.rails_beside(link->socket_->own_ip(), link->reached_at);
}

keel::Link& Transport::connect_rail(const Address& peer, const RailRequest& request) {
  return connect(peer, {request.to}, {}, request);
}

Link& Transport::connect(const Address& peer, const std::vector<Ip>& ips,
                         const LinkHistory& history, const RailRequest& rail) {
  Link& link = new_link(peer);
  link.rail = rail.number;
  try {
    link.connector = std::make_unique<Connector>(*this, link, ips, history, rail.from);
  } catch (...) {
    destroy(link);
    throw;
  }
  if (link.connector->tick(context.clock.coarse_now()) && link.state == Link::State::connecting)
    visit_at_ticks(link);
  is_quiet_ = false;
  streak_ = polls_until_scan_ = 0;
  return link;
}

void Transport::note_traffic(Link& link) noexcept {
  streak_ = std::exchange(latest_, &link) == &link ? std::min(streak_ + 1, kStreakOfOnePeer) : 0;
  had_traffic_ = true;
  is_quiet_ = false;
}

unsigned Transport::scan() noexcept {
  unsigned work = 0;
  ++stats().tcp_polls;
  sockets.each_ready([&](Socket& socket, uint32_t events) {
    if (auto* link = dynamic_cast<Link*>(socket.handler)) note_traffic(*link);
    // A new connection may be only a nudge for what has just been read, so after other work the
    // listener is left to `handle_events`.
    if (work == 0 || socket.handler != &listener_) work += socket.handler->on_ready(events);
  });
  return work;
}

// A link that is still due afterwards waits for the next poll.
unsigned Transport::visit_due() noexcept {
  List<Link, &Link::in_due_> turn;
  turn.swap(due_);
  unsigned work = 0;
  while (!turn.empty()) {
    Link& link = turn.front();
    move_to(due_, link);
    work += link.on_ready(0);
  }
  return work;
}

unsigned Transport::poll() noexcept {
  unsigned work = due_.empty() ? 0 : visit_due();
  ++polls_;
  const bool has_one_peer = streak_ == kStreakOfOnePeer;
  did_poll_ask_kernel_ = true;
  if (polls_until_scan_ == 0 || !is_tight_loop_ || blocked_count_ != 0 ||
      !(has_one_peer || is_quiet_)) {
    polls_until_scan_ = kPollsPerScan;
    work += scan();
  } else if (has_one_peer) {
    ++stats().tcp_polls;
    const unsigned moved = latest_->on_ready(EPOLLIN);
    had_traffic_ = had_traffic_ || moved != 0;
    work += moved;
  } else {
    did_poll_ask_kernel_ = false;
  }
  --polls_until_scan_;
  return closing_.empty() ? work : work + reap();
}

unsigned Transport::extra_poll_cost() const noexcept {
  return did_poll_ask_kernel_ ? kQuickPollsPerSystemCall : 0;
}

// Links are left to the next poll, to which epoll reports the same events again.
void Transport::handle_events() noexcept {
  hurry();
  sockets.each_ready([](Socket& socket, uint32_t events) {
    if (dynamic_cast<Link*>(socket.handler) == nullptr) socket.handler->on_ready(events);
  });
}

void Transport::tick() noexcept {
  is_tight_loop_ = polls_ - std::exchange(polls_at_tick_, polls_) >= kPollsOfTightLoop;
  is_quiet_ = !std::exchange(had_traffic_, false);
  if (is_quiet_) {
    streak_ = 0;
    splicer_.close_if_idle();
  }
  nudger.close_idle();
  if (listener_.is_short()) listener_.on_ready(EPOLLIN);
  const Nanos time = context.clock.coarse_now();
  List<Link, &Link::in_timed_> turn;
  turn.swap(timed_);
  while (!turn.empty()) {
    Link& link = turn.front();
    link.in_timed_.unlink();
    // A peer that computes sends no acknowledgement, though its kernel has the bytes.
    if (link.arrived_ < link.awaited_) link.ask_kernel_what_arrived();
    const bool waits = link.connector ? link.connector->tick(time) : link.arrived_ < link.awaited_;
    if (waits && link.state != Link::State::closing) visit_at_ticks(link);
  }
}

void Transport::close(Link& link) noexcept {
  link.in_timed_.unlink();
  move_to(closing_, link);
  if (latest_ != &link) return;
  latest_ = nullptr;
  streak_ = 0;
}

unsigned Transport::reap() noexcept {
  unsigned reaped = 0;
  for (; !closing_.empty(); ++reaped) {
    Link& link = closing_.front();
    context.owner.link_down(link);
    destroy(link);
  }
  return reaped;
}

}  // namespace keel::tcp
