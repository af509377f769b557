// Answers to small RMA, atomics and messages that ask for delivery. They come in the order of
// their requests, so they carry no id.
#pragma once

#include <list>
#include <vector>

#include "proto/request.h"

namespace keel::proto {

class Protocols;

class Replies {
  struct HeldReply {
    PacketHeader header;
    std::vector<std::byte> payload;
  };

 public:
  class PeerState {
   public:
    bool awaits_any() const { return awaited_count_ != 0; }
    void each_request(auto visit) { std::ranges::for_each(awaited_, visit); }
    bool holds_any() const { return !held_.empty(); }
    bool is_busy() const { return acks_owed_ != 0 || holds_any(); }

   private:
    friend class Replies;

    RequestQueue awaited_;
    uint32_t awaited_count_ = 0;
    uint32_t awaited_bytes_ = 0;
    // Plain successes are counted and sent together.
    uint64_t acks_owed_ = 0;
    // Replies that found no room. A fetching atomic cannot be repeated, so its result must be kept.
    std::list<HeldReply> held_;
    size_t held_bytes_ = 0;
  };

  explicit Replies(Protocols& protocols) : protocols_(protocols) {}

  // The inline functions and the templates are defined in fast_path.h.

  // The initiator's side. The window bounds what a target may have to hold for us.
  inline bool has_room(const Peer& peer, size_t reply_size) const noexcept;
  inline void await(Request& request) noexcept;
  void on_answer(Peer& peer, const Packet& packet) noexcept;

  // The target's side.
  inline void acknowledge(Peer& peer) noexcept;
  // `owe_ack` for each message of a run and then `send_acks` do the work of `acknowledge`, and send
  // the ack at once if they can.
  static inline void owe_ack(Peer& peer) noexcept;
  template <class ConcreteLink>
  void send_acks(Peer& peer, ConcreteLink& link) noexcept;
  // `fill` writes the payload at once, even if the reply has to wait, and returns its status.
  // Returns false if the peer has overstepped its window. Throws std::bad_alloc before `fill`.
  template <class Fill>
  bool reply(Peer& peer, size_t size, Fill fill);

  // Returns how many packets went.
  static unsigned flush(Peer& peer) noexcept;
  void fail_awaited(Peer& peer, const Error& cause) noexcept;
  static void drop_owed(Peer& peer) noexcept;

 private:
  // Null if the peer has overstepped its window.
  HeldReply* hold(Peer& peer, const PacketHeader& header, size_t size);
  static Request& pop(Peer& peer) noexcept;

  Protocols& protocols_;
};

}  // namespace keel::proto
