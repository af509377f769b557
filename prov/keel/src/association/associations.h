// Gives an endpoint's associations their links, and keeps them going when those end.
//
// connect.cpp finds a link and admit.cpp takes a peer's. hello.cpp joins it to its association, and
// counts.cpp frees the copies for replay. link_end.cpp has the drain and the break, outage.cpp the
// wait that follows, and associations.cpp the timers. rails.h adds links for large transfers.
#pragma once

#include <set>

#include "association/association.h"
#include "association/link_budget.h"
#include "association/upgrades.h"
#include "base/whoami.h"
#include "transport/transport.h"

namespace keel::association {

// A driver, and its transport for this endpoint if it has one.
struct TransportSlot {
  Driver* driver;
  std::unique_ptr<Transport> transport;

  // Why this transport cannot lead to the peer, or nothing.
  std::string obstacle(const Address& peer) const {
    return transport ? std::string(transport->obstacle(peer)) : driver->absence();
  }
};

// The rest of the endpoint, as its associations see it.
class User {
 public:
  // Null if that peer must wait until another endpoint's link has gone. Throws std::bad_alloc.
  virtual Association* association_for(const Address& initiator) = 0;
  virtual std::string describe(Association& association) const = 0;
  // Whether the protocols would lose nothing if the peer forgot them.
  virtual bool is_clean(Association& association) const noexcept = 0;

  // The next polls are to call Associations::advance, or `connect` if there is no link.
  virtual void advance_soon(Association& association) noexcept = 0;
  // As `advance_soon`, and the peer's process has to act, so it may need a nudge.
  virtual void await(Association& association) noexcept = 0;
  // Reports work that no event will start. `is_urgent`: some must be done at once. `can_wait`: some
  // can wait for a check or two.
  virtual void note_backlog(bool is_urgent, bool can_wait) noexcept = 0;
  virtual void start_polling(Transport& transport) noexcept = 0;

  // An attempt to connect is about to be made.
  virtual void connecting(Association& association) noexcept = 0;
  // The protocols are to start with nothing outstanding.
  virtual void begin_afresh(Association& association) noexcept = 0;
  // The peer's hello has come. Packets that it does not count were lost with an earlier link.
  virtual void resuming(Association& association, RmaPosition served) noexcept = 0;
  // The association has become ready.
  virtual void opened(Association& association) noexcept = 0;
  // The peer has delivered more of our packets.
  virtual void acknowledged(Association& association) noexcept = 0;
  // Ends a Rails::read. Unless `is_whole`, the bytes must come in packets.
  virtual void read_ended(void* request, bool is_whole) noexcept = 0;
  // The link, which is halted, is about to go. With `has_broken`, direct transfers may be
  // incomplete.
  virtual void link_ending(Association& association, bool has_broken) noexcept = 0;

  // There was no memory even to begin an attempt to connect.
  virtual void lacked_memory() noexcept = 0;
  // An attempt has failed, and will be made again. `last_obstacle` names the resource.
  virtual void lacked_resource(Association& association) noexcept = 0;
  // A peer that was never met is out of reach, and idle again. Operations that wait for it fail.
  virtual void out_of_reach(Association& association, const Error& cause) noexcept = 0;
  // Must fail what depends on the peer, and set `failure`. The association then becomes lost.
  virtual void losing(Association& association, const Error& cause, Fate fate) noexcept = 0;
  // Called at each check. It may destroy an association that has no link.
  virtual void review(Association& association, Nanos time) noexcept = 0;

 protected:
  ~User() = default;
};

class Associations {
 public:
  // Each association is checked this often.
  static constexpr Nanos kCheckInterval = 200 * kMillisecond;

  Associations(User& own_user, const std::vector<TransportSlot>& own_transports,
               const Address& own_address, const Settings& settings, Clock own_clock,
               Stats& own_stats);

  // Must be called once the transports are open.
  void survey_transports() noexcept;
  // Starts the checks of a new association. They end when it is destroyed.
  void add(Association& association) noexcept;

  // Begins an attempt, unless there is a link, or the peer must wait for room or for a retry.
  void connect(Association& association) noexcept;
  // Sends what the association itself has to. Returns whether it must be called again.
  bool advance(Association& association, unsigned& work) noexcept;
  // Closes the link of a ready association, even in the middle of transfers. With `releases`, both
  // sides then forget the association if both are clean.
  void drain(Association& association, bool releases) noexcept;
  // Gives the peer up. Its link, if it has one, must be halted.
  void lose(Association& association, const Error& cause, Fate fate) noexcept;
  // Makes an association with no link idle, for whichever endpoint has the peer's address now.
  void forget(Association& association) noexcept;
  bool is_clean(Association& association) const noexcept {
    return association.replay.empty() && user.is_clean(association);
  }

