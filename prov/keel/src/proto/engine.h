// An endpoint without its libfabric face: protocols over transports, and the progress of both.
#pragma once

#include <optional>

#include "proto/protocols.h"
#include "transport/shm/transport.h"

namespace keel::proto {

class Engine final : public LinkOwner {
 public:
  struct Options {
    AuthKey auth_key;
    // If set, the endpoint also answers to this service number, or to a free one for 0.
    std::optional<uint16_t> service;
    size_t queue_limit;
    bool orders_rma;
  };

  Engine(Resources& resources, const Options& options);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine();

  // Waits, for a limited time, until what has been reported as sent has left. Meanwhile it
  // drives `siblings`, which may be the ones that have to take it.
  void close(const std::vector<Engine*>& siblings) noexcept;

  const Address& address() const { return self_; }
  Protocols& protocols() { return protocols_; }

  // Small messages within the node get a copy of the code in which most conditions are known.
  int send(fi_addr_t to, const Message& message) {
    Peer& peer = protocols_.peers.at(to);
    if (message.data.size() > shm::kSlotPayload || !peer.channel.is_local() ||
        !protocols_.outbox.send_at_once(peer, message))
      return send_any(peer, Message(message));
    rouse_if_needed();
    return 0;
  }
  int submit(Peer& peer, Operation& operation);
  // Makes sure that the peer has a link or a failure, unless it is a service that may yet appear.
  void connect(Peer& peer);

  // Returns whether anything happened.
  bool progress();
  // Ends every peer's access to the region.
  void revoke(const memory::Region& region);

  // Readable when a sleeper should call `progress`.
  int wait_fd();
  // Returns false if there is work to do first.
  bool prepare_to_sleep();
  // Each is rung when a sleeper's preparation may no longer hold.
  std::vector<Alarm*> alarms;
  // Work that one thread leaves behind must not wait for another that is asleep.
  void rouse_if_needed() {
    if (has_sleepers_) [[unlikely]]
      rouse_for_backlog();
  }

  Link* link_to(const Address& remote) override;
  bool adopt(Link& link) override;
  void identified(Link& link) override;
  void direct_finished(void* transfer) override;
  void link_down(Link& link) override;

 private:
  int send_any(Peer& peer, const Message& message);
  void listen(std::optional<uint16_t> service);
  Link& open_link(const Address& peer);
  static void attach(Peer& peer, Link& link);
  void lose(Peer& peer, const Error& cause);
  void on_packet(Link& link, const Packet& packet);

  [[gnu::cold, gnu::noinline]] static void out_of_memory(Peer& peer);
  [[gnu::noinline]] unsigned poll_verbs();
  [[gnu::noinline]] void attend();
  void service();
  void check_peers(Nanos time);
  bool needs_ticks() const;
  void rouse();
  [[gnu::noinline]] void rouse_for_backlog();
  void linger(const std::vector<Engine*>& siblings);

  Resources& resources_;
  const AuthKey auth_key_;
  Address self_;
  EventSet events_;
  std::optional<Timer> timer_;
  Protocols protocols_;
  const TransportContext context_;
  shm::Transport shm_;
  std::optional<verbs::Transport> verbs_;

  unsigned idle_polls_ = 0;
  unsigned busy_polls_ = 0;
  bool has_sleepers_ = false;
  Nanos last_tick_ = 0;
  Nanos next_check_ = 0;
};

}  // namespace keel::proto
