// Non-blocking TCP sockets, and the epoll set that says which need attention.
#pragma once

#include <sys/uio.h>

#include <memory>

#include "base/address.h"
#include "base/event_set.h"
#include "base/id_table.h"
#include "transport/link.h"

namespace keel::tcp {

// A live kernel is heard from at least every kKeepaliveIdle, whatever its process is doing.
constexpr Nanos kKeepaliveIdle = 10 * kSecond;
// After this long and three tries with no answer from the peer's host, the link is cut, and another
// connection is tried.
constexpr Nanos kSilenceLimit = 2 * kSecond;

class Socket;

class SocketSet {
 public:
  enum class Id : uint64_t {};

  int fd() const { return events_.fd(); }

  // Calls `visit(socket, events)` for some sockets that are ready. `visit` may destroy any socket.
  template <class Visit>
  void each_ready(Visit visit) {
    epoll_event room[64];
    for (const epoll_event& event : events_.take(room))
      if (Socket* socket = sockets_.find(Id{event.data.u64})) visit(*socket, event.events);
  }

 private:
  friend class Socket;

  EventSet events_;
  IdTable<Socket, Id> sockets_;
};

// What came of a send or a receive. No bytes and no error means that the call would block.
struct Moved {
  size_t bytes = 0;
  // An errno value. The end of the stream is EPIPE.
  int error = 0;
};

class Socket {
 public:
  class Handler {
   public:
    // `events` are epoll's, and may be out of date. Returns how much happened.
    virtual unsigned on_ready(uint32_t events) noexcept = 0;

   protected:
    ~Handler() = default;
  };

  Socket(SocketSet& set, UniqueFd descriptor, Handler& own_handler);
  Socket(const Socket&) = delete;
  Socket& operator=(const Socket&) = delete;
  ~Socket();

  // `listen`, `connect`, `accept` and `has_connected` throw.

  // An unspecified `ip` listens at every IPv4 address, and `with_ipv6` at every IPv6 address too.
  static UniqueFd listen(const Ip& ip, uint16_t port, bool with_ipv6);
  // The attempt ends by itself once the other host has been silent for `patience`.
  static UniqueFd connect(const Ip& ip, uint16_t port, Nanos patience, const Ip& from = {});
  // Returns no descriptor if no initiator waits.
  UniqueFd accept() const;
  bool has_connected() const;

  Moved send(std::span<iovec> pieces) const noexcept;
  Moved send(void* data, size_t size) const noexcept {
    iovec piece{data, size};
    return send({&piece, 1});
  }
  // May raise SIGPIPE.
  Moved send_from_pipe(const UniqueFd& pipe, size_t size, bool has_more) const noexcept;
  Moved receive(std::span<iovec> pieces) const noexcept;
  // Whether the handler also hears of room to write.
  void watch_output(bool watches) noexcept;
  bool watches_output() const { return watches_output_; }
  // Nagle's algorithm. Turning it off sends what was held.
  void hold_small_segments(bool holds) const noexcept;
  void acknowledge_now() const noexcept;
  // For an initiator, once it has sent its hello. An earlier keepalive probe stalls a connection
  // that the acceptor's kernel still holds back.
  void keep_alive() const noexcept;
  void reset_on_close() const noexcept;
  // Clears the timeout that `connect` set, which the kernel would also apply to a peer that has
  // merely stopped reading.
  void drop_patience() const noexcept;

  struct SendBuffer {
    size_t size;
    size_t free;
  };
  SendBuffer send_buffer() const noexcept;
  size_t unacknowledged() const noexcept;
  // Whether the other host leaves the kernel's retransmissions and probes unanswered.
  bool is_silent() const noexcept;
  LinkHealth health() const noexcept;
  // Nothing more is sent or acknowledged. What has been acknowledged can still be read.
  void shut_down() const noexcept;
  int fd() const { return descriptor_.get(); }
  uint16_t own_port() const noexcept;
  Ip own_ip() const noexcept;
  Ip peer_ip() const noexcept;

  // Takes the socket out of its set and calls `use(descriptor)`, which may keep the descriptor.
  auto hand_over(auto use) {
    set_.events_.remove(descriptor_.get());
    return use(descriptor_);
  }

  Handler* handler;

 private:
  SocketSet& set_;
  UniqueFd descriptor_;
  SocketSet::Id id_{};
  bool watches_output_ = false;
};

}  // namespace keel::tcp
