#include "proto/cancellations.h"

#include "association/associations.h"
#include "proto/protocols.h"

namespace keel::proto {
namespace {

// A peer that computes is woken long before this.
constexpr Nanos kSilencePatience = kSecond;
// In a longer gap between two steps we were not polling, so the excess does not count.
constexpr Nanos kLongestStep = 100 * kMillisecond;

// The silence after which a link is cut to get a buffer back. The peer's device may be reading the
// buffer with no sign to us, so the time to read it at 100 MB/s is added.
Nanos last_patience(const Request& request) {
  return 3 * kSecond + 10 * static_cast<Nanos>(request.entry.len);
}

// The limit for a peer that sends and never reads, and so is not silent. It allows for 1 MB/s.
Nanos longest_wait(const Request& request) {
  return 4 * kSecond + kMicrosecond * static_cast<Nanos>(request.entry.len);
}

uint64_t progress_of(const Peer& peer) {
  return peer.link != nullptr ? peer.link->activity().progress : 0;
}

void abandon(Cancellation& cancellation) {
  cancellation.is_abandoned = true;
  cancellation.request.extras().failure =
      Error(FI_ETIMEDOUT, "given up while the peer was silent, so it may yet take effect there");
}

bool can_be_cancelled(Request& request) {
  return request.state != RequestState::released && request.state != RequestState::unreported &&
         request.entry.flags != 0 &&
         (!request.has_no_completion() || (request.flags & Eager::kNeedsRequest) != 0);
}

}  // namespace

// The posted receives that are not tracked yet are the newest.
void Cancellations::update_index() noexcept {
  for (const bool tagged : {false, true}) {
    auto& posted = protocols_.rx.queues(tagged).posted.all();
    auto each = posted.end();
    while (each != posted.begin() && !static_cast<Request&>(*std::prev(each)).is_tracked()) --each;
    for (; each != posted.end(); ++each)
      index_.insert(static_cast<Request&>(*each).begin_tracking());
  }
  unindexed_.clear_and_dispose([this](Tracking* each) { index_.insert(*each); });
}

void Cancellations::cancel(void* context) {
  update_index();
  for (bool has_found = false;;) {
    const auto tracking = index_.lower_bound(context);
    if (tracking == index_.end() || tracking->context != context) return;
    Request& request = tracking->request;
    const bool is_part = request.has_extras() && request.extras().buffer != nullptr;
    const bool is_last = !is_part && (request.flags & FI_MULTI_RECV) == 0;
    if (has_found && !is_part) return;
    if (request.state == RequestState::posted) {
      index_.erase(tracking);
      protocols_.rx.fail(request, {FI_ECANCELED, "the receive was cancelled"});
    } else if (can_be_cancelled(request)) {
      auto& cancellation = request.extras().cancellation;
      cancellation = std::make_unique<Cancellation>(
          Cancellation{request, progress_of(*request.peer), protocols_.clock.coarse_now()});
      index_.erase(tracking);
      all_.push_back(*cancellation);
      step(*cancellation);
    } else {
      index_.erase(tracking);
      continue;
    }
    if (is_last) return;
    has_found = true;
  }
}

// A step may end the requests of others too.
void Cancellations::tick() noexcept {
  List<Cancellation> turn;
  turn.swap(all_);
  while (!turn.empty()) {
    Cancellation& cancellation = turn.front();
    move_to(all_, cancellation);
    step(cancellation);
  }
}

LetGo Cancellations::let_go(Request& request) noexcept {
  if (request.has_rendezvous()) return Rendezvous::let_go(request.rendezvous());
  if (request.state == RequestState::awaiting_device)
    return request.peer->one_sided.is_cut_off() ? LetGo::done : LetGo::later;
  if (request.state == RequestState::assembling) request.data = {};
  if (request.state != RequestState::queued && request.state != RequestState::awaiting_credit)
    return LetGo::done;
  // The stream cannot go on without the rest of this message.
  try {
    request.copy_operands();
    return LetGo::done;
  } catch (const std::bad_alloc&) {
    return LetGo::never;
  }
}

void Cancellations::step(Cancellation& cancellation) noexcept {
  Request& request = cancellation.request;
  Peer& peer = *request.peer;
  // The request has its outcome, and waits only to report it or to tell the peer.
  if (request.state == RequestState::unreported ||
      (request.has_rendezvous() && request.rendezvous().outcome))
    return cancellation.hook.unlink();
  if (protocols_.tx.withdraw(request)) return;
  if (!cancellation.has_told &&
      (!request.has_rendezvous() || protocols_.rendezvous.ask_to_drop(request.rendezvous()))) {
    cancellation.has_told = true;
    cancellation.silence = 0;
  }
  if (protocols_.is_server) abandon_if_overdue(cancellation);
  if (cancellation.has_told && (!protocols_.is_server || request.entry.flags == 0))
    cancellation.hook.unlink();
  // This comes last, since a `connect` that fails ends the request.
  if (!cancellation.has_told && peer.link == nullptr) peer.owner->connect(peer);
}

void Cancellations::abandon_if_overdue(Cancellation& cancellation) noexcept {
  Request& request = cancellation.request;
  Peer& peer = *request.peer;
  const Nanos time = protocols_.clock.coarse_now();
  const Nanos passed = std::min(time - std::exchange(cancellation.stepped_at, time), kLongestStep);
  cancellation.age += passed;
  cancellation.silence += passed;
  if (const uint64_t progress = progress_of(peer);
      std::exchange(cancellation.progress, progress) != progress && peer.link != nullptr)
    cancellation.silence = 0;
  const bool is_overdue = cancellation.age >= longest_wait(request);
  if (!cancellation.is_abandoned && (cancellation.silence >= kSilencePatience || is_overdue)) {
    const LetGo outcome = let_go(request);
    if (outcome == LetGo::done) {
      abandon(cancellation);
      if (request.has_rendezvous()) protocols_.rendezvous.abandon(request.rendezvous());
    } else if (outcome == LetGo::never && peer.link != nullptr &&
               (cancellation.silence >= last_patience(request) || is_overdue)) {
      peer.link->cut({FI_ECONNABORTED,
                      "the link was ended for a cancelled transfer, since the peer did not answer "
                      "and could still reach its buffer"});
    }
  }
  if (cancellation.is_abandoned) protocols_.completions.report_early(request);
}

}  // namespace keel::proto
