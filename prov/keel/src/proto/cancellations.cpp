#include "proto/cancellations.h"

#include "proto/protocols.h"

namespace keel::proto {
namespace {

// A peer that computes is woken long before this.
constexpr Nanos kSilencePatience = kSecond;
// A longer gap between two steps was our own absence.
constexpr Nanos kLongestStep = 100 * kMillisecond;

// Before a link is ended for a buffer. The peer's device may be reading that with no sign to us, so
// it also gets the time that this takes at 100 MB/s.
Nanos last_patience(const Request& request) {
  return 3 * kSecond + 10 * static_cast<Nanos>(request.entry.len);
}

// For a peer that sends and never reads, and so is not silent. It allows for 1 MB/s.
Nanos longest_wait(const Request& request) {
  return 4 * kSecond + kMicrosecond * static_cast<Nanos>(request.entry.len);
}

uint64_t progress_of(const Peer& peer) { return peer.link != nullptr ? peer.link->progress() : 0; }

void abandon(Cancellation& cancellation) {
  cancellation.is_abandoned = true;
  cancellation.request.extras().failure =
      Error(FI_ECANCELED, "cancelled while the peer was silent, so it may yet take effect there");
}

}  // namespace

Request* Cancellations::find(Peer& peer, void* context, bool only_parts) const {
  Request* found = nullptr;
  const auto consider = [&](Request& request) {
    if (found != nullptr || request.entry.op_context != context || request.entry.flags == 0 ||
        (request.is_silent() && (request.flags & Eager::kNeedsRequest) == 0) ||
        request.is_cancelled())
      return;
    if (!only_parts || (request.has_extras() && request.extras().buffer != nullptr))
      found = &request;
  };
  peer.each_request(consider);
  protocols_.linger.each_request(peer, consider);
  return found;
}

void Cancellations::begin(Peer& peer, void* context, bool& has_found) {
  while (Request* request = find(peer, context, has_found)) {
    auto& cancellation = request->extras().cancellation;
    cancellation = std::make_unique<Cancellation>(
        Cancellation{*request, progress_of(peer), protocols_.clock.coarse_now()});
    has_found = true;
    all_.push_back(*cancellation);
    step(*cancellation);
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
  if (request.state == RequestState::awaiting_device) return LetGo::later;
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
  // It has its outcome, and waits only to tell it.
  if (request.state == RequestState::unreported ||
      (request.has_rendezvous() && request.rendezvous().outcome))
    return cancellation.hook.unlink();
  if (protocols_.tx.withdraw(request)) return;

  const Nanos time = protocols_.clock.coarse_now();
  const Nanos passed = std::min(time - std::exchange(cancellation.stepped_at, time), kLongestStep);
  cancellation.age += passed;
  cancellation.silence += passed;
  if (const uint64_t progress = progress_of(peer);
      std::exchange(cancellation.progress, progress) != progress && peer.link != nullptr)
    cancellation.silence = 0;
  if (!cancellation.has_told &&
      (!request.has_rendezvous() || protocols_.rendezvous.ask_to_drop(request.rendezvous()))) {
    cancellation.has_told = true;
    cancellation.silence = 0;
  }

  const bool is_overdue = cancellation.age >= longest_wait(request);
  if (!cancellation.is_abandoned && (cancellation.silence >= kSilencePatience || is_overdue)) {
    const LetGo outcome = let_go(request);
    if (outcome == LetGo::done) {
      abandon(cancellation);
      if (request.has_rendezvous()) protocols_.rendezvous.abandon(request.rendezvous());
    } else if (outcome == LetGo::never && peer.link != nullptr &&
               (cancellation.silence >= last_patience(request) || is_overdue)) {
      peer.link->abort(
          {FI_ECONNABORTED,
           "the link was ended for a cancelled transfer, since the peer did not answer "
           "and could still reach its buffer"});
    }
  }
  if (cancellation.is_abandoned) protocols_.completions.report_early(request);
  if (request.entry.flags == 0 && cancellation.has_told) cancellation.hook.unlink();
  // Last, since a call that fails ends the request.
  if (!cancellation.has_told && peer.link == nullptr) protocols_.links->link_needed(peer);
}

}  // namespace keel::proto
