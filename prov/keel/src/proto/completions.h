// Makes requests, and reports the end of each to the queue and counter that its endpoint has bound.
//
// Ending a request cannot fail. If its queue cannot grow, the request itself holds the completion
// until the queue has room.
#pragma once

#include <bit>

#include "base/pool.h"
#include "proto/completion_queue.h"
#include "proto/request.h"

namespace keel::proto {

// How the application knows a peer.
class PeerNames {
 public:
  // The peer's index in the address vector, or FI_ADDR_NOTAVAIL.
  virtual fi_addr_t index_of(Peer& peer) const noexcept = 0;
  virtual std::string describe(Peer& peer) const = 0;
  // An operation with the peer has failed.
  virtual void note_failure(Peer& peer, const Error& cause) const noexcept = 0;

 protected:
  ~PeerNames() = default;
};

class Completions {
 public:
  static constexpr uint64_t kTransmitSide = FI_SEND | FI_READ | FI_WRITE;
  static constexpr uint64_t kDirections =
      kTransmitSide | FI_RECV | FI_REMOTE_READ | FI_REMOTE_WRITE;

  explicit Completions(const PeerNames& names) : names_(names) {}
  Completions(const Completions&) = delete;
  Completions& operator=(const Completions&) = delete;
  ~Completions() { KEEL_ASSERT(unreported_.empty()); }

  CompletionQueue* transmit_queue = nullptr;
  CompletionQueue* receive_queue = nullptr;
  bool reports_source = false;
  // Takes flags with exactly one direction.
  Counter*& counter_for(uint64_t flags) {
    return counters_[std::countr_zero((flags & kDirections) / FI_READ)];
  }
  // From now on requests end with no completion and no count.
  void detach() noexcept;

  // Throws std::bad_alloc.
  Request& make_request(void* context, uint64_t call_flags) {
    Request& request = requests_.make();
    request.flags = call_flags;
    request.entry.op_context = context;
    return request;
  }
  // Whether the next `make_request` needs no allocation.
  bool has_spare_request() const { return requests_.has_spare(); }
  // Frees the request, and reports nothing.
  void discard(Request& request) noexcept {
    request.enter(RequestState::done);
    requests_.destroy(request);
  }

  // Ends the request, and reports its success, or the failure that it has recorded.
  void complete(Request& request) noexcept;
  // Ends the request with `cause` as its failure.
  void fail(Request& request, const Error& cause) noexcept;
  // Reports the request now if the queue has room, though the request goes on for the peer's sake.
  void report_early(Request& request) noexcept;
  // The short way for a plain receive that has succeeded.
  void complete_receive(Request& receive, const fi_cq_tagged_entry& entry, Peer& peer) noexcept {
    if (has_unreported() || reports_source || receive_queue == nullptr ||
        ((receive.flags & FI_COMPLETION) != 0 && !receive_queue->push(entry, FI_ADDR_NOTAVAIL)))
        [[unlikely]]
      return complete_receive_slowly(receive, entry, peer);
    count(FI_RECV, true);
    discard(receive);
  }

  // Where the caller may write the completions of plain receives itself. Empty if they need a
  // counter or a source address, or must wait behind a backlog.
  std::span<fi_cq_tagged_entry> room_for_receives() {
    if (has_unreported() || reports_source || receive_queue == nullptr ||
        counter_for(FI_RECV) != nullptr)
      return {};
    return receive_queue->loan();
  }

  // Whether some completions wait for memory.
  bool has_unreported() const { return has_backlog_; }
  // `report_send` and `report_access` are for what ends within one call and so has no request.
  // `spare_` can hold only one such completion, so the caller must have seen that there is no
  // backlog.
  void report_send(const fi_cq_tagged_entry& entry, bool to_queue) noexcept {
    if (to_queue && transmit_queue != nullptr && !transmit_queue->push(entry, FI_ADDR_NOTAVAIL))
        [[unlikely]]
      return hold(fi_cq_tagged_entry(entry), nullptr);
    count(FI_SEND, true);
  }
  void report_access(const fi_cq_tagged_entry& entry, Peer& peer) noexcept {
    (entry.flags & FI_REMOTE_CQ_DATA) != 0 ? report_access_with_data(entry, peer)
                                           : count(entry.flags, true);
  }

  // Queues an entry that no counter sees: the answer to a peek, or the error of a lost inject.
  // Throws std::bad_alloc.
  void report_uncounted(const fi_cq_tagged_entry& entry, Peer* peer, const Error& failure = {});
  // For a peek that found nothing. Returns false if there is no memory.
  bool report_miss(const fi_cq_tagged_entry& entry) const noexcept {
    return receive_queue == nullptr || receive_queue->push_miss(entry);
  }

  // Reports what had to wait for memory.
  void retry() noexcept;
  void trim() noexcept;

 private:
  static_assert(kDirections == 0x3f * FI_READ);

  void count(uint64_t flags, bool succeeded) noexcept {
    if (Counter* counter = counter_for(flags)) counter->count(succeeded);
  }
  [[gnu::noinline]] void complete_receive_slowly(Request& receive, fi_cq_tagged_entry entry,
                                                 Peer& peer) noexcept;
  bool push(const fi_cq_tagged_entry& entry, Peer* peer, const Error* failure,
            size_t overflow) noexcept;
  Error with_name(const Error& cause, Peer* peer) const noexcept;
  bool report(Request& request) noexcept;
  bool report_with_extras(Request& request) noexcept;
  void report_access_with_data(const fi_cq_tagged_entry& entry, Peer& peer) noexcept;
  void postpone(Request& request) noexcept;
  [[gnu::cold]] void hold(const fi_cq_tagged_entry& entry, Peer* peer) noexcept;

  // Equals !unreported_.empty(), and takes fewer instructions to test.
  bool has_backlog_ = false;
  RequestQueue unreported_;
  Counter* counters_[6] = {};
  Pool<Request> requests_;
  const PeerNames& names_;
  std::optional<Request> spare_;
};

}  // namespace keel::proto