  // These are as in LinkOwner.
  Admission admit(Transport& transport, const Address& initiator, Intent intent);
  bool adopt(Transport& transport, Link& link) noexcept;
  void link_ready(Link& link) noexcept;
  void link_down(Link& link) noexcept;
  // Delivers a packet from a link that can break. It passes the protocols' packets to `dispatch`,
  // which may throw std::bad_alloc.
  template <class Dispatch>
  bool deliver(Link& link, Packet packet, Dispatch dispatch);
  // As `deliver`, for the protocols' fast path. `take` is given a run of the packets, in the form
  // that Protocols::receive_at_once wants. Returns how many were taken.
  template <class Take>
  uint32_t deliver_small(Link& link, std::span<const Packet> packets, Take take) noexcept;
  // Throws std::bad_alloc, having taken nothing.
  void on_control(Association& association, const Packet& packet);

  // Sets `why_chosen` for a link that no search of ours has found.
  void explain_choice(const Association& association, Link& link, uint8_t slot) const noexcept;

  // Asks for the peer's count. With `insists`, an answer that is on its way will not do.
  void ask_for_count(Association& association, bool insists = false) noexcept;
  // Notes that a packet has been sent or delivered, so that the checks see to both sides' counts.
  void watch(Association& association) noexcept {
    association.connection->quiet_checks = 0;
    if (!is_listed(association.connection->in_watched)) [[unlikely]]
      begin_watch(association);
  }

  // Gives free room in the budget to the peers and upgrades that wait, and suspends links for more.
  void share_out_room() noexcept;
  bool has_room() const noexcept { return budget_.has_room(); }
  // Whether a peer for which transport `slot` has no room may use a later transport instead.
  bool overflows(const Association& association, size_t slot) const noexcept;
  Error lack_of_room() const noexcept;
  bool is_short_of_room() const noexcept { return budget_.is_pressed(); }
  // Whether `share_out_room` has work to do as time passes.
  bool needs_ticks() const noexcept { return budget_.is_pressed() || upgrades_.needs_ticks(); }

  // Checks some of the associations that are due, so that checks are spread over time. `count` is
  // the number of all associations.
  void tick(Nanos time, size_t count) noexcept;
  // How long a thread may sleep before it calls `tick`.
  Nanos time_to_next_check() const noexcept;
  bool has_overdue_checks() const noexcept {
    return !timers_.empty() && timers_.begin()->due <= last_tick_;
  }

  User& user;
  const std::vector<TransportSlot>& transports;
  const Address& self;
  const Clock clock;
  Stats& stats;
  // As in Settings.
  const size_t max_rails;
  const size_t stripe_unit;
  // Counts the rails that peers have opened to us.
  size_t served_rails = 0;
  ReplayPool pool;
  // The payload's place from the last Association::reserve, from which `commit` makes its copy.
  std::byte* reserved = nullptr;
  // Set when the endpoint begins to close.
  std::optional<Nanos> closing_since;

 private:
  static Association& owner_of(const Link& link) { return *static_cast<Association*>(link.owner); }
  uint8_t slot_of(const Transport& transport) const noexcept;

  void schedule(Association& association, Nanos time) noexcept;
  void check(Association& association, Nanos time) noexcept;
  void note_backlog() noexcept;

  void attempt(Association& association, bool has_waited) noexcept;
  // The last transport, if the search may skip transport `slot` in favour of it. Otherwise null.
  const Transport* other_way(const Association& association, size_t slot) const noexcept;
  std::string why_skipped(const Association& association, size_t slot) const;
  void open_link(Association& association, bool has_waited);
  // Throws std::bad_alloc.
  void make_connection(Association& association) const;
  void want_link(Association& association) noexcept;
  void attach(Association& association, uint8_t slot, Link& link) noexcept;
  uint8_t last_transport(const Association& association) const noexcept;
  bool pass_over(Association& association, const Error& cause, Fate fate) noexcept;
  void round_failed(Association& association, const Error& cause, Fate fate) noexcept;
  void try_later(Association& association, const Error& cause) noexcept;

  Outage& begin_outage(Association& association, const Error& cause, Nanos silence = 0) noexcept;
  void count_silence(Association& association) const noexcept;
  void wait_out(Association& association, const Error& cause) noexcept;
  void tell_of_silence(Association& association) noexcept;
  void end_outage(Association& association) noexcept;

  bool send_hello(Association& association) noexcept;
  uint32_t packet_limit_for(const Association& association) const noexcept;
  const char* keep_host_name(std::string_view name);
  void note_peers_silence(Association& association) noexcept;
  void on_hello(Association& association, const Packet& packet);
  void reset_counts(Association& association) noexcept;
  bool resend(Association& association, unsigned& work) noexcept;
  void open(Association& association) noexcept;

