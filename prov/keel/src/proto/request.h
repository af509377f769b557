// One record for each operation, from the call to the completion. A peer's large RMA has a record
// at its target, too.
#pragma once

#include <rdma/fi_eq.h>

#include <array>
#include <memory>
#include <optional>

#include "base/assert.h"
#include "base/log.h"
#include "base/range.h"
#include "match/posted.h"
#include "memory/regions.h"
#include "proto/wire.h"

namespace keel::proto {

struct Peer;

// The state also says which list holds the request's hook.
enum class RequestState : uint8_t {
  created,
  // In a list of Tx, behind earlier operations or a full link.
  queued,
  // In a list of Tx: a message that lacks credit.
  awaiting_credit,
  // In a list of Tx: sent, until the transport says that it has left this process or arrived.
  awaiting_confirmation,
  // In the list of Replies.
  awaiting_reply,

  // In a PostedQueue.
  posted,
  // Matched to a message whose payload is still arriving.
  assembling,
  // An FI_MULTI_RECV buffer that takes no more messages, and still has some on their way.
  released,

  // The source of a rendezvous. The sink may read the buffer at any time after the RTS.
  awaiting_cts,
  sending_data,
  awaiting_fin,
  // The sink of a rendezvous.
  awaiting_data,
  // Either end, while a device does its read or write. Also an RMA in the list of OneSidedRma.
  awaiting_device,
  // Either end, in the pending queue until the link has room for the packet that the state names.
  must_send_rts,
  must_send_cts,
  must_send_written,
  must_send_fin,

  // Finished, and in the list of Completions until the completion queue has memory for its entry.
  unreported,
  done,
};

// The arguments of an RMA or atomic, until it has been sent. `header.length` counts the ranges.
struct RmaArguments {
  // User-provided, so that construction does not clear the ranges.
  RmaArguments() {}  // NOLINT(modernize-use-equals-default)

  IoList compare;
  IoList result;
  TargetRange ranges[kMostRanges];
};

using RegionSet = std::array<memory::Region*, kMostRanges>;

struct Request;

// One end of a rendezvous.
struct RendezvousEnd {
  // The end that has the bytes is the source.
  enum class Role : uint8_t { source, sink };
  // What the rendezvous was started for, which decides what waits for its end.
  enum class Purpose : uint8_t { send, own_rma, receive, peer_rma, fetch };

  RendezvousEnd(Request& owner, Role own_role, Purpose own_purpose)
      : request(owner), role(own_role), purpose(own_purpose) {}

  Request& request;
  const Role role;
  const Purpose purpose;
  RequestId id{};
  // The other end's id. A source learns it from the CTS, and the sink of a pushed read has none.
  std::optional<RequestId> partner;
  ListHook in_peer;
  // In Rendezvous::served_ while a peer's RMA has no outcome.
  ListHook in_served;
  RemoteKey rkey;
  // The partner's key, whether or not it is used. Our last packet hands the key back.
  RemoteBuffer partner_key;
  // This end had a key, which lapsed with its link.
  bool had_key = false;
  // The sink is to make a key when it sends its CTS.
  bool wants_key = false;
  // An RMA read that goes like a message, so that its sink can use rails.
  bool is_pulled = false;
  // A device is at work on the buffer.
  bool is_in_flight = false;
  // A FIN that has come before our device said that its write is over.
  std::optional<Status> early_fin;
  // The outcome has been decided, and only the partner remains to be told.
  std::optional<Status> outcome;
  // For a peer's RMA: our regions that it uses.
  RegionSet regions{};
  // For an RMA of ours.
  TargetRange ranges[kMostRanges];

  // What the source is to send or write. At the source, the part that it has not sent yet.
  Range pushed;
  // The source: the sequence number of its `written` packet, until the peer acknowledges the
  // packet.
  uint64_t written_as = 0;
  // The source: the bytes that followed the RTS unasked, as early fragments.
  size_t sent_early = 0;
  // The sink: whether it keeps early fragments.
  bool takes_early = false;

