// Pairs receives with messages, in the order of each, whichever link and protocol brings them.
#pragma once

#include <map>

#include "proto/request.h"
#include "proto/unexpected_message.h"

namespace keel::proto {

class Protocols;

struct ReceiveCall {
  IoList into;
  uint64_t tag;
  uint64_t ignore;
  // Null for any.
  Peer* source;
  void* context;
  // The FI_* flags of the call, with FI_TAGGED or FI_MSG.
  uint64_t flags;
  memory::Desc desc = memory::Desc::none;
};

// Copies the part of a packet that the buffer has room for.
inline void place(const IoList& into, size_t offset, const std::byte* data, size_t size) {
  if (offset < into.size()) into.copy_in(offset, data, std::min(size, into.size() - offset));
}

// A call that is not noexcept may throw std::bad_alloc, and has then taken no message or receive.
class Rx {
 public:
  class PeerState {
   public:
    bool has_directed_receives() const { return directed_receives_ != 0; }
    bool has_unmatched_rts() const { return unmatched_rts_ != 0; }

   private:
    friend class Rx;

    size_t directed_receives_ = 0;
    size_t unmatched_rts_ = 0;
  };

  // Tagged and untagged messages never meet.
  struct Queues {
    match::PostedQueue posted;
    match::UnexpectedQueue unexpected;
  };

  Rx(Protocols& protocols, Stats& stats) : protocols_(protocols), store_(stats) {}
  Rx(const Rx&) = delete;
  Rx& operator=(const Rx&) = delete;
  ~Rx();

  // The inline functions are defined in fast_path.h.

  // Returns false, having done nothing, unless the receive has only to join the queue.
  inline bool try_post(const ReceiveCall& call) noexcept;
  void post(const ReceiveCall& call);
  // Reports a peek that finds nothing. Returns false if `peek` must handle the call instead.
  inline bool try_miss(const ReceiveCall& call) noexcept;
  void peek(const ReceiveCall& call);
  // Throws an Error unless a peek has claimed a message for this context.
  void receive_claimed(const ReceiveCall& call);
  // For a receive that is posted.
  void fail(Request& receive, const Error& cause) noexcept;

  // The first posted receive that matches. It stays posted.
  Request* find_receive(Peer& peer, const PacketHeader& header) noexcept {
    return static_cast<Request*>(queues_for(header.flags).posted.find(header.tag, &peer));
  }
  static inline void unpost(Request& receive) noexcept;
  // Gives the message the receive `found`, or a part of it if it is an FI_MULTI_RECV buffer, and
  // fills in the completion. Null if the message is unexpected; `keep_eager` or `keep_rts` must
  // then keep it.
  Request* take_receive(Peer& peer, const PacketHeader& header, size_t size, Request* found);
  UnexpectedMessage& keep_eager(Peer& peer, const PacketHeader& header);
  UnexpectedMessage& keep_rts(Peer& peer, const PacketHeader& header, const Rts& rts);
  // The message whose RTS has this id, unless a receive or a claim has taken it.
  UnexpectedMessage* find_rts(Peer& peer, RequestId id) noexcept;
  void drop_cancelled(UnexpectedMessage& message) noexcept;
  // Visits the peer's messages, claimed or not, whose payload is still at the peer. `visit` may
  // fetch each.
  void each_rts(Peer& peer, auto visit) {
    for (auto each = rts_by_id_.lower_bound({&peer, RequestId{}});
         each != rts_by_id_.end() && each->first.first == &peer;)
      visit(*(each++)->second);
  }
  // The messages of a peer that has failed must not ask its successor for their payload.
  void orphan_messages_of(Peer& peer) noexcept;

  // Claimed messages are visited too.
  template <class Visit>
  void each_unexpected(Visit visit) {
    for (Queues& queues : queues_)
      queues.unexpected.each(
          [&](match::Unexpected& each) { visit(static_cast<UnexpectedMessage&>(each)); });
    for (const auto& [context, message] : claimed_) visit(*message);
  }
  size_t payload_bytes() const { return store_.bytes(); }
  void make_room_to_fetch(UnexpectedMessage& message);
  // For a message that has left its queue.
  void deliver(UnexpectedMessage& message, Request& receive) noexcept;

  static uint64_t completion_flags(uint64_t call_flags, uint8_t packet_flags) {
    return FI_RECV | (call_flags & (FI_TAGGED | FI_MSG)) |
           ((packet_flags & kHasData) != 0 ? FI_REMOTE_CQ_DATA : 0);
  }

  // Whether the application has a receive or a peek that nothing has matched.
  bool is_waiting() noexcept;
  bool has_missed_peek() const { return has_missed_peek_; }
  // Whether an unmatched receive or peek may be for a message of this peer's.
  bool may_await(const Peer& peer) noexcept;
  void fail_receives_from(Peer& peer, const Error& cause) noexcept;
  // Fails each posted receive for whose source, which may be null, `is_lost` holds.
  void fail_receives_if(bool (*is_lost)(const Peer*), const Error& cause) noexcept;
  void trim() noexcept;
  // Ages come from the polls, so that no call has to read a clock. Receives that no poll has seen
  // yet are stamped with `posted`.
  void note_time(Nanos time, Nanos posted) noexcept;
  static uint32_t second_of(Nanos time) { return static_cast<uint32_t>(time / kSecond) + 1; }

  Queues& queues(bool tagged) { return queues_[tagged ? 1 : 0]; }
  // An FI_MULTI_RECV buffer is released when less than this is left.
  size_t min_multi_recv = 64;

 private:
  Queues& queues_for(uint8_t packet_flags) { return queues((packet_flags & kTagged) != 0); }
  Queues& queues_for(const ReceiveCall& call) { return queues((call.flags & FI_TAGGED) != 0); }
  static Peer* source_of(const match::Posted& receive) {
    return static_cast<Peer*>(const_cast<void*>(receive.pattern.source));
  }

  inline Request& make_receive(const ReceiveCall& call);
  inline Request& make_posted(const ReceiveCall& call);
  inline void enlist(const ReceiveCall& call);
  static void describe_match(Request& receive, Peer& peer, const PacketHeader& header,
                             size_t size) noexcept;

  void post_multi(const ReceiveCall& call);
  Request* carve(Request& buffer, size_t size);
  void release(Request& buffer) noexcept;

  UnexpectedMessage* find_message(const ReceiveCall& call) noexcept {
    return static_cast<UnexpectedMessage*>(
        queues_for(call).unexpected.find({call.tag, call.ignore, call.source}));
  }
  static fi_cq_tagged_entry miss_of(const ReceiveCall& call) {
    return {call.context, completion_flags(call.flags, 0), 0, nullptr, 0, call.tag};
  }
  UnexpectedMessage& keep(Peer& peer, const PacketHeader& header, size_t size,
                          UnexpectedMessage::Form form);
  Request& receive_for(const ReceiveCall& call, const UnexpectedMessage& message);
  void take_unexpected(const ReceiveCall& call, UnexpectedMessage& message);
  void forget_rts(const UnexpectedMessage& message, RequestId id) noexcept;
  void destroy(UnexpectedMessage& message) noexcept;

  Protocols& protocols_;
  Queues queues_[2];
  UnexpectedStore store_;
  bool has_missed_peek_ = false;
  uint32_t second_ = 0;
  std::multimap<void*, UnexpectedMessage*> claimed_;
  // The messages that have the form of an RTS. A faulty peer may use an id twice.
  std::multimap<std::pair<const Peer*, RequestId>, UnexpectedMessage*> rts_by_id_;
};

}  // namespace keel::proto
