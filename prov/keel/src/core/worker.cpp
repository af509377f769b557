// Sending, progress and sleep. worker_async.cpp has progress in the background, and
// worker_close.cpp the end.
#include "core/worker.h"

#include "core/listening.h"

namespace keel::core {
namespace {

// Reading descriptors costs a system call, so they are read once per clock tick, or sooner while
// nothing else is happening.
constexpr unsigned kBusyPollsPerClockRead = 128;
constexpr unsigned kTightPollsPerClockRead = 64;
constexpr unsigned kMeteredPollsPerClockRead = 8;
constexpr unsigned kIdlePollsPerStallCheck = 64;
constexpr unsigned kIdlePollsPerService = 4096;
// Enough to take a first hello and then drain a full ring.
constexpr unsigned kPollsForCredit = 4;

// Just over the longest clock tick.
constexpr Nanos kLongestTick = 12 * kMillisecond;
constexpr Nanos kSleeperTick = 2 * kMillisecond;
constexpr Nanos kTrimInterval = kSecond;

// Only the holder of the worker's lock writes `count`, so no atomic increment is needed.
unsigned count_up(std::atomic<unsigned>& count) {
  const unsigned next = count.load(std::memory_order_relaxed) + 1;
  count.store(next, std::memory_order_relaxed);
  return next;
}

}  // namespace

memory::Cache* Resources::cache() const {
  for (const auto& driver : drivers)
    if (memory::Cache* found = driver->cache()) return found;
  return nullptr;
}

Worker::Worker(Resources& resources, const Options& options)
    : lock(resources.threaded),
      membership_(resources.bias, lock, true),
      auth_key_(options.auth_key),
      self_(options.address),
      protocols_(options.protocols, resources.regions, auth_key_, peers_, resources.clock),
      associations_(peer_events_, transports_, self_, resources.settings, resources.clock,
                    protocols_.stats) {
  events_.add(urgent_events_.fd());
  protocols_.huge_pages = &resources.huge_pages;
  protocols_.rx.note_time(last_seen_at_work_, last_seen_at_work_);
  open_transports(resources, options);
}

void Worker::open_transports(Resources& resources, const Options& options) {
  peer_events_.inlined_transport = shm_ = nullptr;
  protocols_.quick_polls = {};
  others_.clear();
  transports_.clear();
  associations_.survey_transports();
  self_ = options.address;
  const Place& place = options.place;
  transports_ = listen(resources.drivers,
                       {resources.settings, self_, place.service.value_or(0) != 0, place.family,
                        place.only_ip, options.one_sided, auth_key_, resources.clock,
                        protocols_.stats, events_, urgent_events_, link_events_},
                       place.service);
  protocols_.is_server = self_.has(Address::kNamed);
  for (const TransportSlot& slot : transports_) {
    if (auto* shm = dynamic_cast<shm::Transport*>(slot.transport.get())) {
      peer_events_.inlined_transport = shm_ = shm;
    } else if (slot.transport && slot.transport->needs_polls()) {
      others_.push_back(slot.transport.get());
    }
  }
  others_.reserve(transports_.size());
  associations_.survey_transports();
}

[[gnu::flatten, gnu::noinline]] int Worker::send(fi_addr_t to, const proto::SendCall& call) {
  memory::Monitor::catch_up();
  PeerEntry& peer = peers_.at(to);
  if (peer.detours != 0 || peer.link->caps.spares_copy(call.data.size(), call.desc) ||
      !(peer.is_inlined ? protocols_.send_at_once(peer, static_cast<shm::Link&>(*peer.link), call)
                        : protocols_.send_at_once(peer, peer, call)))
    return submit(protocols_.tx.prepare(peer, call));
  wake_if_needed();
  return 0;
}

[[gnu::noinline]] int Worker::submit(proto::Request& request) {
  memory::Monitor::catch_up();
  PeerEntry& peer = entry_of(*request.peer);
  if (peer.link == nullptr) [[unlikely]] {
    if (request.has_no_completion() && std::exchange(peer.owes_error, false) &&
        !peer.drops_injects()) {
      protocols_.completions.discard(request);
      return refuse(peer, peer.last_obstacle);
    }
    peer_events_.revive_if_due(peer);
    associations_.connect(peer);
    if (peer.failure) peer_events_.sent_in_vain(peer);
  }
  // A sender that only injects never reads a queue, so it would never see its credit come back.
  if (request.kind() == proto::Kind::message && (request.flags & FI_INJECT) != 0) {
    const auto cost = proto::CreditCost::of_eager(request.data.size());
    for (unsigned polls = 0;
         polls < kPollsForCredit && peer.is_ready() && !peer.flow.is_waiting() &&
         !(peer.flow.has_envelopes(cost) && peer.flow.has_payload(cost));
         ++polls)
      progress();
  }
  int result = protocols_.tx.submit(request);
  if (result == -FI_EAGAIN) [[unlikely]] {
    peer.got_eagain = !peer.is_ready();
    if (const Error error = peer_events_.take_lasting_shortage(peer)) result = -error.code();
  } else if (result != 0) [[unlikely]] {
    refuse(peer, peer.failure);
  }
  // Some callers retry without reading a completion queue. And sends that FI_MORE has held back
  // must not wait for a call that has failed.
  if (result != 0) [[unlikely]]
    progress();
  wake_if_needed();
  return result;
}

// The caller may abort on this error, so write any line that the progress thread has deferred.
int Worker::refuse(PeerEntry& peer, const Error& cause) noexcept {
  peers_.note_failure(peer, cause);
  log::write_deferred();
  return -cause.code();
}

void Worker::reconnect(PeerEntry& peer) noexcept {
  if (peer_events_.revive_if_due(peer)) associations_.connect(peer);
}

void Worker::cancel(void* context) {
  protocols_.cancellations.cancel(context);
  // The application may have left a tight loop, and a server's cancellation goes by the clock.
  set_tight_loop(false);
  wake_if_needed();
}

int Worker::call_lacked_memory() noexcept {
  ++protocols_.stats.shortage_retries;
  if (!call_shortage_.note_failure(protocols_.clock.coarse_now())) return -FI_EAGAIN;
  call_shortage_.reset();
  log::tell_user(lasting_shortage(Error(FI_ENOMEM)).what());
  return -FI_ENOMEM;
}

void Worker::lacked_memory() noexcept { peer_events_.lacked_memory(); }

unsigned Worker::poll_others() noexcept {
  unsigned work = 0;
  // A poll may add to the list.
  for (size_t i = 0; i < others_.size(); ++i) work += others_[i]->poll();  // NOLINT(*-loop-convert)
  return work;
}

unsigned Worker::flush() noexcept {
  unsigned work = 0;
  if (!protocols_.flush(work, has_sleepers_)) lacked_memory();
  return work;
}

bool Worker::progress() noexcept {
  unsigned work = 0;
  protocols_.quick_polls = {};
  if (shm_ != nullptr) [[likely]]
    work = shm_->poll(*this, idle_polls_ != 0);
  if (!others_.empty()) work += poll_others();
  if (protocols_.has_busy_peers()) work += flush();
  if (work != 0) {
    idle_polls_ = 0;
    if ((count_up(busy_polls_) & busy_clock_mask_) == 0) housekeep();
    wake_if_needed();
    return true;
  }
  // The first idle poll after work reads the clock too, since the application may have computed in
  // between.
  if ((++idle_polls_ & clock_mask_) > 1) return false;
  if (wait_meter_.is_on()) [[unlikely]]
    measure_wait();
  if (idle_polls_ % kIdlePollsPerStallCheck == 0 || protocols_.clock.coarse_now() != last_polled())
      [[unlikely]]
    housekeep();
  return false;
}

void Worker::start_wait_meter() noexcept {
  wait_meter_.start();
  clock_mask_ &= kMeteredPollsPerClockRead - 1;
}

void Worker::measure_wait() noexcept {
  if (protocols_.poller == Poller::application)
    wait_meter_.sample({idle_polls_, busy_polls_.load(std::memory_order_relaxed)});
}

void Worker::set_tight_loop(bool is_tight) noexcept {
  const unsigned polls = wait_meter_.is_on() ? kMeteredPollsPerClockRead : kTightPollsPerClockRead;
  clock_mask_ = is_tight ? polls - 1 : 0;
  busy_clock_mask_ = is_tight ? kBusyPollsPerClockRead - 1 : 0;
}

void Worker::housekeep() noexcept {
  count_up(housekeepings_);
  if (wait_meter_.is_asleep()) measure_wait();
  protocols_.nudges.look_if_due();
  if (protocols_.rendezvous.may_steal()) protocols_.rendezvous.steal_stalled();
  protocols_.completions.retry();
  const Nanos time = protocols_.clock.coarse_now();
  const Nanos gap = time - last_polled();
  last_tick_.store(time, std::memory_order_relaxed);
  const bool ticked = gap != 0;
  if (protocols_.poller != Poller::async_progress) last_seen_at_work_ = time;
  if (protocols_.poller == Poller::application) last_called_ = time;
  if (ticked) protocols_.rx.note_time(time, last_seen_at_work_);
  // Housekeeping twice within a tick means a tight loop, in which a few polls more or less take no
  // time. The loop has ended if a tick was missed. A cancellation must not depend on such a loop
  // going on.
  if (!ticked && !protocols_.cancellations.needs_ticks()) set_tight_loop(true);
  if (gap > kLongestTick) set_tight_loop(false);
  // An urgent event is serviced at once, since some kinds cannot fire again until it has been
  // taken.
  if (ticked || has_urgent_event() || (idle_polls_ != 0 && idle_polls_ % kIdlePollsPerService == 0))
    handle_events();
  if (!ticked) return;
  log::write_deferred();
  if (Crowding& crowding = protocols_.nudges.crowding;
      crowding.is_due(time) && !protocols_.is_in_background() && !protocols_.clock.is_simulated())
    crowding.judge(time, Crowding::Usage::of_this_thread());
  for (const TransportSlot& slot : transports_)
    if (slot.transport) slot.transport->tick();
  protocols_.cancellations.tick();
  peers_.destroy_newly_unused();
  associations_.tick(time, peers_.size());
  std::erase_if(others_, [](const Transport* transport) { return !transport->needs_polls(); });
  check_shortage(time);
  if (time < next_trim_) return;
  next_trim_ = time + kTrimInterval;
  protocols_.rx.trim();
  protocols_.completions.trim();
  associations_.pool.trim();
}

void Worker::handle_events() noexcept {
  // First, so that an urgent event which comes from here on is not forgotten.
  if (has_urgent_event()) has_urgent_event_.store(false);
  if (!events_.has_readable()) return;
  is_armed_ = false;
  if (timer_) timer_->set(0);
  for (const TransportSlot& slot : transports_)
    if (slot.transport) slot.transport->handle_events();
  if (link_events_.inspector != nullptr) link_events_.inspector->handle_events();
  // We may have taken the wake-up that was meant for another thread.
  wake_sleepers();
}

// No message is lost by a shortage that lasts, but the operations that it holds up are failed,
// since they would otherwise wait without a word.
void Worker::check_shortage(Nanos time) noexcept {
  if (protocols_.completions.has_unreported()) lacked_memory();
  const Error cause = std::exchange(peer_events_.shortage, {});
  was_short_ = static_cast<bool>(cause);
  if (!was_short_) return progress_shortage_.reset();
  ++protocols_.stats.shortage_retries;
  if (!progress_shortage_.note_failure(time)) return;
  progress_shortage_.reset();

  const Error error = lasting_shortage(cause);
  log::tell_user(error.what());
  // Without memory any peer's packets may be held up, and otherwise only a new peer's.
  using Filter = bool (*)(const proto::Peer*);
  const Filter any = [](const proto::Peer*) { return true; };
  const Filter unheard = [](const proto::Peer* source) {
    return source == nullptr || (!source->failure && !(source->link && source->link->is_receiving));
  };
  protocols_.rx.fail_receives_if(cause.code() == FI_ENOMEM ? any : unheard, error);
}

bool Worker::revoke(const memory::Region& region, bool insists) noexcept {
  protocols_.rma.forget(region);
  const bool is_clear = protocols_.rendezvous.revoke(region, insists);
  wake_if_needed();
  return is_clear;
}

void Worker::end_links_that_hold(memory::Desc desc) noexcept {
  for (PeerEntry& peer : peers_.all())
    if (peer.link != nullptr && peer.link->direct->uses_region(desc))
      peer.link->cut({FI_ETIMEDOUT, "a region was closed under a transfer that names it"});
}

int Worker::wait_fd() {
  if (!timer_) {
    Timer timer;
    events_.add(timer.fd());
    timer_ = std::move(timer);
  }
  return events_.fd();
}

bool Worker::prepare_to_sleep() noexcept {
  handle_events();
  // From here on, whatever consumes a wake-up or finds work clears `has_sleepers_` again.
  has_sleepers_ = true;
  if (!arm_wakeups() || !has_sleepers_) return false;
  // The timer is set even with no peers, since another thread may add one.
  timer_->set(longest_sleep(needs_ticks()));
  is_timer_short_ = false;
  if (wait_meter_.is_on() && protocols_.poller == Poller::application) {
    wait_meter_.note_sleep();
    // The poll that ends the sleep must be measured, though it finds work.
    busy_clock_mask_ = 0;
  }
  return true;
}

// Returns false if there is work to do first.
bool Worker::arm_wakeups() noexcept {
  is_armed_ = true;
  clock_mask_ = 0;
  for (const TransportSlot& slot : transports_)
    if (slot.transport) slot.transport->request_wakeups();
  const bool may_steal = protocols_.rendezvous.may_steal();
  if (may_steal) protocols_.rendezvous.steal_stalled();
  bool is_idle = !progress() && !may_steal;
  if (protocols_.nudges.awaits_any()) protocols_.nudges.look(true);
  for (const TransportSlot& slot : transports_)
    if (slot.transport && !slot.transport->can_sleep()) is_idle = false;
  return is_idle && is_armed_;
}

Nanos Worker::longest_sleep(bool wants_ticks) const noexcept {
  const Nanos longest = wants_ticks ? kSleeperTick : associations_.time_to_next_check();
  return std::min(longest, protocols_.nudges.time_to_look().value_or(longest));
}

bool Worker::needs_ticks() const noexcept {
  return protocols_.flow.needs_ticks() || has_timed_work();
}

bool Worker::has_timed_work() const noexcept {
  return peer_events_.shortage || was_short_ || associations_.needs_ticks() ||
         protocols_.completions.has_unreported() || protocols_.cancellations.needs_ticks() ||
         std::ranges::any_of(transports_, [](const TransportSlot& slot) {
           return slot.transport && slot.transport->needs_ticks();
         });
}

void Worker::wake_sleepers() noexcept {
  if (!std::exchange(has_sleepers_, false)) return;
  for (proto::Wakeup* wakeup : wakeups) {
    const std::lock_guard guard(wakeup->lock);
    wakeup->signal();
  }
}

void Worker::wake_for_backlog() noexcept {
  if (protocols_.has_busy_peers() || protocols_.rendezvous.may_steal() || needs_ticks() ||
      has_packets())
    return wake_sleepers();
  // Wake the sleeper in time to nudge the peer. The peer's answer will usually wake it first.
  if (protocols_.nudges.has_news() && !std::exchange(is_timer_short_, true))
    timer_->set(LinkCaps().nudge_patience);
}

}  // namespace keel::core