  // The digest of the source's samples, for bytes that a device moves. 0 means no check.
  memory::Samples::Digest digest = 0;
  // In Rendezvous::checked_, by `start`, so that transfers which share a buffer can be found.
  SetHook in_checked;
  std::byte* start = nullptr;
  size_t size = 0;

  // The sink: the source's buffer, if it can be read directly.
  RemoteBuffer remote;
  // The sink: what it has yet to read from `remote`.
  Range to_read;
  // The sink: how it copies, and its place among the sinks that could read a stalled range.
  CopyPlan plan;
  ListHook in_stealable;
  // The sink has overwritten the sampled words of its buffer; see memory/samples.h.
  bool is_spoiled = false;
  // The sink's check of the samples has failed, so the bytes come again in packets.
  bool has_failed_check = false;

  // The source of an RMA read that sends or writes the bytes. It gets no CTS and no FIN.
  bool is_pushed_read() const { return purpose == Purpose::peer_rma && !is_pulled; }

  // This end will not copy from or to the partner's buffer again.
  void forget_remote() {
    remote = {};
    plan.started.reset();
    in_stealable.unlink();
  }
};

// What Cancellations keeps for a cancelled request, for as long as the request lasts.
struct Cancellation {
  Request& request;
  // LinkActivity::progress at the last step.
  uint64_t progress;
  Nanos stepped_at;
  // How long we have polled since the request was cancelled.
  Nanos age = 0;
  // How long we have polled since `progress` last changed.
  Nanos silence = 0;
  bool has_told = false;
  bool is_abandoned = false;
  ListHook hook{};
};

// How Cancellations finds a request by its context. An entry is in `unindexed_` until a
// cancellation moves it to `index_`.
struct Tracking {
  Request& request;
  void* context;
  ListHook hook{};
  SetHook in_index{};
};

// A plain receive touches only the first few cache lines, and has nothing to destroy.
struct alignas(64) Request : match::Posted {
  // What few requests need. It is made when first asked for.
  struct Extras {
    // For a part of an FI_MULTI_RECV buffer: the buffer's request.
    Request* buffer = nullptr;
    // Holds the operands of an FI_INJECT call that had to wait.
    std::unique_ptr<std::byte[]> copy;
    std::optional<Error> failure;
    // An RMA that a device has failed, and that now goes through its target's protocols.
    bool is_redone = false;
    std::unique_ptr<Cancellation> cancellation;
    RmaDoubt doubt;
  };

  Request() {}  // NOLINT(modernize-use-equals-default): the unions need it
  Request(const Request&) = delete;
  Request& operator=(const Request&) = delete;
  ~Request() {
    KEEL_ASSERT(!has_rendezvous());
    if (attachments_ != 0) [[unlikely]]
      destroy_attachments();
  }

  RequestState state = RequestState::created;

 private:
  // One byte, which a plain receive sets and tests once. If it were adjacent to `state`, the
  // compiler would spend an instruction on joining the two stores.
  enum Attachments : uint8_t { kExtras = 1, kTracking = 2, kRendezvous = 4 };
  alignas(2) uint8_t attachments_ = 0;

 public:
  // For a posted receive: the second in which a poll first saw it, or 0.
  uint32_t seen_at = 0;
  // The FI_* flags of the call, with FI_TAGGED or FI_MSG for a message.
  uint64_t flags;
  // `entry.flags` also chooses the queue and the counter. If it is 0, nothing is reported.
  fi_cq_tagged_entry entry;
  // The bytes to send, or the room to receive them.
  memory::Desc desc;
  IoList data;

