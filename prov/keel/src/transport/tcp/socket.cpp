#include "transport/tcp/socket.h"

#include <fcntl.h>
#include <linux/sock_diag.h>
#include <linux/sockios.h>
#include <linux/tcp.h>
#include <poll.h>
#include <sys/ioctl.h>

#include "base/shortage.h"

namespace keel::tcp {
namespace {

constexpr Nanos kKeepaliveInterval = 2 * kSecond;
// TCP_DEFER_ACCEPT: the kernel keeps an initiator that has yet to speak for this long. So one that
// computes between connecting and its hello takes no descriptor, and is not pushed out by many
// others.
constexpr Nanos kDeferral = 120 * kSecond;

void set_option(const UniqueFd& socket, int level, int name, int64_t value) {
  const auto narrow = static_cast<int>(value);
  setsockopt(socket.get(), level, name, &narrow, sizeof narrow);
}

// An accepted socket inherits these options from its listener.
UniqueFd open_stream(int family) {
  UniqueFd stream(checked(socket(family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0),
                          "create a TCP socket"));
  set_option(stream, IPPROTO_TCP, TCP_NODELAY, 1);
  set_option(stream, IPPROTO_TCP, TCP_KEEPIDLE, kKeepaliveIdle / kSecond);
  set_option(stream, IPPROTO_TCP, TCP_KEEPINTVL, kKeepaliveInterval / kSecond);
  return stream;
}

// Without SO_REUSEADDR on both sides, a connection that has ended would keep a server from its
// port.
void allow_reuse(const UniqueFd& socket) { set_option(socket, SOL_SOCKET, SO_REUSEADDR, 1); }

Moved outcome_of(ssize_t result) {
  if (result > 0) return {static_cast<size_t>(result), 0};
  return {0, result == 0 ? EPIPE : errno == EAGAIN || errno == EINTR ? 0 : errno};
}

msghdr message_of(std::span<iovec> pieces) {
  msghdr message{};
  message.msg_iov = pieces.data();
  message.msg_iovlen = pieces.size();
  return message;
}

sockaddr_in6 name_by(int (*query)(int, sockaddr*, socklen_t*), const UniqueFd& socket) {
  sockaddr_in6 name{};
  socklen_t size = sizeof name;
  query(socket.get(), reinterpret_cast<sockaddr*>(&name), &size);
  return name;
}

tcp_info facts_of(const UniqueFd& socket) {
  tcp_info facts{};
  socklen_t length = sizeof facts;
  getsockopt(socket.get(), IPPROTO_TCP, TCP_INFO, &facts, &length);
  return facts;
}

Ip ip_in(const sockaddr_in6& name) { return Ip::of(reinterpret_cast<const sockaddr&>(name)); }

}  // namespace

Socket::Socket(SocketSet& set, UniqueFd descriptor, Handler& own_handler)
    : handler(&own_handler), set_(set), descriptor_(std::move(descriptor)) {
  set.sockets_.reserve();
  id_ = set.sockets_.add(*this);
  try {
    set.events_.add(descriptor_.get(), static_cast<uint64_t>(id_));
  } catch (...) {
    set.sockets_.remove(id_);
    throw;
  }
}

// Closing is not enough while a child that has yet to exec shares the descriptor.
Socket::~Socket() {
  set_.events_.remove(descriptor_.get());
  set_.sockets_.remove(id_);
}

UniqueFd Socket::listen(const Ip& ip, uint16_t port, bool with_ipv6) {
  sockaddr_storage name = ip.with_port(port);
  // Both families keep the port in one place, and zeros for "any".
  if (ip.is_unspecified() && with_ipv6) name.ss_family = AF_INET6;
  UniqueFd listener = open_stream(name.ss_family);
  allow_reuse(listener);
  if (name.ss_family == AF_INET6) set_option(listener, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  set_option(listener, SOL_SOCKET, SO_KEEPALIVE, 1);
  set_option(listener, IPPROTO_TCP, TCP_DEFER_ACCEPT, kDeferral / kSecond);
  const std::string action = format("listen at TCP port %u", port);
  checked(bind(listener.get(), reinterpret_cast<sockaddr*>(&name), sizeof name), action.c_str());
  // The kernel lowers the backlog to net.core.somaxconn.
  checked(::listen(listener.get(), UINT16_MAX), action.c_str());
  return listener;
}

UniqueFd Socket::connect(const Ip& ip, uint16_t port, Nanos patience, const Ip& from) {
  const sockaddr_storage name = ip.with_port(port);
  UniqueFd stream = open_stream(name.ss_family);
  allow_reuse(stream);
  set_option(stream, IPPROTO_TCP, TCP_USER_TIMEOUT, patience / kMillisecond);
  // Two interfaces in one subnet are told apart by rules on the source address.
  if (const sockaddr_storage own = from.with_port(0); from != Ip()) {
    set_option(stream, IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, 1);
    checked(bind(stream.get(), reinterpret_cast<const sockaddr*>(&own), sizeof own),
            "bind to an interface");
  }
  const int failure =
      ::connect(stream.get(), reinterpret_cast<const sockaddr*>(&name), sizeof name) == 0 ? 0
                                                                                          : errno;
  if (failure != 0 && failure != EINPROGRESS) throw Error(failure, errno_text(failure));
  return stream;
}

UniqueFd Socket::accept() const {
  return accept_or_throw_shortage(descriptor_, "accept a TCP connection");
}

// An empty send gives EAGAIN while connecting, as any send does, and then reports a failed connect.
bool Socket::has_connected() const {
  if (::send(descriptor_.get(), "", 0, MSG_NOSIGNAL) == 0) return true;
  if (const int failure = errno; failure != EAGAIN) throw Error(failure, errno_text(failure));
  return false;
}

// With one piece, the plain calls spare the kernel two copies from user space.
Moved Socket::send(std::span<iovec> pieces) const noexcept {
  const msghdr message = message_of(pieces);
  return outcome_of(pieces.size() == 1 ? ::send(descriptor_.get(), pieces[0].iov_base,
                                                pieces[0].iov_len, MSG_NOSIGNAL)
                                       : sendmsg(descriptor_.get(), &message, MSG_NOSIGNAL));
}

Moved Socket::send_from_pipe(const UniqueFd& pipe, size_t size, bool has_more) const noexcept {
  return outcome_of(splice(pipe.get(), nullptr, descriptor_.get(), nullptr, size,
                           SPLICE_F_NONBLOCK | (has_more ? SPLICE_F_MORE : 0)));
}

Moved Socket::receive(std::span<iovec> pieces) const noexcept {
  msghdr message = message_of(pieces);
  return outcome_of(pieces.size() == 1
                        ? recv(descriptor_.get(), pieces[0].iov_base, pieces[0].iov_len, 0)
                        : recvmsg(descriptor_.get(), &message, 0));
}

void Socket::watch_output(bool watches) noexcept {
  if (std::exchange(watches_output_, watches) == watches) return;
  set_.events_.change(descriptor_.get(), watches ? EPOLLIN | EPOLLOUT : EPOLLIN,
                      static_cast<uint64_t>(id_));
}

void Socket::hold_small_segments(bool holds) const noexcept {
  set_option(descriptor_, IPPROTO_TCP, TCP_NODELAY, holds ? 0 : 1);
}

// An even value sends an acknowledgement that is due, and leaves later ones delayed as before.
void Socket::acknowledge_now() const noexcept {
  set_option(descriptor_, IPPROTO_TCP, TCP_QUICKACK, 2);
}

void Socket::keep_alive() const noexcept { set_option(descriptor_, SOL_SOCKET, SO_KEEPALIVE, 1); }

void Socket::reset_on_close() const noexcept {
  const linger none{1, 0};
  setsockopt(descriptor_.get(), SOL_SOCKET, SO_LINGER, &none, sizeof none);
}

void Socket::drop_patience() const noexcept {
  set_option(descriptor_, IPPROTO_TCP, TCP_USER_TIMEOUT, 0);
}

// If SO_MEMINFO fails, the socket is assumed to have room, and a short send then shows otherwise.
Socket::SendBuffer Socket::send_buffer() const noexcept {
  uint32_t memory[SK_MEMINFO_VARS] = {};
  socklen_t length = sizeof memory;
  if (getsockopt(descriptor_.get(), SOL_SOCKET, SO_MEMINFO, memory, &length) != 0)
    return {UINT32_MAX, UINT32_MAX};
  const size_t size = memory[SK_MEMINFO_SNDBUF];
  return {size, size - std::min<size_t>(size, memory[SK_MEMINFO_WMEM_QUEUED])};
}

size_t Socket::unacknowledged() const noexcept {
  int bytes = 0;
  ioctl(descriptor_.get(), SIOCOUTQ, &bytes);
  return static_cast<size_t>(bytes);
}

// A peer that is stopped, or does not read, still has its kernel answer each probe. Counting the
// tries makes the limit follow the round trip, and leaves out any time for which we were stopped.
bool Socket::is_silent() const noexcept {
  constexpr unsigned kTries = 3;
  const tcp_info facts = facts_of(descriptor_);
  return facts.tcpi_retransmits + facts.tcpi_probes >= kTries &&
         facts.tcpi_last_ack_recv >= kSilenceLimit / kMillisecond;
}

LinkHealth Socket::health() const noexcept {
  const tcp_info facts = facts_of(descriptor_);
  return {FI_KEEL_PATH_TCP,
          own_ip(),
          peer_ip(),
          facts.tcpi_bytes_received,
          facts.tcpi_rtt * kMicrosecond,
          facts.tcpi_min_rtt * kMicrosecond,
          facts.tcpi_data_segs_out,
          facts.tcpi_total_retrans};
}

void Socket::shut_down() const noexcept { shutdown(descriptor_.get(), SHUT_RDWR); }

uint16_t Socket::own_port() const noexcept {
  return ntohs(name_by(getsockname, descriptor_).sin6_port);
}

Ip Socket::own_ip() const noexcept { return ip_in(name_by(getsockname, descriptor_)); }
Ip Socket::peer_ip() const noexcept { return ip_in(name_by(getpeername, descriptor_)); }

}  // namespace keel::tcp
