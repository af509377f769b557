// More links to one peer, which carry only pieces of large reads.
//
// A rail belongs to the side that reads on it. That side opens it once its traffic is large, and
// closes it when it fails, is very slow or lies idle. So the two sides have nothing to agree on,
// and a request never waits behind data that goes the other way. All rails end with the ordered
// link.
#pragma once

#include "association/rail_keys.h"
#include "association/stream_trial.h"
#include "association/striper.h"
#include "transport/transport.h"

namespace keel::association {

struct RailReport {
  bool is_ordered;
  std::string route;
  // What this side has read on the rail.
  uint64_t bytes;
  // `bytes` as a fraction of what this side has read on all links to the peer.
  double share;
  double bytes_per_second;
};

class Rails {
 public:
  // In Settings::stripe_unit. In a smaller transfer, a piece would cost more than it saves.
  static constexpr size_t kSmallestStriped = 64;
  // An endpoint opens at most so many rails, and accepts at most so many more from its peers.
  static constexpr size_t kMostOfEndpoint = 64;

  // Null if that association can have none. Throws std::bad_alloc.
  static std::unique_ptr<Rails> make(Association& association);
  Rails(const Rails&) = delete;
  Rails& operator=(const Rails&) = delete;
  ~Rails() { stop(); }

  // As DirectIo::read, for the buffer that the peer has shared by that number. It ends with
  // User::read_ended.
  Direct read(LocalBuffer to, RemoteBuffer from, uint64_t number, void* request) noexcept;
  // The peer's buffer will not be read again.
  void forget(uint64_t number) noexcept;
  // Whether we are to read a get of this size over the rails, instead of the target writing it.
  bool should_read(size_t size) noexcept;
  // As RailKeys::share, and sends the keys. Returns false if the link has no room, and the caller
  // must then call again.
  bool share(uint64_t number, LocalBuffer buffer, bool may_lend) noexcept;
  void withdraw(uint64_t number) noexcept { served_.withdraw(number); }

  // These four are as in LinkOwner. `admit` throws std::bad_alloc.
  bool admit();
  void adopt(Link& link) noexcept;
  void link_ready(Link& link) noexcept;
  void link_down(Link& link) noexcept;
  // Returns false if `token` is not a piece of a striped read.
  bool piece_finished(const Link& link, const void* token) noexcept;

  // Throws std::bad_alloc.
  void on_packet(const Packet& packet);
  // Sends the offers and keys that the peer is owed. Returns false if the link has no room.
  bool flush() noexcept;
  void check(Nanos time) noexcept;
  // Closes every rail, and allows no new one.
  void stop() noexcept;

  std::vector<RailReport> describe() const;
  const std::list<Striper::Rail>& all() const { return striper_.rails; }
  // The routes that have worked, and have since failed or been far slower than the ordered link's.
  std::vector<RailRequest> left_out() const;

 private:
  using Rail = Striper::Rail;

  // A pair of addresses. `routes_[0]` is the ordered link's.
  struct Route {
    uint8_t slot = 0;
    RailAddress own{};
    Ip peer{};
    // A rail has been up on this route.
    bool is_proven = false;
    // When a rail last came up on it.
    Nanos up_since = 0;
    uint8_t failures = 0;
    Nanos next_try = 0;
    double best_rate = 0;
    // A piece has come since the last check.
    bool has_new_rate = false;
    unsigned slow_checks = 0;
  };

  // A rail whose first piece is overdue.
  struct Suspect {
    const Link* link;
    Nanos busy_since;
    // When the peer next answered on the ordered link.
    std::optional<Nanos> answered_at{};
  };

  // Counts the checks at which the ordered link has brought bytes, but finished no piece.
  struct Crawl {
    Nanos busy_since = 0;
    uint64_t heard = 0;
    unsigned checks = 0;
  };

  Rails(Association& association, std::vector<Route> candidates);

  void note_demand(size_t size) noexcept;
  void pair_routes(std::span<const Ip> theirs, size_t most);
  void adjust(Nanos time) noexcept;
  void open(size_t route, unsigned stream, Nanos time) noexcept;
  void close(Rail& rail) noexcept;
  bool advance(const void* starting = nullptr) noexcept;
  double rate_of(size_t route) const noexcept;
  void flush_soon() noexcept;
  void count() noexcept;

  // These and `check` are in rails_health.cpp.
  void fail(Rail& rail, const char* cause, bool tells, Nanos time) noexcept;
  void find_stalled(Nanos time) noexcept;
  void find_slow(Nanos time) noexcept;
  void leave_crawling_link(Nanos time) noexcept;

  Association& association_;
  Striper striper_;
  RailKeys served_;
  StreamTrial trial_;
  // Our addresses that can carry rails.
  const std::vector<Route> candidates_;
  // The ordered link's route, then each candidate with a partner among the peer's addresses.
  std::vector<Route> routes_;
  size_t most_ = 1;
  std::vector<Suspect> suspects_;
  Crawl crawl_;
  // The bytes of large reads since the rails last lay idle.
  size_t demand_ = 0;
  // When a large read was last asked for, or seen to be under way.
  Nanos demanded_at_ = 0;
  uint64_t bytes_read_ = 0;
  // What `count` last added to Stats::rails and to Associations::served_rails.
  size_t counted_own_ = 0;
  size_t counted_served_ = 0;
  bool has_asked_ = false;
  bool wants_offer_ = false;
  bool owes_offer_ = false;
  bool is_stopped_ = false;
};

}  // namespace keel::association
