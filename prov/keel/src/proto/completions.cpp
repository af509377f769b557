#include "proto/completions.h"

#include "proto/peer.h"

namespace keel::proto {

void Completions::detach() noexcept {
  transmit_queue = receive_queue = nullptr;
  std::fill(std::begin(counters_), std::end(counters_), nullptr);
  retry();
}

inline bool Completions::push(const fi_cq_tagged_entry& entry, Peer* peer, const Error* failure,
                              size_t overflow) noexcept {
  const bool transmits = (entry.flags & kTransmitSide) != 0;
  CompletionQueue* queue = transmits ? transmit_queue : receive_queue;
  if (queue == nullptr) return true;
  const fi_addr_t source =
      reports_source && !transmits && peer != nullptr ? names_.index_of(*peer) : FI_ADDR_NOTAVAIL;
  return failure == nullptr
             ? queue->push(entry, source)
             : queue->push_failure(entry, source, {with_name(*failure, peer), overflow});
}

Error Completions::with_name(const Error& cause, Peer* peer) const noexcept {
  try {
    if (peer != nullptr) return {cause.code(), names_.describe(*peer) + ": " + cause.what()};
  } catch (const std::bad_alloc&) {
    // The cause matters more than the name.
  }
  return cause;
}

// Returns false, having done nothing, if the queue has no room.
inline bool Completions::report(Request& request) noexcept {
  const uint64_t flags = request.entry.flags;
  if (flags == 0) return true;
  if (request.has_extras()) [[unlikely]]
    return report_with_extras(request);
  if ((request.flags & FI_COMPLETION) != 0 && !push(request.entry, request.peer, nullptr, 0))
    return false;
  if ((flags & kDirections) != 0) count(flags, true);
  request.entry.flags = 0;
  return true;
}

bool Completions::report_with_extras(Request& request) noexcept {
  fi_cq_tagged_entry entry = request.entry;
  std::optional<Error>& failure = request.extras().failure;
  if (failure && request.is_cancelled() && failure->code() == FI_ECONNABORTED)
    failure = Error(FI_ETIMEDOUT, "given up by ending the link, so it may have taken effect");
  if (failure && (failure->code() == FI_ECANCELED || failure->code() == FI_ETIMEDOUT))
    entry.len = 0;
  // The last message in a released FI_MULTI_RECV buffer gives it back to the application.
  Request* buffer = request.extras().buffer;
  const bool frees_buffer =
      buffer != nullptr && buffer->state == RequestState::released && buffer->parts == 1;
  if (frees_buffer) entry.flags |= FI_MULTI_RECV;

  if (failure) {
    if (request.peer != nullptr) names_.note_failure(*request.peer, *failure);
    const size_t overflow = failure->code() == FI_ETRUNC ? request.overflow : 0;
    if (!push(entry, request.peer, &*failure, overflow)) return false;
  } else if ((request.flags & FI_COMPLETION) != 0 || frees_buffer) {
    if (!push(entry, request.peer, nullptr, 0)) return false;
  }
  count(entry.flags, !failure);
  request.entry.flags = 0;
  if (buffer != nullptr) --buffer->parts;
  if (frees_buffer) discard(*buffer);
  return true;
}

void Completions::report_early(Request& request) noexcept {
  if (!has_unreported()) report(request);
}

void Completions::complete(Request& request) noexcept {
  if (!has_unreported() && report(request)) [[likely]]
    return discard(request);
  postpone(request);
}

void Completions::fail(Request& request, const Error& cause) noexcept {
  request.extras().failure = cause;
  complete(request);
}

void Completions::complete_receive_slowly(Request& receive, fi_cq_tagged_entry entry,
                                          Peer& peer) noexcept {
  receive.entry = entry;
  receive.peer = &peer;
  complete(receive);
}

void Completions::postpone(Request& request) noexcept {
  if (request.peer != nullptr) ++request.peer->references;
  enqueue(unreported_, request, RequestState::unreported);
  has_backlog_ = true;
}

void Completions::hold(const fi_cq_tagged_entry& entry, Peer* peer) noexcept {
  KEEL_ASSERT(!has_unreported());
  Request& request = spare_.emplace();
  request.flags = FI_COMPLETION;
  request.entry = entry;
  request.peer = peer;
  postpone(request);
}

void Completions::report_access_with_data(const fi_cq_tagged_entry& entry, Peer& peer) noexcept {
  push(entry, &peer, nullptr, 0) ? count(entry.flags, true) : hold(entry, &peer);
}

void Completions::report_uncounted(const fi_cq_tagged_entry& entry, Peer* peer,
                                   const Error& failure) {
  if (failure && peer != nullptr) names_.note_failure(*peer, failure);
  if (!push(entry, peer, failure ? &failure : nullptr, 0)) throw std::bad_alloc();
}

void Completions::retry() noexcept {
  while (has_unreported() && report(unreported_.front())) {
    Request& request = unreported_.front();
    if (request.peer != nullptr) --request.peer->references;
    if (spare_ && &request == &*spare_) {
      spare_.reset();
    } else {
      discard(request);
    }
    has_backlog_ = !unreported_.empty();
  }
}

void Completions::trim() noexcept {
  for (CompletionQueue* queue : {transmit_queue, receive_queue})
    if (queue != nullptr) queue->trim();
}

}  // namespace keel::proto
