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

  void post(const ReceiveRequest& request);
  void peek(const ReceiveRequest& request);
  // Throws unless a peek has claimed a message for this context.
  void receive_claimed(const ReceiveRequest& request);
  bool cancel(void* context);

  void on_message(Peer& peer, const Packet& packet);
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

  Receive& make_receive(const ReceiveRequest& request);
  void unpost(Receive& receive);
  Receive* take_receive(Peer& peer, const PacketHeader& header, size_t size);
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
  void deliver(Arrival& arrival, Receive& receive);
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
