// Credit: slows a sender whose messages pile up unmatched, and never deadlocks it.
//
// There are two accounts, for envelopes and for eager payload. Without payload credit a message
// goes by rendezvous, unless it is an inject, which must have left when its call returns. Otherwise
// a message that lacks credit waits, and its sender asks for more.
//
// Neither account can have a hard limit, because a receiver may want the last message first. So a
// receiver grants more than it has freed, an overdraft, but only once it makes no progress.
#pragma once

#include "base/clock.h"
#include "proto/wire.h"

namespace keel::proto {

struct Peer;
class Protocols;

// What a message takes from each account.
struct CreditCost {
  uint32_t envelopes;
  uint32_t payload;

  static CreditCost of_eager(size_t size) {
    return {1, size > kFreePayload ? static_cast<uint32_t>(size) : 0};
  }
  static CreditCost of_rts() { return {1, 0}; }
};

class FlowControl {
  // Counts of the messages that receives have taken. Only a change means anything.
  struct Taken {
    // This peer's messages.
    uint32_t own;
    // Messages from any peer's long backlog.
    uint32_t from_backlogs;
    // All messages.
    uint32_t all;
  };

 public:
  class PeerState {
   public:
    // The sender's side.
    bool has_envelopes(CreditCost cost) const { return credit_.envelopes >= cost.envelopes; }
    bool has_payload(CreditCost cost) const { return credit_.payload >= cost.payload; }
    // A count that grows with each message, for as long as the association lasts.
    uint64_t envelopes_spent() const { return envelopes_received_ - credit_.envelopes; }
    bool is_waiting() const { return has_asked_; }
    void spend(CreditCost cost) { subtract(credit_, cost); }

    // The receiver's side.
    bool admits(CreditCost cost) const {
      return granted_.envelopes >= cost.envelopes && granted_.payload >= cost.payload;
    }
    uint32_t envelopes_granted() const { return granted_.envelopes; }
    // Equals the peer's `envelopes_spent`, once all its messages have arrived.
    uint64_t envelopes_arrived() const { return envelopes_given_ - granted_.envelopes; }
    void charge(CreditCost cost) { subtract(granted_, cost); }
    bool is_starved() const { return is_starved_; }
    bool is_busy() const { return must_ask_ || is_starved_ || owes_credit(); }

   private:
    friend class FlowControl;

    static void subtract(CreditCost& account, CreditCost cost) {
      account.envelopes -= cost.envelopes;
      if (cost.payload != 0) account.payload -= cost.payload;
    }
    bool owes_credit() const { return (owed_.envelopes | owed_.payload) != 0; }

    // What we may still send.
    CreditCost credit_{};
    // What the peer may still send, as far as we know.
    CreditCost granted_{};
    // What has been consumed here and not yet granted again.
    CreditCost freed_{};
    // What has been granted and not yet sent in a credit packet.
    CreditCost owed_{};
    uint64_t envelopes_received_ = 0;
    uint64_t envelopes_given_ = 0;
    bool must_ask_ = false;
    bool has_asked_ = false;

    bool asks_for_payload_ = false;

    // The peer has asked for credit.
    bool is_starved_ = false;
    // Its request was for payload, and not for envelopes.
    bool is_starved_of_payload_ = false;
    // The overdrafts that the peer has had while we took others' messages and none of its own.
    uint8_t passes_ = 0;
    // The peer's messages that wait for their receives.
    uint32_t backlog_ = 0;
    // While the peer is starved: the counts at `last_poll_`.
    Taken taken_{};
    Nanos last_poll_ = 0;
    // How long we have polled without making progress.
    Nanos stalled_for_ = 0;
    // How long we have polled without taking a message of this peer's.
    Nanos passed_over_for_ = 0;
  };

  FlowControl(Protocols& protocols, const Windows& windows)
      : batch_{windows.envelopes / 4, windows.payload / 4}, protocols_(protocols) {}

  // A new association starts with full windows.
  void reset(Peer& peer) noexcept;
  // For an endpoint that closes: the peer gets no more credit.
  void stop_granting(Peer& peer) noexcept;
  // A message of ours lacks the credit for `cost`.
  void ask(Peer& peer, CreditCost cost) noexcept;
  // A message of the peer's waits for its receive. Returns the epoch, which tells the messages that
  // came before an overdraft from those that came after.
  uint8_t note_unexpected(Peer& peer) noexcept;
  // A message of the peer's has left our memory. Defined in fast_path.h.
  inline void repay(Peer& peer, CreditCost cost) noexcept;
  // Undoes `note_unexpected`.
  void release(Peer& peer, uint8_t epoch) noexcept;

  void on_credit(Peer& peer, const Packet& packet) noexcept;
  void on_request(Peer& peer, const Packet& packet) noexcept;
  // Returns how many packets went. `was_asleep` says that a sleep counts as polling.
  unsigned flush(Peer& peer, bool was_asleep) noexcept;
  // Only time can decide whether a starved peer gets an overdraft.
  bool needs_ticks() const { return starved_peers_ != 0; }

 private:
  [[gnu::noinline]] void repay_batch(Peer& peer) noexcept;
  void grant(Peer& peer, CreditCost amount) noexcept;
  void set_starved(PeerState& state, bool is_starved) noexcept;
  Taken count_taken(const Peer& peer) const noexcept;
  bool needs_overdraft(Peer& peer, bool was_asleep) noexcept;
  void grant_overdraft(Peer& peer) noexcept;

  // Credit goes back in these amounts.
  const CreditCost batch_;
  Protocols& protocols_;
  size_t starved_peers_ = 0;
  // The messages of all peers that wait for their receives.
  size_t backlog_ = 0;
  uint32_t taken_from_backlogs_ = 0;
  // How many times the wait before an overdraft is doubled, after overdrafts that proved needless.
  // Being slow is a trait of the application, so the number holds for all peers.
  uint8_t doublings_ = 0;
  uint8_t epoch_ = 0;
  bool is_overdraft_unjudged_ = false;
};

}  // namespace keel::proto