  // Unset for a receive that is not matched yet.
  Peer* peer;
  // The first packet, for an operation that was started here.
  PacketHeader header;
  // One member for each thing that a request of some kind must count.
  union {
    // Of an eager message: the bytes sent so far.
    size_t sent;
    // Of an eager message that is all sent: LinkCounts::sent after its last packet.
    uint64_t stream_end;
    // Of a matched receive: the bytes that it cannot hold.
    size_t overflow;
    // Of an FI_MULTI_RECV buffer: its parts that are not reported yet.
    size_t parts;
  };

  bool has_extras() const { return (attachments_ & kExtras) != 0; }
  bool is_redone() const { return has_extras() && extras_.is_redone; }
  bool is_cancelled() const { return has_extras() && extras_.cancellation; }
  // The buffer is the application's again, though the request goes on.
  bool is_abandoned() const { return is_cancelled() && extras_.cancellation->is_abandoned; }
  Extras& extras() {
    if (!has_extras()) std::construct_at(&extras_);
    attachments_ |= kExtras;
    return extras_;
  }

  bool is_tracked() const { return (attachments_ & kTracking) != 0; }
  Tracking& begin_tracking() {
    KEEL_ASSERT(!is_tracked());
    attachments_ |= kTracking;
    return *new (&tracking_) Tracking{*this, entry.op_context};
  }

  // A rendezvous takes the place of the RMA arguments, and must be ended.
  RmaArguments& begin_rma() { return *std::construct_at(&rma_); }
  RmaArguments& rma() {
    KEEL_ASSERT(kind() != Kind::message && !has_rendezvous());
    return rma_;
  }
  RendezvousEnd& begin_rendezvous(RendezvousEnd::Role role, RendezvousEnd::Purpose purpose) {
    KEEL_ASSERT(!has_rendezvous());
    attachments_ |= kRendezvous;
    return *std::construct_at(&rendezvous_, *this, role, purpose);
  }
  bool has_rendezvous() const { return (attachments_ & kRendezvous) != 0; }
  RendezvousEnd& rendezvous() {
    KEEL_ASSERT(has_rendezvous());
    return rendezvous_;
  }
  void end_rendezvous() {
    std::destroy_at(&rendezvous());
    attachments_ &= ~kRendezvous;
  }

  // For `data` in one piece.
  LocalBuffer part(Range range) const { return {data.front() + range.start, range.size(), desc}; }
  Kind kind() const { return kind_of(header); }
  // The bytes that its reply will bring.
  size_t reply_size() { return kind() != Kind::message ? rma().result.size() : 0; }
  // An inject has no completion, so its caller may never poll again.
  bool has_no_completion() const { return (flags & (FI_INJECT | FI_COMPLETION)) == FI_INJECT; }
  // A silent message that asks for no completion level either, and so is over when it is accepted.
  bool is_inject() const {
    return has_no_completion() && kind() == Kind::message &&
           (flags & (FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE)) == 0;
  }

  void enter(RequestState next) noexcept {
    if (kDebugBuild || log::debugging) [[unlikely]]
      note_transition(next);
    state = next;
  }
  // Copies the operands of an FI_INJECT call, whose buffers are the caller's again when it
  // returns. Throws std::bad_alloc, having changed nothing.
  void keep_operands() {
    if ((flags & FI_INJECT) != 0) copy_operands();
  }
  // As `keep_operands`, with or without FI_INJECT.
  void copy_operands();

 private:
  // Logs the change of state, and in a debug build asserts that the change is allowed.
  [[gnu::cold]] void note_transition(RequestState next) const noexcept;

  [[gnu::noinline]] void destroy_attachments() noexcept;

  union {
    Extras extras_;
  };
  union {
    Tracking tracking_;
  };
  union {
    RmaArguments rma_;
    RendezvousEnd rendezvous_;
  };
};

using RequestQueue = Queue<Request>;

// Moves the request to the end of the list that goes with its new state.
inline void enqueue(RequestQueue& queue, Request& request, RequestState state) noexcept {
  request.enter(state);
  move_to(queue, request);
}

}  // namespace keel::proto
