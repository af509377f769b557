// An endpoint without its libfabric interface. It holds the endpoint's parts, and drives them.
#pragma once

#include <climits>

#include "core/link_events.h"
#include "core/wait_meter.h"
#include "memory/huge_pages.h"
#include "memory/monitor.h"
#include "transport/shm/transport.h"

namespace keel::core {

using Poller = proto::Protocols::Poller;
using association::TransportSlot;

// What the workers of a domain share.
struct Resources {
  // Whether the application, or the thread of FI_PROGRESS_AUTO, may make calls side by side.
  explicit Resources(bool is_threaded) : threaded(is_threaded) {}

  // The registration cache of the first driver that has one, or null.
  memory::Cache* cache() const;

  const bool threaded;
  Settings settings;
  Clock clock;
  LockBias bias;
  memory::RegionTable regions;
  memory::HugePages huge_pages;
  std::vector<std::unique_ptr<Driver>> drivers;
};

class Worker final {
 public:
  struct Place {
    // If set, the endpoint also answers to this service number, or to a free one for 0.
    std::optional<uint16_t> service{};
    // As in TransportContext.
    int family = AF_UNSPEC;
    Ip only_ip{};
  };
  struct Options {
    Address address;
    AuthKey auth_key;
    Place place;
    proto::ProtocolOptions protocols;
    OneSidedRoles one_sided{};
  };

  Worker(Resources& resources, const Options& options);
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  ~Worker();

  // Each is signalled when a thread that sleeps on a queue or counter must poll again.
  std::vector<proto::Wakeup*> wakeups;
  // Every call below needs this lock, unless it says otherwise. It is taken after the domain's and
  // a WorkerSet's, and before those of queues, counters, the address table, the regions and the
  // cache.
  OptionalLock lock;

  const Address& address() const { return self_; }
  const AuthKey& auth_key() const { return auth_key_; }
  const Stats& stats() const { return protocols_.stats; }
  PeerTable& peers() { return peers_; }
  proto::Protocols& protocols() { return protocols_; }
  const std::vector<TransportSlot>& transports() const { return transports_; }

  // First closes any open transports, so it is only for a worker with no peer. If it throws, no
  // transport is open.
  void open_transports(Resources& resources, const Options& options);

  // The fast path for small messages. Returns false, having done nothing, if the message needs
  // `send`. The data must be in one piece. `AnyLink` must be true once `has_used_network` is.
  template <bool AnyLink = true>
  bool try_send(fi_addr_t to, const proto::SendCall& call) noexcept {
    PeerEntry* peer = peers_.known(to);
    if (call.data.size() > kSmallPayload || peer == nullptr ||
        (peer->detours | memory::Monitor::events_behind()) != 0)
      return false;
    return !AnyLink || peer->is_inlined
               ? try_send_by(static_cast<shm::Link&>(*peer->link), *peer, call)
               : try_send_by(*peer, *peer, call);
  }
  // While this is false, all the worker's links are of the transport that is inlined.
  bool has_used_network() const noexcept { return peer_events_.has_used_network; }
  int send(fi_addr_t to, const proto::SendCall& call);
  // Takes what proto::Tx has prepared.
  int submit(proto::Request& request);
  void connect(PeerEntry& peer) { associations_.connect(peer); }
  // Tries afresh to reach a peer that was given up, if its address may lead somewhere again.
  [[gnu::cold]] void reconnect(PeerEntry& peer) noexcept;
  // Throws std::bad_alloc.
  void cancel(void* context);
  Error take_lasting_shortage(PeerEntry& peer) { return peer_events_.take_lasting_shortage(peer); }
  // For a call that has thrown std::bad_alloc: -FI_EAGAIN, or -FI_ENOMEM once that has lasted.
  [[gnu::cold]] int call_lacked_memory() noexcept;

