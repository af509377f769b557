#include "proto/completions.h"

#include "proto/peer.h"

namespace keel::proto {

void Completions::detach() noexcept {
  transmit_queue = receive_queue = nullptr;
  std::fill(std::begin(counters_), std::end(counters_), nullptr);
  retry();
}

bool Completions::push(const fi_cq_tagged_entry& entry, Peer* peer, const Error* failure,
                       size_t overflow) noexcept {
  const bool transmits = (entry.flags & kTransmitSide) != 0;
  CompletionQueue* queue = transmits ? transmit_queue : receive_queue;
  if (queue == nullptr) return true;
  const fi_addr_t source =
      reports_source && !transmits && peer != nullptr ? names_.index_of(*peer) : FI_ADDR_NOTAVAIL;
  if (failure == nullptr) [[likely]]
    return queue->push(entry, source);
  Error named = *failure;
  try {
    if (peer != nullptr) named = {named.code(), names_.describe(*peer) + ": " + named.what()};
  } catch (const std::bad_alloc&) {
    // The cause matters more than the name.
  }
  return queue->push_failure(entry, source, {std::move(named), overflow});
}

// Returns false, having done nothing, if the queue has no room.
bool Completions::report(Request& request) noexcept {
  fi_cq_tagged_entry entry = request.entry;
  if (entry.flags == 0) return true;
  // The last message in a released FI_MULTI_RECV buffer gives it back to the application.
  Request* buffer = request.buffer;
  const bool frees_buffer =
      buffer != nullptr && buffer->state == RequestState::released && buffer->parts == 1;
  if (frees_buffer) entry.flags |= FI_MULTI_RECV;

  const bool failed = request.failure.has_value();
  if (failed) {
    const size_t overflow = request.failure->code() == FI_ETRUNC ? request.overflow : 0;
    if (!push(entry, request.peer, &*request.failure, overflow)) return false;
  } else if ((request.flags & FI_COMPLETION) != 0 || (entry.flags & FI_MULTI_RECV) != 0) {
    if (!push(entry, request.peer, nullptr, 0)) return false;
  }
  if ((entry.flags & kDirections) != 0) count(entry.flags, !failed);
  request.entry.flags = 0;
  if (buffer != nullptr) --buffer->parts;
  if (frees_buffer) discard(*buffer);
  return true;
}

void Completions::report_early(Request& request) noexcept {
  if (!has_backlog()) report(request);
}

void Completions::complete(Request& request) noexcept {
  if (!has_backlog() && report(request)) [[likely]]
    return discard(request);
  postpone(request);
}

void Completions::fail(Request& request, const Error& cause) noexcept {
  request.failure = cause;
  complete(request);
}

void Completions::complete_receive_slowly(Request& receive, fi_cq_tagged_entry entry,
                                          Peer& peer) noexcept {
  receive.entry = entry;
  receive.peer = &peer;
  complete(receive);
}

void Completions::postpone(Request& request) noexcept {
  if (request.peer != nullptr) ++request.peer->holds;
  enqueue(unreported_, request, RequestState::unreported);
}

void Completions::hold(const fi_cq_tagged_entry& entry, Peer* peer) noexcept {
  KEEL_ASSERT(!has_backlog());
  Request& request = spare_.emplace();
  request.flags = FI_COMPLETION;
  request.entry = entry;
  request.peer = peer;
  postpone(request);
}

void Completions::report_access(const fi_cq_tagged_entry& entry, Peer& peer) noexcept {
  if ((entry.flags & FI_REMOTE_CQ_DATA) != 0 && !push(entry, &peer, nullptr, 0))
    return hold(entry, &peer);
  count(entry.flags, true);
}

void Completions::announce(const fi_cq_tagged_entry& entry, Peer* peer, const Error& failure) {
  if (!push(entry, peer, failure ? &failure : nullptr, 0)) throw std::bad_alloc();
}

void Completions::retry() noexcept {
  while (has_backlog() && report(unreported_.front())) {
    Request& request = unreported_.front();
    if (request.peer != nullptr) --request.peer->holds;
    spare_&&& request == &*spare_ ? spare_.reset() : discard(request);
  }
}

void Completions::trim() noexcept {
  for (CompletionQueue* queue : {transmit_queue, receive_queue})
    if (queue != nullptr) queue->trim();
}

}  // namespace keel::proto
