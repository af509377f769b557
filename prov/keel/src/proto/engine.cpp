// Progress, sleep and closing. connections.cpp has the choice of paths.
#include "proto/engine.h"

#include "base/log.h"
#include "base/threads.h"

namespace keel::proto {
namespace {

// In polls. Descriptors cost a system call, so they are read once per clock tick, or sooner
// while nothing else is happening.
constexpr unsigned kBusyPollsPerClockRead = 128;
constexpr unsigned kIdlePollsPerStallCheck = 64;
constexpr unsigned kIdlePollsPerService = 1024;
// Enough to take a first hello and then drain a full ring.
constexpr unsigned kPollsForCredit = 4;

constexpr Nanos kCheckInterval = 200 * kMillisecond;
constexpr Nanos kSleeperTick = 2 * kMillisecond;
constexpr Nanos kRevokePatience = 2 * kSecond;
// The peer may be computing, but it may also be waiting for us to finish closing.
constexpr Nanos kLingerPatience = 60 * kSecond;

}  // namespace

Engine::Engine(Resources& resources, const Options& options)
    : resources_(resources),
      auth_key_(options.auth_key),
      self_(Address::of_new_endpoint()),
      protocols_(resources, options.queue_limit, options.orders_rma),
      context_{resources.settings, self_, auth_key_, resources.stats, events_, *this},
      shm_(context_) {
  listen(options.service);
}

Engine::~Engine() {
  if (verbs_) verbs_->halt();
  protocols_.clear();
}

void Engine::close(const std::vector<Engine*>& siblings) noexcept {
  alarms.clear();
  protocols_.reporter.detach();
  try {
    linger(siblings);
  } catch (const std::exception&) {
    // Out of memory: what is left is lost, as when the time runs out.
  }
}

void Engine::linger(const std::vector<Engine*>& siblings) {
  // Receive buffers are the application's again, so nothing more is matched to them.
  protocols_.inbox.drop_receives();
  for (Peer& peer : protocols_.peers.all())
    if (peer.channel) protocols_.transfers.bequeath(peer);
  const auto unsent = [this] {
    size_t packets = 0;
    for (Peer& peer : protocols_.peers.all())
      if (peer.channel && peer.channel.link().state != Link::State::closing)
        packets += peer.held.size() + (peer.channel.settle() ? 0 : 1);
    return packets;
  };
  size_t least = SIZE_MAX;
  Nanos deadline = 0;
  Backoff backoff;
  for (size_t left = unsent(); left != 0; left = unsent()) {
    if (left < least) deadline = now() + kLingerPatience;
    least = std::min(least, left);
    if (now() > deadline)
      return log::warn("closing an endpoint, and dropping what a peer has not taken in 60 s");
    for (Engine* sibling : siblings) sibling->progress();
    if (!progress()) backoff.pause();
  }
}

[[gnu::flatten]] int Engine::send_any(Peer& peer, const Message& message) {
  if (!protocols_.outbox.send_at_once(peer, message))
    return submit(peer, protocols_.outbox.prepare(message));
  rouse_if_needed();
  return 0;
}

[[gnu::noinline]] int Engine::submit(Peer& peer, Operation& operation) {
  if (!peer.channel) [[unlikely]]
    connect(peer);
  // A sender that only injects never reads a queue, so it would never see its credit come back.
  const bool injects = operation.kind() == Kind::message && (operation.flags & FI_INJECT) != 0;
  for (unsigned polls = 0;
       injects && polls < kPollsForCredit && credit_cost(operation.data.size()) > peer.credit;
       ++polls)
    progress();
  const int result = protocols_.outbox.submit(peer, operation);
  // Some callers retry without reading a completion queue.
  if (result == -FI_EAGAIN) progress();
  rouse_if_needed();
  return result;
}

inline void Engine::on_packet(Link& link, const Packet& packet) {
  Peer& peer = *static_cast<Peer*>(link.owner);
  try {
    protocols_.dispatch(peer, packet);
  } catch (const std::bad_alloc&) {
    out_of_memory(peer);
  }
}

void Engine::out_of_memory(Peer& peer) { peer.channel.abort({FI_ENOMEM, "out of memory"}); }

unsigned Engine::poll_verbs() {
  return verbs_->poll([this](Link& link, const Packet& packet) { on_packet(link, packet); });
}

bool Engine::progress() {
  const auto handler = [this](Link& link, const Packet& packet) { on_packet(link, packet); };
  unsigned work = shm_.poll(handler, idle_polls_ != 0);
  if (verbs_) work += poll_verbs();
  work += protocols_.flush();
  if (work != 0) {
    idle_polls_ = 0;
    if (++busy_polls_ % kBusyPollsPerClockRead == 0) attend();
    rouse_if_needed();
    return true;
  }
  if (++idle_polls_ % kIdlePollsPerStallCheck == 0 || coarse_now() != last_tick_) [[unlikely]]
    attend();
  return false;
}

void Engine::attend() {
  if (protocols_.transfers.is_pulling()) protocols_.transfers.take_over_stalled();
  const Nanos time = coarse_now();
  const bool ticked = std::exchange(last_tick_, time) != time;
  if (ticked || (idle_polls_ != 0 && idle_polls_ % kIdlePollsPerService == 0)) service();
  if (!ticked) return;
  shm_.tick();
  if (verbs_) verbs_->tick();
  if (time >= next_check_) check_peers(time);
}

void Engine::service() {
  if (!events_.wait(0)) return;
  if (timer_) timer_->set(0);
  shm_.service();
  if (verbs_) verbs_->service();
  // We may have taken the wake-up that was meant for another thread.
  rouse();
}

void Engine::check_peers(Nanos time) {
  next_check_ = time + kCheckInterval;
  auto& peers = protocols_.peers.all();
  for (auto each = peers.begin(); each != peers.end();) {
    Peer& peer = *each++;
    const bool awaited_long =
        std::exchange(peer.awaited_before, peer.is_awaited()) && peer.is_awaited();
    if (peer.channel && peer.channel.is_local()) {
      shm_.probe(peer.channel.local(), time);
    } else if (peer.channel) {
      if (awaited_long) verbs_->probe(peer.channel.remote(), time);
    } else if (peer.queued_count != 0 || (awaited_long && peer.address.id != 0)) {
      // Only a link can tell a receive that the peer it names has died.
      connect(peer);
    } else {
      protocols_.peers.destroy_if_unused(peer);
    }
  }
}

void Engine::revoke(const memory::Region& region) {
  const Nanos deadline = now() + kRevokePatience;
  for (Backoff backoff;; backoff.pause()) {
    bool clear = true;
    for (Peer& peer : protocols_.peers.all()) {
      if (protocols_.transfers.revoke(peer, region)) continue;
      clear = false;
      if (now() > deadline)
        peer.channel.abort({FI_ETIMEDOUT, "a region was closed under a stalled transfer"});
    }
    if (clear) return rouse_if_needed();
    progress();
  }
}

int Engine::wait_fd() {
  if (!timer_) events_.add(timer_.emplace().fd());
  return events_.fd();
}

bool Engine::prepare_to_sleep() {
  service();
  // From here on, whatever consumes a wake-up or finds work clears this again.
  has_sleepers_ = true;
  shm_.request_wakeups();
  if (verbs_) verbs_->request_wakeups();
  // Even with no peers, since another thread may add one. The system call also gives a packet
  // that raced with the requests time to become visible.
  timer_->set(needs_ticks() ? kSleeperTick : kCheckInterval);
  const bool pulling = protocols_.transfers.is_pulling();
  if (pulling) protocols_.transfers.take_over_stalled();
  const bool needed_ticks = needs_ticks();
  return !progress() && shm_.can_sleep() && !pulling && has_sleepers_ &&
         needed_ticks == needs_ticks();
}

bool Engine::needs_ticks() const { return shm_.needs_ticks() || (verbs_ && verbs_->needs_ticks()); }

void Engine::rouse() {
  if (!std::exchange(has_sleepers_, false)) return;
  for (Alarm* alarm : alarms) alarm->ring();
}

void Engine::rouse_for_backlog() {
  if (!protocols_.courier.busy.empty() || protocols_.transfers.is_pulling() || needs_ticks() ||
      shm_.has_packets())
    rouse();
}

void Engine::direct_finished(void* transfer) {
  protocols_.transfers.direct_finished(*static_cast<Transfer*>(transfer));
}

}  // namespace keel::proto