  // Returns whether anything happened.
  bool progress() noexcept;
  // In a tight loop, most polls need only check the rings. After an idle `progress`, this
  // counts up to `most` such polls in advance, and returns how many it allows.
  unsigned allow_quick_polls(unsigned most) noexcept {
    if ((shm_ != nullptr && shm_->has_closing_links()) || protocols_.has_busy_peers() ||
        (others_.empty() ? shm_ == nullptr
                         : others_.size() != 1 || !others_.front()->allows_quick_polls()))
      return 0;
    const unsigned allowed = std::min(most, clock_mask_ & ~idle_polls_);
    (others_.empty() ? protocols_.quick_polls.at_rings : protocols_.quick_polls.at_device) =
        static_cast<int>(allowed);
    idle_polls_ += allowed;
    return allowed;
  }
  // What one poll costs beyond a quick poll, counted in quick polls. A Pacer must not count a poll
  // with a system call as a quick one: ranks that share a core would then hold it so long that each
  // takes the others for tasks that compute.
  unsigned extra_poll_cost() const noexcept {
    unsigned cost = 0;
    for (const Transport* transport : others_) cost += transport->extra_poll_cost();
    return cost;
  }
  // True counts as a poll that found nothing. If false, the caller must call `progress`.
  bool quick_poll() noexcept {
    return --protocols_.quick_polls.at_rings >= 0 && shm_->looks_idle();
  }
  // Like `quick_poll`, for when a device has links too. It is separate so that `quick_poll` makes
  // no virtual call.
  bool may_quick_poll_device() const noexcept { return protocols_.quick_polls.at_device > 0; }
  bool quick_poll_device() noexcept {
    --protocols_.quick_polls.at_device;
    return (shm_ == nullptr || shm_->looks_idle()) && others_.front()->looks_idle();
  }
  // A quick poll if one is allowed, and otherwise `progress`. For a caller that never yields.
  void poll() noexcept {
    if (!quick_poll() && !(may_quick_poll_device() && quick_poll_device()) && !progress())
      allow_quick_polls(UINT_MAX);
  }
  // Ends peers' access to a region that has left the table. Until it returns true, the caller
  // must drive progress and call it again. `insists` cuts the links that are in the way.
  bool revoke(const memory::Region& region, bool insists) noexcept;

  void end_links_that_hold(memory::Desc desc) noexcept;

  // For keel-info. The urgent events wake the background thread too.
  void set_inspector(Inspector* inspector) noexcept { link_events_.inspector = inspector; }
  EventSet& urgent_events() { return urgent_events_; }
  void start_wait_meter() noexcept;
  const WaitMeter& wait_meter() const { return wait_meter_; }
  // When the application or the thread of FI_PROGRESS_AUTO last polled, by the coarse clock. A
  // receive that no poll has seen is taken to have been posted then.
  Nanos last_seen_at_work() const { return last_seen_at_work_; }
  // When the application itself last polled, by the coarse clock.
  Nanos last_called() const { return last_called_; }

  // Readable when a sleeper should call `progress`.
  int wait_fd();
  // Returns false if there is work to do first.
  bool prepare_to_sleep() noexcept;
  // Work that one thread leaves behind must not wait for another that is asleep.
  void wake_if_needed() noexcept {
    if (has_sleepers_) [[unlikely]]
      wake_for_backlog();
  }

  // For AsyncProgress, in worker_async.cpp. The calls from here to `last_polled` need no lock.
  //
  // Readable when a peer nudges or connects.
  int urgent_fd() const { return urgent_events_.fd(); }
  // Readable when there is any work, after `prepare_background_sleep`.
  int event_fd() const { return events_.fd(); }
  void note_urgent_event() noexcept { has_urgent_event_.store(true); }
  bool has_urgent_event() const noexcept { return has_urgent_event_.load(); }
  // Whether there is an urgent event, or an operation may be unfinished.
  bool needs_attention() const noexcept {
    return has_urgent_event() || protocols_.nudges.awaits_any();
  }
  // Packets have been sent or delivered, and only the associations' periodic checks will see to
  // their acknowledgement.
  bool needs_checks() const noexcept { return protocols_.nudges.needs_checks(); }
  // It changes within microseconds while anyone polls in a loop.
  unsigned poll_count() const noexcept {
    return busy_polls_.load(std::memory_order_relaxed) +
           housekeepings_.load(std::memory_order_relaxed);
  }
  bool is_crowded() const noexcept { return protocols_.nudges.crowding.is_crowded(); }
  // By the coarse clock. A poll in a loop brings it up to date at each tick.
  Nanos last_polled() const noexcept { return last_tick_.load(std::memory_order_relaxed); }
  // A poll in the application's stead. `has_event` says that a descriptor has become readable.
  bool progress_in_background(bool has_event) noexcept;
  // Returns nothing if there is work to do first, and otherwise how long the thread may sleep.
  std::optional<Nanos> prepare_background_sleep() noexcept;
  // Whether there is local work that no incoming event will trigger.
  bool has_local_work() const noexcept;
  void count_background_run() noexcept { ++protocols_.stats.async_progress_runs; }

