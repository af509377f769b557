// An endpoint's links to peers over TCP.
#pragma once

#include "transport/tcp/accept.h"
#include "transport/tcp/link.h"
#include "transport/tcp/nudger.h"
#include "transport/tcp/routes.h"
#include "transport/tcp/splicer.h"

namespace keel::tcp {

class Transport final : public keel::Transport {
 public:
  Transport(const TransportContext& own_context, const Routes& routes);
  ~Transport() override;

  std::string_view obstacle(const Address& peer) const noexcept override {
    return peer.has(Address::kTcp) ? "" : "the peer has no TCP";
  }
  keel::Link& connect(const Address& peer, const LinkHistory& history) override;
  std::vector<RailAddress> rail_addresses(const keel::Link& ordered) const override;
  keel::Link& connect_rail(const Address& peer, const RailRequest& request) override;
  bool takes_overflow() const noexcept override;
  uint32_t replay_limit() const noexcept override { return kPacketLimit; }

  bool needs_polls() const noexcept override { return !links_.empty(); }
  unsigned poll() noexcept override;
  unsigned extra_poll_cost() const noexcept override;
  void handle_events() noexcept override;
  void tick() noexcept override;
  bool needs_ticks() const noexcept override { return !timed_.empty() || listener_.is_short(); }
  void hurry() noexcept override { polls_until_scan_ = 0; }
  void request_wakeups() noexcept override { hurry(); }
  bool can_sleep() noexcept override { return !has_packets(); }
  bool has_packets() const noexcept override { return !due_.empty() || !closing_.empty(); }

  // For this transport's links and handshakes.
  Stats& stats() const { return context.stats; }
  Link& new_link(const Address& peer);
  void destroy(Link& link) noexcept;
  void visit_at_ticks(Link& link) noexcept { move_to(timed_, link); }

  const TransportContext context;
  SocketSet sockets;
  Nudger nudger{sockets, context};

 private:
  friend class Link;

  Link& connect(const Address& peer, const std::vector<Ip>& ips, const LinkHistory& history,
                const RailRequest& rail);
  unsigned scan() noexcept;
  unsigned visit_due() noexcept;
  void note_traffic(Link& link) noexcept;
  void close(Link& link) noexcept;
  unsigned reap() noexcept;

  const Routes& routes_;
  Listener listener_;
  BufferPool buffers_;
  Splicer splicer_;
  IdTable<Link::Grant, Link::Key> grants_;

  // Owns every link.
  List<Link, &Link::in_transport_> links_;
  size_t link_count_ = 0;
  List<Link, &Link::in_due_> due_;
  List<Link, &Link::in_due_> closing_;
  List<Link, &Link::in_timed_> timed_;
  // Links that wait for room in their socket.
  size_t blocked_count_ = 0;

  // The link that last had traffic.
  Link* latest_ = nullptr;
  // How many times in a row `latest_` has had traffic, up to kStreakOfOnePeer.
  unsigned streak_ = 0;
  unsigned polls_until_scan_ = 0;
  uint64_t polls_ = 0;
  uint64_t polls_at_tick_ = 0;
  bool did_poll_ask_kernel_ = false;
  // Since the last tick.
  bool had_traffic_ = false;
  // As the last tick found.
  bool is_tight_loop_ = false;
  bool is_quiet_ = false;
};

}  // namespace keel::tcp
