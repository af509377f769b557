// Starts the application's sends, RMA and atomics, in order for each peer, and queues what has to
// wait. RMA passes messages that wait for credit, unless a fence or a requested order forbids it.
#pragma once

#include "proto/request.h"

namespace keel::proto {

class Protocols;

struct SendCall {
  IoList data;
  uint64_t tag;
  uint64_t cq_data;
  void* context;
  // The FI_* flags of the call, with FI_TAGGED or FI_MSG.
  uint64_t flags;
  memory::Desc desc = memory::Desc::none;
};

// What came of an attempt to start an operation. Once started, the request may be gone.
enum class Attempt { started, no_room, no_credit };

inline Urgency urgency_of(uint64_t flags) {
  return (flags & FI_MORE) != 0 ? Urgency::more : Urgency::normal;
}

inline fi_cq_tagged_entry completion_of(const SendCall& call) {
  return {
      call.context, FI_SEND | (call.flags & (FI_TAGGED | FI_MSG)), call.data.size(), nullptr, 0, 0};
}

class Tx {
 public:
  class PeerState {
   public:
    bool has_unsent() const { return unsent_count_ != 0; }
    size_t unsent_count() const { return unsent_count_; }
    bool has_redone() const { return !queued_.empty() && queued_.front().is_redone(); }
    bool all_unsent(bool (*predicate)(const Request&)) const {
      return std::ranges::all_of(awaiting_credit_, predicate) &&
             std::ranges::all_of(queued_, predicate);
    }
    bool has_unconfirmed() const { return !unconfirmed_.empty(); }
    void each_request(auto visit) {
      for (RequestQueue* queue : {&unconfirmed_, &awaiting_credit_, &queued_})
        std::ranges::for_each(*queue, visit);
    }
    bool is_busy() const { return has_unsent() || has_unconfirmed(); }

   private:
    friend class Tx;

    // Every request in `awaiting_credit_` is older than every request in `queued_`.
    RequestQueue awaiting_credit_;
    RequestQueue queued_;
    size_t unsent_count_ = 0;
    RequestQueue unconfirmed_;
  };

  // `orders_rma` keeps RMA in order with everything, at the cost of one large RMA at a time.
  Tx(Protocols& protocols, size_t queue_limit, bool orders_rma)
      : protocols_(protocols), queue_limit_(queue_limit), orders_rma_(orders_rma) {}

  // The request from `prepare` or `prepare_rma` must be passed to `submit`. Both throw
  // std::bad_alloc.
  Request& prepare(Peer& peer, const SendCall& call);
  Request& prepare_rma(Peer& peer, Kind kind, void* context, uint64_t flags,
                       uint64_t completion_flags, uint64_t cq_data);
  // Returns 0, -FI_EAGAIN, or for an operation that has no completion, why its peer is lost.
  // Throws std::bad_alloc, having done nothing but discard the request.
  int submit(Request& request);

  // For a message that completes when the transport says that it has arrived.
  void await_confirmation(Request& request) noexcept;
  // Queues an RMA that has been started once, ahead of all requests that have not.
  void redo(Request& request) noexcept;
  bool orders_rma() const { return orders_rma_; }

  // Continues what had to wait, and adds what moved to `work`. Throws std::bad_alloc.
  void flush(Peer& peer, unsigned& work);
  unsigned confirm(Peer& peer) noexcept;
  // Moves each unconfirmed message's `stream_end` to the end of what a new link has just replayed.
  static void renew_places(Peer& peer) noexcept;
  // Cancels the request, and returns true, if nothing of it has been sent.
  bool withdraw(Request& request) noexcept;
  void fail_unsent(Peer& peer, const Error& cause) noexcept;
  // For an endpoint that closes.
  void drop_unsent(Peer& peer) noexcept;
  void fail_unconfirmed(Peer& peer, const Error& cause) noexcept;

 private:
  int accept(Request& request);
  [[gnu::cold]] int refuse(Request& request) noexcept;
  bool may_start(Request& request) noexcept;
  Attempt start(Request& request);

  Protocols& protocols_;
  const size_t queue_limit_;
  const bool orders_rma_;
};

}  // namespace keel::proto