  // Closing takes many steps, between which the lock is free. First peers take what was sent to
  // them. Then the worker waits until none can write to our memory. Returns true when that is over.
  bool close_step() noexcept;
  bool is_open() const { return phase_ == Phase::open; }
  // Whether something that has been reported as sent would be lost if the process ended now.
  bool has_unsent() noexcept;
  // The first part of closing, but with no goodbye, for a process that ends without fi_close.
  bool exit_step() noexcept;

  // These are for the transport that is inlined.
  static constexpr bool kTakesRuns = true;
  bool deliver(Link& link, const Packet& packet) noexcept {
    return link_events_.deliver(link, packet);
  }
  template <class Packets>
  uint32_t receive_small(shm::Link& link, Packets packets) noexcept {
    return protocols_.receive_at_once(LinkEvents::peer_of(link), link, packets);
  }

 private:
  enum class Phase : uint8_t { open, flushing, halting, closed };

  bool try_send_by(auto& out, PeerEntry& peer, const proto::SendCall& call) noexcept {
    Link& link = *peer.link;
    if (!protocols_.may_send_at_once(peer, call) ||
        !out.put_small(proto::Eager::header_of(call), call.data.front(), call.data.size()))
      return false;
    protocols_.sent_at_once(peer, link, call);
    wake_if_needed();
    return true;
  }
  [[gnu::cold]] int refuse(PeerEntry& peer, const Error& cause) noexcept;

  [[gnu::noinline]] unsigned poll_others() noexcept;
  [[gnu::noinline]] unsigned flush() noexcept;
  [[gnu::cold, gnu::noinline]] void lacked_memory() noexcept;
  [[gnu::noinline]] void housekeep() noexcept;
  [[gnu::cold, gnu::noinline]] void measure_wait() noexcept;
  void set_tight_loop(bool is_tight) noexcept;
  void handle_events() noexcept;
  void check_shortage(Nanos time) noexcept;
  bool arm_wakeups() noexcept;
  Nanos longest_sleep(bool wants_ticks) const noexcept;
  bool needs_ticks() const noexcept;
  bool has_timed_work() const noexcept;
  void wake_sleepers() noexcept;
  [[gnu::noinline]] void wake_for_backlog() noexcept;

  void enter(Phase phase) noexcept;
  bool flush_step(bool says_goodbye) noexcept;
  bool halt_step() noexcept;
  bool has_packets() const noexcept;
  void explain_wait(PeerEntry& peer, const char* what) noexcept;

  bool has_sleepers_ = false;
  unsigned idle_polls_ = 0;
  // Written under the lock, and atomic only for `poll_count`.
  std::atomic<unsigned> busy_polls_{0};
  std::atomic<unsigned> housekeepings_{0};
  // An idle poll reads the clock if its number has none of these bits.
  unsigned clock_mask_ = 0;
  // Like `clock_mask_`, for a poll that finds work.
  unsigned busy_clock_mask_ = 0;
  // Atomic only for `last_polled`.
  std::atomic<Nanos> last_tick_{0};
  // The one transport whose calls are inlined.
  shm::Transport* shm_ = nullptr;
  // The other transports that need polls.
  std::vector<Transport*> others_;

  const LockBias::Member membership_;
  const AuthKey auth_key_;
  Address self_;
  EventSet events_;
  EventSet urgent_events_;
  std::atomic<bool> has_urgent_event_{false};
  // Whatever takes a wake-up from a descriptor clears this.
  bool is_armed_ = false;
  std::optional<Timer> timer_;
  bool is_timer_short_ = false;
  PeerTable peers_{associations_};
  proto::Protocols protocols_;
  std::vector<TransportSlot> transports_;
  PeerEvents peer_events_{peers_, protocols_, others_};
  association::Associations associations_;
  LinkEvents link_events_{peers_, protocols_, associations_, peer_events_.shortage};

  bool was_short_ = false;
  ShortageTimer progress_shortage_;
  // Calls that succeed do not reset this one, so it counts only prompt retries.
  ShortageTimer call_shortage_{100 * kMillisecond};
  Nanos next_trim_ = 0;
  Nanos last_seen_at_work_ = protocols_.clock.coarse_now();
  Nanos last_called_ = last_seen_at_work_;
  WaitMeter wait_meter_{protocols_};

  Phase phase_ = Phase::open;
  // When the phase began.
  Nanos waiting_since_ = 0;
  // Whether the user has been told what this phase waits for.
  bool has_explained_wait_ = false;
};

}  // namespace keel::core