  void begin_watch(Association& association) noexcept;
  void check_counts(Association& association) noexcept;
  bool take_count(Association& association, uint64_t count) noexcept;
  bool take_count(Association& association, const PacketHeader& header) noexcept {
    uint16_t low = 0;
    std::memcpy(&low, header.detail, sizeof low);
    const uint64_t before = association.replay.acknowledged();
    const auto more = static_cast<uint16_t>(low - before);
    return more == 0 || take_count(association, before + more);
  }
  static bool send_count(Association& association) noexcept;

  bool continue_drain(Association& association, unsigned& work) noexcept;
  void on_drain(Association& association, const Packet& packet) noexcept;
  void detach(Association& association, bool has_broken) noexcept;
  void link_drained(Association& association) noexcept;
  void link_broke(Association& association, const Link& link, bool was_ready) noexcept;
  void attempt_ended(Association& association, const Link& link) noexcept;

  const Nanos peer_timeout_;
  // The most that one attempt to connect adds to a silence.
  const Nanos longest_attempt_;
  const Whoami whoami_;
  const SharedSettings shared_settings_;
  std::set<std::string, std::less<>> host_names_;
  uint64_t last_id_;
  // A clock that advances only while this endpoint is being driven.
  Nanos run_time_ = 0;
  Nanos last_tick_ = 0;
  Index<Association, &Association::in_timers, KeyIn<Association, Nanos, &Association::due>> timers_;
  List<Connection, &Connection::in_watched> watched_;
  List<Connection, &Connection::in_watched> in_outage_;
  LinkBudget budget_{*this};
  Upgrades upgrades_{*this, budget_};
  // No transport is skipped until then, because only a skipped one could reach some peer.
  Nanos no_skips_until_ = 0;
  // Between `admit` and `adopt`.
  Association* admitted_ = nullptr;
  bool is_sharing_out_ = false;
};

inline void Association::note_sent(bool has_told_count, size_t size, uint64_t place) noexcept {
  if (has_told_count) on_link().told = delivered;
  on_link().last_packet = place;
  replay.append(size);
  owner->watch(*this);
}

// The link sends straight from the copy for replay, so we make no other copy.
inline bool Association::put_small(const PacketHeader& header, const std::byte* payload,
                                   size_t size) noexcept {
  if (!replay.has_room(size) && !(can_break && grow_replay(size))) [[unlikely]]
    return false;
  PacketHeader* packet = replay.prepare(with_count(header), size);
  copy_bytes(reinterpret_cast<std::byte*>(packet + 1), payload, size);
  const uint64_t place = link->send_whole(packet, size);
  if (place != 0) note_sent(has_room_for_count(header), size, place);
  return place != 0;
}

// Counts only grow, so the count in the run's last packet will do.
template <class Take>
uint32_t Associations::deliver_small(Link& link, std::span<const Packet> packets,
                                     Take take) noexcept {
  Association& association = owner_of(link);
  if (&link != association.link || !association.on_link().is_joined) return 0;
  const uint32_t count = take([&](uint32_t most, auto take_one) {
    const Packet* next = packets.data();
    const Packet* end = next + std::min<size_t>(most, packets.size());
    while (next != end && next->size <= kSmallPayload &&
           take_one(next->header, next->payload, next->size))
      ++next;
    association.delivered += static_cast<uint64_t>(next - packets.data());
    return static_cast<uint32_t>(next - packets.data());
  });
  if (count == 0) return 0;
  watch(association);
  if (const PacketHeader& last = packets[count - 1].header; (last.flags & kCarriesCount) != 0)
    take_count(association, last);
  return count;
}

template <class Dispatch>
bool Associations::deliver(Link& link, Packet packet, Dispatch dispatch) {
  Association& association = owner_of(link);
  PacketHeader& header = packet.header;
  // A faster link's packets wait until the link that it replaces has delivered all of its own.
  if (&link != association.link) [[unlikely]] {
    if (link.rail != 0) link.abort({FI_EIO, "the peer sent a packet on a rail"});
    return link.rail != 0;
  }
  if (is_control(header)) [[unlikely]] {
    on_control(association, packet);
    return true;
  }
  if (!association.on_link().is_joined) [[unlikely]] {
    association.reject("a packet before its hello");
    return true;
  }
  if ((header.flags & kCarriesCount) != 0 && !take_count(association, header)) return true;
  Association::strip_count(header);
  dispatch(association, packet);
  ++association.delivered;
  watch(association);
  return true;
}

}  // namespace keel::association
