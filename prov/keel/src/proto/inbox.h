// The receiving side of messages: one matcher for all peers, whatever their transport.
#pragma once

#include <unordered_map>

#include "proto/transfers.h"

namespace keel::proto {

struct ReceiveRequest {
  IoList into;
  uint64_t tag;
  uint64_t ignore;
  // Null for any.
  Peer* source;
  void* context;
  // The FI_* flags of the call, with FI_TAGGED or FI_MSG.
  uint64_t flags;
};

class Inbox {
 public:
  Inbox(Courier& courier, Transfers& transfers, Reporter& reporter, Stats& stats)
      : courier_(courier), transfers_(transfers), reporter_(reporter), stats_(stats) {}

  void post(const ReceiveRequest& request) {
    if ((request.flags & FI_MULTI_RECV) != 0 || matcher_for(request.flags).has_waiting() ||
        (request.source != nullptr && request.source->failure))
      return post_any(ReceiveRequest(request));
    enlist(make_receive(request));
  }
  void peek(const ReceiveRequest& request);
  // Throws unless a peek has claimed a message for this context.
  void receive_claimed(const ReceiveRequest& request);
  bool cancel(void* context);

  // The inline part takes a whole message to a plain receive that has room for it.
  void on_message(Peer& peer, const Packet& packet) {
    const PacketHeader& header = packet.header;
    const size_t size = header.length;
    if (peer.assembling != nullptr || (size > kFreePayload && size > kEagerWindow - peer.debt))
        [[unlikely]]
      return peer.reject("a message that is out of turn or beyond its credit");
    if (size > kFreePayload) peer.debt += credit_cost(size);
    ++stats_.messages_received;
    Receive* receive = find_receive(peer, header);
    if (receive == nullptr || packet.size != size || receive->shared != nullptr ||
        size > receive->into.size())
      return on_any_message(peer, Packet(packet), receive);

    unpost(*receive);
    receive->into.copy_in(0, packet.payload, size);
    reporter_.received({receive->context, completion_flags(receive->flags, header), size,
                        receive->into.front(), header.data, header.tag},
                       peer, (receive->flags & FI_COMPLETION) != 0);
    receives_.destroy(*receive);
    peer.channel.count_eager(stats_, size);
    courier_.repay(peer, size);
    if ((header.flags & kWantsAck) != 0) courier_.acknowledge(peer);
  }
  void on_more(Peer& peer, const Packet& packet);
  void on_offer(Peer& peer, const Packet& packet);
  void on_bequest(Peer& peer, const Packet& packet);

  // Fails the receives that only this peer could have completed.
  void fail_receives_from(Peer& peer);
  // Both discard without a word: the posted receives, and everything.
  void drop_receives();
  void clear(PeerTable& peers);

  Matcher& matcher(bool tagged) { return matchers_[tagged ? 1 : 0]; }
  // An FI_MULTI_RECV buffer is released when less than this is left.
  size_t least_shared_room = 64;

 private:
  Matcher& matcher_for(const PacketHeader& header) {
    return matcher((header.flags & kTagged) != 0);
  }
  Matcher& matcher_for(uint64_t flags) { return matcher((flags & FI_TAGGED) != 0); }

  static constexpr uint64_t kMessageKinds = FI_TAGGED | FI_MSG;
  static uint64_t completion_flags(uint64_t call_flags, const PacketHeader& header) {
    return FI_RECV | (call_flags & kMessageKinds) |
           ((header.flags & kHasData) != 0 ? FI_REMOTE_CQ_DATA : 0);
  }
  static Peer* source_of(const Receive& receive) {
    return static_cast<Peer*>(const_cast<void*>(receive.pattern.source));
  }

  Receive& make_receive(const ReceiveRequest& request) {
    Receive& receive = receives_.make();
    receive.pattern = {request.tag, request.ignore, request.source};
    receive.into = request.into;
    receive.context = request.context;
    receive.flags = request.flags;
    return receive;
  }
  void enlist(Receive& receive) {
    if (Peer* source = source_of(receive)) ++source->directed_receives;
    matcher_for(receive.flags).add(receive);
  }
  static void unpost(Receive& receive) {
    Matcher::remove(receive);
    if (Peer* source = source_of(receive)) --source->directed_receives;
  }
  Receive* find_receive(Peer& peer, const PacketHeader& header) {
    return static_cast<Receive*>(matcher_for(header).find_wanted(header.tag, &peer));
  }

  void post_any(const ReceiveRequest& request);
  void on_any_message(Peer& peer, const Packet& packet, Receive* found);
  Receive* take_receive(Peer& peer, const PacketHeader& header, size_t size, Receive* found);
  Receive* carve(Receive& buffer, size_t size);
  void release_buffer(Receive& buffer);
  void fill_shared(Receive& buffer);
  static Report report_for(const Receive& receive, const PacketHeader& header, size_t size);
  void fail(Receive& receive, Peer* peer, const Error& cause);

  Arrival& make_arrival(Peer& peer, const PacketHeader& header, size_t size);
  void make_storage(Arrival& arrival);
  void free_storage(Arrival& arrival);
  void keep(Arrival& arrival);
  void append(Arrival& arrival, const Packet& packet);
  void deliver(Arrival& arrival, Receive& receive, bool just_arrived = false);
  void complete(Arrival& arrival, const Error& cause = {});
  void destroy(Arrival& arrival);

  Courier& courier_;
  Transfers& transfers_;
  Reporter& reporter_;
  Stats& stats_;
  Pool<Receive> receives_;
  Pool<Arrival> arrivals_;
  Matcher matchers_[2];
  std::unordered_multimap<void*, Arrival*> claimed_;
};

}  // namespace keel::proto
